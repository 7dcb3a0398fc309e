"""The inputs of a command: arguments, lines, a table's columns, or pictures."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from transformer.errors import UserError
from transformer.report import log

if TYPE_CHECKING:
    from transformer.api import Model

AT_ONCE = 4096

Given = Annotated[
    list[str] | None,
    Argument(
        metavar="[INPUT]...", help="Texts, or pictures and their folders, instead of --input."
    ),
]


def checked_paths(source: str | None, encoding: str) -> Sequence[str | None]:
    """What `--input` names. Text files are read through, so that a late fault costs no work."""
    from transformer.data.files import file_format
    from transformer.data.lines import read_blocks

    paths = _paths(source)
    for path in filter(None, paths):
        is_file = os.path.isfile(path)  # noqa: PTH113 (Path raises on a long name)
        if is_file and not _is_pictures(path) and file_format(path) != "parquet":
            collections.deque(read_blocks(path, encoding), maxlen=0)
    return paths


def read_texts(
    source: str | None, encoding: str, most: int = AT_ONCE, /, **columns: str | None
) -> Iterator[list[Any]]:
    """Lines as they arrive, or a table's values, up to `most` at a time.

    `columns` gives each field's column, if the user named it. Several fields come as a tuple.
    Missing columns are refused at the call.
    """
    from transformer.config import DataConfig, loading
    from transformer.data.files import file_format, open_files
    from transformer.data.lines import read_available, read_lines
    from transformer.training import hosts

    if source is not None and file_format(source) != "text":
        data = loading.build({"encoding": encoding, **columns}, DataConfig)
        rows = (example.values for example in open_files(source, tuple(columns), data))
        return _in_lists(rows if len(columns) > 1 else (value for (value,) in rows), most)
    if named := [field.replace("_", "-") for field, name in columns.items() if name]:
        raise UserError(
            f"--{named[0]} names a column, so --input must be a table: "
            ".csv, .tsv, .jsonl or .parquet."
        )

    def read(path: str | None) -> Iterator[list[str]]:
        if hosts.is_alone():
            return read_available(path, encoding, most)
        # Hosts share each batch, so all must cut it at the same line, whenever their lines arrive.
        return _in_lists(read_lines(path, encoding), most)

    lines = (some for path in _paths(source) for some in read(path))
    return lines if len(columns) == 1 else (list(map(_as_pair, some)) for some in lines)


def read_items(
    model: "Model",
    given: list[str] | None,
    source: str | None,
    encoding: str,
    text: str | None,
    text_pair: str | None,
) -> Iterator[list[Any]]:
    """An encoder's inputs, some at a time. A line is a text, a pair with a tab, or a path."""
    from transformer.data.image_folders import find_images

    is_vision, pairs = model.config.family == "vision", bool(model.usage.pairs or text_pair)
    if given and source is not None:
        raise UserError("Give inputs as arguments or with --input, not both.")
    if is_vision and source and _is_pictures(source):
        given, source = [source], None
    columns = {"text": text} | ({"text_pair": text_pair} if pairs else {})
    texts = read_texts(source, encoding, **columns)
    if not given:
        return (list(filter(str.strip, some)) for some in texts) if is_vision else texts
    if not is_vision:
        notice_file(given[0])
        return iter([list(map(_as_pair, given)) if pairs else given])
    found = [find_images(Path(x)) if os.path.isdir(x) else [x] for x in given]  # noqa: PTH112
    if not all(found):
        raise UserError(f"{given[found.index([])]} holds no pictures.")
    return _in_lists(map(str, itertools.chain(*found)), AT_ONCE)


def notice_file(text: str) -> None:
    """Warns if an argument that is taken as text was probably meant as a file."""
    if os.path.isfile(text):  # noqa: PTH113 (Path raises on a long name)
        log.warning(f"{text} is taken as text. To read the file of that name, use --input.")


def _paths(source: str | None) -> Sequence[str | None]:
    """A pattern's files. A stream or a folder stands for itself."""
    from transformer.data.files import find_files

    if source is None or source == "-":
        return [None]
    path = os.path.expanduser(source)  # noqa: PTH111 (Path raises on `~name.txt`)
    return [path] if os.path.exists(path) else find_files(source)  # noqa: PTH110


def _is_pictures(source: str) -> bool:
    from transformer.data.images import FORMATS

    endings = tuple(itertools.chain(*FORMATS.values()))
    return source.lower().endswith(endings) or os.path.isdir(source)  # noqa: PTH112


def _in_lists(items: Iterator[Any], most: int) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, most)), [])


def _as_pair(line: str) -> Any:
    if line.strip() and line.count("\t") != 1:
        raise UserError(
            f"This model reads pairs, and {line[:40]!r} is not two texts with a tab between them."
        )
    return tuple(line.split("\t")) if line.strip() else ""
