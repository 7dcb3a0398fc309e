"""Batches of inputs of similar length, in few enough shapes that compilation stays cheap."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transformer import sharding
from transformer.bundle import Bundle
from transformer.data.packing import Side, pad
from transformer.tasks.base import tokens_at_once


class Bucket(NamedTuple):
    """Some of the inputs, one to a row. Rows past the last of them are padding."""

    indices: list[int]
    side: Side


def round_up(number: int, least: int = 1, factor: int = 2) -> int:
    """The first of `least`, `least * factor`, `least * factor²`, ... that reaches `number`."""
    while least < number:
        least *= factor
    return least


def padded_length(bundle: Bundle, length: int, finely: bool = False) -> int:
    """The row that a sequence goes into: a power of two, or `finely` three quarters of one."""
    # On an accelerator, a little padding costs less than another compilation.
    shortest = 16 if sharding.platform() == "cpu" else 64
    padded = round_up(length, shortest)
    if finely and padded > 2 * shortest and length <= padded * 3 // 4:
        padded = padded * 3 // 4
    return min(padded, max(length, bundle.config.max_length))


def by_length(
    bundle: Bundle, sequences: Sequence[Sequence[int]], cost: float = 1
) -> Iterator[Bucket]:
    """All the sequences, longest first. `cost` is a token's memory beside a forward pass's."""
    order = np.argsort([-len(sequence) for sequence in sequences], kind="stable").tolist()
    enough = round_up(len(order), bundle.row_multiple, factor=4)
    first = 0
    while first < len(order):
        length = padded_length(bundle, len(sequences[order[first]]))
        fitting = int(tokens_at_once(bundle) / (length * cost))
        rows = min(enough, round_up(fitting // 2 + 1, bundle.row_multiple))
        indices = order[first : first + rows]
        chosen = [sequences[index] for index in indices]
        yield Bucket(indices, pad(chosen + [[]] * (rows - len(chosen)), length))
        first += rows
