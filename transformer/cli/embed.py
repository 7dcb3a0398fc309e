"""`transformer embed`."""

import shutil
import tempfile
from typing import Annotated

from typer import Option

from transformer.cli import items, options
from transformer.report import log, progress


def embed(
    model: options.ModelName,
    output: Annotated[str, Option(metavar="FILE.npy", help="The NumPy file to write.")],
    given: items.Given = None,
    source: options.Input = None,
    text: options.Column = None,
    text_pair: options.Column = None,
    truncate: options.Truncate = False,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Write a float32 vector for each text or picture, as the rows of one array."""
    from numpy.lib.format import write_array_header_1_0

    inputs = items.checked_paths(source, encoding)
    with (
        options.results(output, [*inputs, *(given or ())], binary=True) as file,
        # The header holds the number of rows, which is known only at the end.
        tempfile.TemporaryFile() as rows,
        progress("Inputs embedded", None) as show,
    ):
        encoder = options.open_model(model, "embed", checkpoint, precision)
        done, width = 0, encoder.config.width
        for some in items.read_items(encoder, given, source, encoding, text, text_pair):
            vectors = encoder.embed(some, truncate=truncate, first_input=done + 1)
            rows.write(vectors.astype("<f4").tobytes())
            done += len(some)
            show(done)
        header = {"descr": "<f4", "fortran_order": False, "shape": (done, width)}
        write_array_header_1_0(file, header)
        rows.seek(0)
        shutil.copyfileobj(rows, file)
    log.info(f"Wrote {done:,} vectors of {width:,} numbers to {output}.")
