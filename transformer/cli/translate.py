"""`transformer translate`."""

import contextlib
import functools
from typing import Annotated

from typer import Context, Option

from transformer.cli import items, options
from transformer.errors import UserError
from transformer.report import progress


def translate(
    context: Context,
    model: options.ModelName,
    source: options.Input = None,
    output: options.Output = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    n_best: Annotated[
        int | None,
        Option(help="Print this many for each line, as: line, score and text, with tabs."),
    ] = None,
    column: Annotated[
        str | None, Option("--source", metavar="COLUMN", help="A table's source column.")
    ] = None,
    prefix: options.Prefix = None,
    truncate: options.Truncate = False,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Translate text, one line out for each line or table row in."""
    if context.args:
        raise UserError(
            f"translate takes no argument {context.args[0]!r}. Name a file with --input, or send "
            "text to standard input."
        )
    options.check_decoding(beam=beam, length_penalty=length_penalty)
    inputs = items.checked_paths(source, encoding)
    with options.results(output, inputs) as file, contextlib.ExitStack() as stack:
        texts = items.read_texts(source, encoding, source=column)
        search = functools.partial(
            options.open_model(model, "translate", checkpoint, precision).translate,
            beam=beam,
            length_penalty=length_penalty,
            n_best=n_best,
            prefix=prefix,
            truncate=truncate,
        )
        search([])  # Wrong options are refused before any input is waited for.
        show = stack.enter_context(progress("Lines translated", None)) if output else lambda _: None
        done = 0
        for lines in texts:
            for number, result in enumerate(search(lines, first_line=done + 1), done + 1):
                if n_best is None:
                    print(result, file=file)
                else:
                    file.writelines(f"{number}\t{score:.4f}\t{text}\n" for text, score in result)
            file.flush()
            done += len(lines)
            show(done)
