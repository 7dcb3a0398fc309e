"""What our Python side and the peers share: how a call is timed, and how its answers are kept."""

import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .cases import OUTPUT, Case

CORES = len(os.sched_getaffinity(0))
LEAST_SECONDS = 0.2

Call = Callable[[], Any]
Opener = Callable[[Case], Call]
"""Loads what a case needs, and returns the call to time."""


def opened(opener: Opener, case: Case) -> Call:
    """The call to time. A case about loading loads again in each."""
    return (lambda: opener(case)()) if case.options.get("reload") else opener(case)


def timed(call: Call) -> tuple[float, Any]:
    """The seconds of one call, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def warm_seconds(call: Call) -> float:
    """The seconds of a call that has been made before. A short one is the median of many."""
    seconds: list[float] = []
    while sum(seconds) < LEAST_SECONDS:
        seconds.append(timed(call)[0])
    return statistics.median(seconds)


def keep(answers: Any) -> None:
    """Writes an array, lines or records, as the command line would."""
    if hasattr(answers, "shape"):
        import numpy as np

        with Path(OUTPUT).open("wb") as file:
            np.save(file, answers)
        return
    items = answers if isinstance(answers, list) else [answers]
    lines = (item if isinstance(item, str) else json.dumps(item) for item in items)
    Path(OUTPUT).write_text("".join(line + "\n" for line in lines), "utf-8")


def sorted_batches(items: Sequence[Sequence[Any]], size: int) -> list[list[int]]:
    """The indices of the items, in batches of similar length, longest first."""
    order = sorted(range(len(items)), key=lambda index: -len(items[index]))
    return [order[first : first + size] for first in range(0, len(order), size)]


def in_order(batches: list[list[int]], answers: Sequence[Sequence[Any]]) -> list[Any]:
    """The answers to `sorted_batches`, in the order of its items."""
    found: dict[int, Any] = {}
    for indices, some in zip(batches, answers, strict=True):
        found.update(zip(indices, some, strict=True))
    return [found[index] for index in range(len(found))]


def longest_output(source: Sequence[Any]) -> int:
    """Our search's limit. A peer has one for each batch, and takes its longest source's."""
    return 2 * len(source) + 12


def weights_written(folder: str) -> dict[str, int]:
    """The size of an export's weights."""
    return {"bytes": sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))}


def run_peer(openers: dict[str, Any], folder: str, **settings: Any) -> None:
    """Does a case once, as a user's script would, and then times the warm call.

    It prints the call's seconds, and those that were spent only to measure it.
    """
    case = Case.read(folder)
    call = opened(functools.partial(openers[case.feature], **settings), case)
    first, answers = timed(call)
    keep(answers)
    getattr(call, "finish", lambda: None)()
    extra, seconds = (0.0, first) if case.long else timed(lambda: warm_seconds(call))
    print(json.dumps({"first_call": first, "call": seconds, "extra": extra}))
