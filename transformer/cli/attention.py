"""`transformer attention`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli import options
from transformer.errors import UserError
from transformer.report import log


def attention(
    model: options.ModelName,
    text: Annotated[str, Argument(metavar="TEXT", help="A text, or the path of a picture.")],
    output: Annotated[str, Option(metavar="FILE", help="A page, F.html, or a figure, F.png.")],
    layers: Annotated[
        str | None, Option(metavar="0,5", help="Only these layers, counted from 0.")
    ] = None,
    target: Annotated[
        str | None, Option(help="A translation to follow, instead of the model's own.")
    ] = None,
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Show what a model attends to, as a page that works offline or as a figure."""
    if layers is not None and not re.fullmatch(r"\d{1,9}(, *\d{1,9})*", layers):
        raise UserError(f"--layers takes numbers and commas, such as 0,5, not {layers!r}.")
    if Path(output).suffix.lower() not in (".html", ".png"):
        raise UserError(f"End the name of --output in .html or .png, unlike {output}.")
    opened = options.open_model(model, "attention", checkpoint, precision)
    from transformer.training import hosts

    chosen = None if layers is None else [int(number) for number in layers.split(",")]
    found = opened.attention(text, target)
    if hosts.is_first():
        found.save(output, chosen, inputs=[] if found.image is None else [text])
        log.info(f"Wrote {output}.")
