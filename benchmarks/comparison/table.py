"""The results as one Markdown table, worst ratio first."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from .results import Results

HEADER = (
    "| Feature | Input | Peer | Command line | Python | Our seconds | Peak MB |",
    "|---|---|---|--:|--:|--:|--:|",
)
LEGEND = (
    "A ratio is the peer's time over ours, so above 1 we are faster: the median of the rounds, "
    "with their range. The command line is a whole process with a warm compilation cache, and "
    "Python is a warm call. Our seconds are those two. Peak memory is our command's, then the "
    "peer's."
)
FIGURES = ("process", "call")

Row = dict[str, Any]


def ratios(row: Row, figure: str) -> list[float]:
    """The peer's seconds over ours, in each round. A peer that ran once stands for every round."""
    pairs = zip(row["ours"][figure], itertools.cycle(row["theirs"][figure]), strict=False)
    return [theirs / ours for ours, theirs in pairs]


def worst(row: Row) -> float:
    """The lower of a row's two median ratios."""
    return min(statistics.median(found) for x in FIGURES if (found := ratios(row, x)))


def render(results: Results) -> str:
    """The table, and under it how to read it, the machine, and whatever qualifies a row."""
    rows = [case | row for case in results.values() for row in case.get("rows", [])]
    rows.sort(key=worst)
    machines = dict.fromkeys(f"{case['machine']}." for case in results.values())
    rehearsed = any(case["tiny"] for case in results.values())
    notes = [LEGEND, *machines, *["A rehearsal on tiny random models."] * rehearsed]
    remarks = [f"- {_name(row)}: {remark}." for row in rows for remark in _remarks(row)]
    remarks += [f"- `{name}` failed." for name, case in results.items() if "error" in case]
    parts = [*HEADER, *map(_line, rows)], [" ".join(notes)], remarks
    return "\n\n".join("\n".join(part) for part in parts if part)


def _line(row: Row) -> str:
    ours, theirs = row["ours"], row["theirs"]
    seconds = " / ".join(_short(statistics.median(ours[x])) for x in FIGURES if ours[x])
    memory = " / ".join(f"{max(side['megabytes']):,}" for side in (ours, theirs))
    spreads = (_spread(ratios(row, figure)) for figure in FIGURES)
    return f"| {' | '.join([_title(row), row['size'], row['peer'], *spreads, seconds, memory])} |"


def _title(row: Row) -> str:
    return row["title"] + ("" if row["precision"] == "float32" else f", {row['precision']}")


def _name(row: Row) -> str:
    return f"{_title(row)}, {row['size']}, against {row['peer']}"


def _remarks(row: Row) -> Iterator[str]:
    ours, theirs = (row["work"].get(side, {}) for side in ("command", "peer"))
    if "bleu" in theirs and theirs.get("lines", 0) > 1:
        yield f"BLEU {ours['bleu']:.2f} against {theirs['bleu']:.2f}"
    if len(row["theirs"]["process"]) < len(row["ours"]["process"]):
        yield f"the peer ran once, for {row['theirs']['process'][0]:.0f} s"
    if row["differences"]:
        yield f"the work differs, with {', '.join(row['differences'])}"


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    spread = f" ({min(values):.2f}–{max(values):.2f})" if values[1:] else ""
    return f"{statistics.median(values):.2f}{spread}"


def _short(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.2g}"
