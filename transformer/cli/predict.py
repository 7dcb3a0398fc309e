"""`transformer predict`."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from transformer.cli import items, options

_FORMULA = re.compile(r"\s*(?![+-]\d+(\.\d+)?$)[=+@-]")


def predict(
    model: options.ModelName,
    given: items.Given = None,
    source: options.Input = None,
    output: options.Output = None,
    top: Annotated[
        int | None, Option(help="How many to print; 1 label, or 5 words, if left out.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each input.")] = False,
    text: options.Column = None,
    text_pair: options.Column = None,
    truncate: options.Truncate = False,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Print labels with their probabilities, or words for each [MASK]: a line for each input."""
    from transformer.data.files import FORMATS
    from transformer.data.lines import one_line

    inputs = items.checked_paths(source, encoding)
    with options.results(output, [*inputs, *(given or ())]) as file:
        predictor = options.open_model(model, "predict", checkpoint, precision)
        predictor.predict([], top=top)  # A wrong option is refused before any input is waited for.
        name = (output or "").lower().removesuffix(".gz")
        kind = next((kind for ending, kind in FORMATS.items() if name.endswith(ending)), "text")
        config, done = predictor.config, 0
        has_masks, named = config.head == "masked_words", config.family == "vision"
        table = csv.writer(file, "excel" if kind == "csv" else "excel-tab", lineterminator="\n")
        for some in items.read_items(predictor, given, source, encoding, text, text_pair):
            found = predictor.predict(some, top=top, truncate=truncate, first_input=done + 1)
            for item, result in zip(some, found, strict=True):
                cells = [item] * named + list(_cells(result if has_masks else [result]))
                if as_json or kind == "jsonl":
                    record = {"input": item, "predictions": _as_objects(result)}
                    print(json.dumps(record, ensure_ascii=False), file=file)
                elif kind in ("csv", "tsv"):
                    # A spreadsheet would run a label such as =1+1.
                    table.writerow("'" * bool(_FORMULA.match(cell)) + cell for cell in cells)
                else:
                    print(*(one_line(c).replace("\t", " ") for c in cells), sep="\t", file=file)
            file.flush()
            done += len(some)


def _cells(rankings: list[Any]) -> Iterator[str]:
    for ranking in rankings:
        for label, probability in ranking:
            yield from (label, f"{probability:.4f}")


def _as_objects(result: Any) -> Any:
    return list(map(_as_objects, result)) if isinstance(result, list) else result._asdict()
