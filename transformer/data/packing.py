"""Sequences of any length, laid out in rows of one length."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from transformer.data.binning import assign_rows
from transformer.errors import UserError


class Side(NamedTuple):
    """Rows of one side, such as the source. Segments count from 1; padding is 0 in both arrays."""

    tokens: np.ndarray
    segment_ids: np.ndarray


@dataclass(frozen=True, eq=False)
class Ragged:
    """Sequences end to end: number `i` is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences)))
        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int32, offsets[-1])
        return cls(tokens, offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows as a plan of which tokens go where. `take` builds them, so no token is stored twice."""

    streams: tuple[np.ndarray, ...]
    """The tokens of each side."""
    spans: np.ndarray
    """`[sides, segments, 2]`: where each segment starts and stops in its side's stream."""
    owners: np.ndarray
    """`[segments]`: the example that each segment comes from."""
    offsets: np.ndarray
    """`[rows + 1]`: the first segment of each row."""
    length: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def examples(self) -> int:
        """How many examples, or documents, the rows hold."""
        return int(np.count_nonzero(np.bincount(self.owners)))

    @cached_property
    def tokens(self) -> tuple[int, ...]:
        """How many places on each side are not padding."""
        return tuple(int(np.minimum(np.diff(side), self.length).sum()) for side in self.spans)

    @cached_property
    def most_segments(self) -> int:
        """The most segments in any row."""
        return int(np.diff(self.offsets).max(initial=0))

    def take(self, indices: np.ndarray) -> list[Side]:
        """These rows, as `int32[len(indices), length]` for each side. Row -1 is all padding."""
        segments, row, rank = self._segments(indices)
        sides = []
        for stream, spans in zip(self.streams, self.spans, strict=True):
            start, stop = spans[segments].T
            sizes = np.minimum(stop - start, self.length)
            bounds = offsets_of(sizes)
            sources = _ranges(start, sizes)
            # A segment that is cut keeps its last token, which marks the end.
            cut = sizes < stop - start
            sources[bounds[1:][cut] - 1] = stop[cut] - 1
            column = bounds[:-1] - bounds[np.arange(len(rank)) - rank]
            places = _ranges(row * self.length + column, sizes)
            tokens, segment_ids = np.zeros((2, len(indices) * self.length), np.int32)
            tokens[places] = stream[sources]
            segment_ids[places] = np.repeat(rank + 1, sizes)
            sides.append(Side(*(flat.reshape(-1, self.length) for flat in (tokens, segment_ids))))
        return sides

    def example_indices(self, indices: np.ndarray) -> np.ndarray:
        """`[len(indices), most_segments]`: column `j` is the example of segment `j + 1`, or -1."""
        segments, row, rank = self._segments(indices)
        examples = np.full((len(indices), self.most_segments), -1, np.int64)
        examples[row, rank] = self.owners[segments]
        return examples

    def fingerprint(self) -> str:
        """Equal exactly when `take` gives equal rows."""
        digest = hashlib.sha256(f"{len(self.streams)} {len(self)} {self.length}".encode())
        step = max(1, 2**16 // self.length)
        for first in range(0, len(self), step):
            for side in self.take(np.arange(first, min(first + step, len(self)))):
                digest.update(side.tokens.data)
                digest.update(side.segment_ids.data)
        return digest.hexdigest()

    def _segments(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The segments of these rows, with each one's row among them and its rank in that row."""
        indices = np.asarray(indices, np.int64)
        if len(indices) and not -1 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Row indices must be from -1 to {len(self) - 1}.")
        first = self.offsets[indices]
        counts = np.where(indices < 0, 0, self.offsets[indices + 1] - first)
        row = np.repeat(np.arange(len(indices)), counts)
        segments = _ranges(first, counts)
        return segments, row, segments - first[row]


def pack(
    sides: Sequence[Ragged],
    length: int,
    keep: np.ndarray | None = None,
    truncate: bool = False,
    joined: bool = False,
) -> Rows:
    """Packs the examples at the indices `keep`, or all, several to a row on every side at once.

    An example that is longer than a row is refused. With `truncate` it is cut instead, just
    before its last token. With `joined`, all sides of a row fit in `length` together.
    """
    if len({len(side) for side in sides}) != 1:
        raise UserError(f"Sides need as many examples each, not {[len(side) for side in sides]}.")
    keep = np.arange(len(sides[0])) if keep is None else np.asarray(keep, np.int64)
    lengths = np.stack([side.lengths[keep] for side in sides], axis=1)
    if joined:
        lengths = lengths.sum(axis=1, keepdims=True)
    if not truncate:
        _refuse_longer(lengths.max(axis=1), keep, length)
    order, offsets = assign_rows(np.minimum(lengths, length, out=lengths), length)
    owners = keep[order]
    spans = np.empty((len(sides), len(owners), 2), np.int64)
    for span, side in zip(spans, sides, strict=True):
        span[:, 0], span[:, 1] = side.offsets[owners], side.offsets[owners + 1]
    return Rows(tuple(side.tokens for side in sides), spans, owners, offsets, length)


def windows(documents: Ragged, row_length: int) -> Rows:
    """Cuts documents, laid end to end, into rows of `row_length + 1` tokens that overlap by one.

    Every token but a document's first then follows a token of its own segment exactly once.
    """
    bounds = documents.offsets
    starts = np.arange(0, bounds[-1] - 1, row_length)
    stops = np.minimum(starts + row_length + 1, bounds[-1])
    first = np.searchsorted(bounds, starts, side="right") - 1
    counts = np.searchsorted(bounds, stops, side="left") - first
    owners = _ranges(first, counts)
    spans = np.empty((1, len(owners), 2), np.int64)
    spans[0, :, 0] = np.maximum(bounds[owners], np.repeat(starts, counts))
    spans[0, :, 1] = np.minimum(bounds[owners + 1], np.repeat(stops, counts))
    return Rows((documents.tokens,), spans, owners, offsets_of(counts), row_length + 1)


def pad(sequences: Sequence[Sequence[int]], length: int) -> Side:
    """One sequence to a row, in order."""
    ragged = Ragged.from_lists(sequences)
    _refuse_longer(ragged.lengths, np.arange(len(ragged)), length)
    real = np.arange(length) < ragged.lengths[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = ragged.tokens
    return Side(tokens, real.astype(np.int32))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of these lengths starts when they are laid end to end, and then their sum."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(start, start + count)` for each pair, end to end."""
    bounds = offsets_of(counts)
    return np.repeat(starts - bounds[:-1], counts) + np.arange(bounds[-1])


def _refuse_longer(lengths: np.ndarray, examples: np.ndarray, length: int) -> None:
    if lengths.max(initial=0) > length:
        raise UserError(
            f"Example {examples[lengths.argmax()]} has {lengths.max():,} tokens,"
            f" and a row holds {length:,}. Use longer rows."
        )
