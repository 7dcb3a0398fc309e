"""Arguments that several commands share."""

import contextlib
import os
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from transformer.api import Model

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, an export, or a Hugging Face id[@revision].")
]
Checkpoint = Annotated[Literal["best", "last"], Option(help="Which of a run's weights to use.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"],
    Option(help="Of the weights. auto is float32 on a CPU, and bfloat16 on an accelerator."),
]
Input = Annotated[str | None, Option("--input", metavar="FILE", help="Standard input if left out.")]
Output = Annotated[str | None, Option(metavar="FILE", help="Standard output if left out.")]
Column = Annotated[str | None, Option(metavar="COLUMN", help="A table's column of this name.")]
Encoding = Annotated[str, Option(help="Encoding of the input.")]
Beam = Annotated[int | None, Option(help="Beam width; 1 is greedy. The default is the model's.")]
LengthPenalty = Annotated[float | None, Option(help="Higher values favour longer outputs.")]
Prefix = Annotated[str | None, Option(help="Goes in front of each source line, exactly as typed.")]
Truncate = Annotated[
    bool, Option("--truncate", help="Cut inputs that are too long, and count them.")
]


def open_model(
    name: str, command: str, checkpoint: str = "best", precision: str = "auto"
) -> "Model":
    """The model, once it is known to fit the command."""
    from transformer.api import load

    model = load(name, checkpoint=checkpoint, precision=precision)
    model.require(command)
    return model


def check_decoding(**given: Any) -> None:
    """Refuses a wrong `decode.*` option, before a model is opened."""
    from transformer.config import DecodeConfig, loading

    loading.check({key: x for key, x in given.items() if x is not None}, DecodeConfig)


def results(
    path: str | None, inputs: Sequence[str | None] = (), binary: bool = False
) -> contextlib.AbstractContextManager[IO[Any]]:
    """Where results go. Of several hosts, only the first writes them.

    Enter it before the model is opened, so that a wrong path costs no wait.
    """
    from transformer.data.output import replacing
    from transformer.training import hosts

    hosts.join()
    return replacing(path if hosts.is_first() else os.devnull, inputs, binary)
