"""`transformer evaluate`."""

import json
import os
from typing import Annotated

from typer import Context, Option

from transformer.cli import options
from transformer.errors import UserError


def evaluate(
    context: Context,
    model: options.ModelName,
    data: Annotated[
        str | None,
        Option(metavar="FILE [FILE]", help="The run's test or validation data if left out."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[str | None, Option(metavar="FILE", help="Save the model's outputs.")] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Test the difference by paired bootstrap.")
    ] = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    prefix: options.Prefix = None,
    truncate: options.Truncate = False,
    bleu_tokenizer: Annotated[str | None, Option(help="auto, 13a, intl, zh, char or none.")] = None,
    source: options.Column = None,
    target: options.Column = None,
    text: options.Column = None,
    text_pair: options.Column = None,
    label: options.Column = None,
    encoding: Annotated[str | None, Option(help="Encoding of the data.")] = None,
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Score a model: its loss, and BLEU and chrF, perplexity or accuracy."""
    if context.args and data is None:
        raise UserError(f"{context.args[0]} needs --data in front of it.")
    options.check_decoding(beam=beam, length_penalty=length_penalty, bleu_tokenizer=bleu_tokenizer)
    files = None if data is None else _files([data, *context.args])
    scored = options.open_model(model, "evaluate", checkpoint, precision)
    from transformer.tasks.base import format_scores

    scores = scored.evaluate(
        files,
        beam=beam,
        length_penalty=length_penalty,
        bleu_tokenizer=bleu_tokenizer,
        against=options.open_model(against, "evaluate", precision=precision) if against else None,
        output=output,
        prefix=prefix,
        truncate=truncate or None,
        encoding=encoding,
        source=source,
        target=target,
        text=text,
        text_pair=text_pair,
        label=label,
    )
    with options.results(None) as file:
        print(
            json.dumps(scores, ensure_ascii=False) if as_json else format_scores(scores), file=file
        )


def _files(names: list[str]) -> list[str]:
    """The files, once they are known to exist. They may be in brackets, as for `train`."""
    from transformer.config.loading import read_settings
    from transformer.data.files import file_format, find_files

    if names[0].startswith("[") and names[-1].endswith("]"):
        names = list(read_settings({}, [f"data.test={' '.join(names)}"]).user["data"]["test"])
    for name in names:
        if not os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112 (Path can raise)
            file_format(find_files(name)[0])
    return names
