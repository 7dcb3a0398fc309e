"""The inputs of `predict` and `embed`: arguments, lines, a table's columns, or pictures."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer.errors import UserError

if TYPE_CHECKING:
    from transformer.api import Model

AT_ONCE = 4096

Given = Annotated[
    list[str] | None,
    Argument(
        metavar="[INPUT]...", help="Texts, or pictures and their folders, instead of --input."
    ),
]
Text = Annotated[str | None, Option(metavar="COLUMN", help="A table's text column.")]
TextPair = Annotated[str | None, Option(metavar="COLUMN", help="A table's second text column.")]


def read_items(
    model: "Model",
    given: list[str] | None,
    source: str | None,
    encoding: str,
    text: str | None,
    text_pair: str | None,
) -> Iterator[list[Any]]:
    """The inputs in order, some at a time. A line is a text, a pair with a tab, or a path."""
    from transformer.config import DataConfig
    from transformer.data.files import file_format, open_files
    from transformer.data.image_folders import find_images
    from transformer.data.images import FORMATS
    from transformer.data.lines import read_available

    is_vision, pairs = model.config.family == "vision", bool(model.usage.pairs or text_pair)
    if given and source is not None:
        raise UserError("Give inputs as arguments or with --input, not both.")
    endings = tuple(itertools.chain(*FORMATS.values()))
    if is_vision and source and (source.lower().endswith(endings) or os.path.isdir(source)):  # noqa: PTH112
        given, source = [source], None

    items: Iterator[Any]
    if source is not None and file_format(source) != "text":
        data = DataConfig(text=text, text_pair=text_pair, encoding=encoding)
        table = open_files(source, ("text", "text_pair")[: 1 + pairs], data)
        items = (example.values if pairs else example.values[0] for example in table)
    elif text or text_pair:
        raise UserError("--text and --text-pair name columns, so --input must be a table.")
    elif given and is_vision:
        found = [find_images(Path(x)) if os.path.isdir(x) else [x] for x in given]  # noqa: PTH112
        if not all(found):
            raise UserError(f"{given[found.index([])]} holds no pictures.")
        items = map(str, itertools.chain(*found))
    else:
        for lines in [given] if given else read_available(source, encoding, AT_ONCE):
            if is_vision:
                yield list(filter(str.strip, lines))
            else:
                yield [_as_pair(line) for line in lines] if pairs else lines
        return
    yield from iter(lambda: list(itertools.islice(items, AT_ONCE)), [])


def _as_pair(line: str) -> Any:
    if line.strip() and line.count("\t") != 1:
        raise UserError(
            f"This model reads pairs, and {line[:40]!r} is not two texts with a tab between them."
        )
    return tuple(line.split("\t")) if line.strip() else ""
