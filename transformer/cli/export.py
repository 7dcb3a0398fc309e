"""`transformer export`."""

from typing import Annotated

from typer import Option

from transformer.cli import options
from transformer.report import log


def export(
    model: options.ModelName,
    output: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Write weights, config and tokenizer, without the optimiser's state."""
    log.info(options.open_model(model, "export", checkpoint).save(output))
