"""`transformer translate`."""

import contextlib
import functools
from typing import Annotated

from typer import Option

from transformer.cli import options
from transformer.report import progress

LINES_AT_ONCE = 4096


def translate(
    model: options.ModelName,
    source: options.Input = None,
    output: options.Output = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    n_best: Annotated[
        int | None,
        Option(help="Print this many for each line, as: line, score and text, with tabs."),
    ] = None,
    prefix: options.Prefix = None,
    truncate: options.Truncate = False,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Translate text, one line out for each line in."""
    translator = options.open_model(model, "translate", checkpoint, precision)
    from transformer.data.lines import read_available

    search = functools.partial(
        translator.translate,
        beam=beam,
        length_penalty=length_penalty,
        n_best=n_best,
        prefix=prefix,
        truncate=truncate,
    )
    search([])  # Wrong options are refused before any input is waited for.
    done = 0
    bar = progress("Lines translated", None) if output else contextlib.nullcontext(lambda _: None)
    with options.results(output, [source]) as file, bar as show:
        for lines in read_available(source, encoding, LINES_AT_ONCE):
            for number, result in enumerate(search(lines, first_line=done + 1), done + 1):
                if n_best is None:
                    print(result, file=file)
                else:
                    file.writelines(f"{number}\t{score:.4f}\t{text}\n" for text, score in result)
            file.flush()
            done += len(lines)
            show(done)
