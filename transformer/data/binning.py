"""Chooses which examples share a row: bin packing on every side at once."""

from collections import deque

import numpy as np

from transformer.data.order import permutation

_BLOCK = 2**18
"""Examples are packed this many at a time, which bounds the memory and the cost of a search."""
_TRIES = 6


def assign_rows(lengths: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """For `lengths[examples, sides]`: the examples in row order, and where each row starts.

    A row opens with the longest example left, goes on with random ones, and closes with the two
    that fill it best. So rows are nearly full, and each holds a mix of lengths.
    """
    order = permutation(len(lengths))
    sizes = [np.zeros(1, np.int64)]
    for block in np.array_split(order, -(-len(order) // _BLOCK)) if len(order) else ():
        shapes, shape_of = _distinct(lengths[block])
        picks, row_sizes = _Stock(shapes, shape_of, length).fill_rows()
        # Examples of one shape are interchangeable: the nth pick of it is its nth example.
        block[np.argsort(picks, kind="stable")] = block[np.argsort(shape_of, kind="stable")]
        sizes.append(np.array(row_sizes))
    return order, np.cumsum(np.concatenate(sizes))


def _distinct(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of `lengths`, those with most tokens first, and each example's place."""
    code = np.ravel_multi_index(tuple(lengths.T), tuple(lengths.max(axis=0) + 1))
    _, first, place = np.unique(code, return_index=True, return_inverse=True)
    by_size = np.argsort(-lengths[first].sum(axis=1), kind="stable")
    return lengths[first[by_size]], np.argsort(by_size)[place]


class _Stock:
    """The examples still to place, counted by shape: their length on each side.

    For speed, the lengths of a shape, or the room left in a row, are the fields of one integer.
    Room has a guard bit above each field, which a subtraction clears if that side overflows.
    """

    def __init__(self, shapes: np.ndarray, shape_of: np.ndarray, length: int) -> None:
        self.width = length.bit_length() + 1
        self.guards = self.join([1 << (self.width - 1)] * shapes.shape[1])
        self.empty_row = self.guards + self.join([length] * shapes.shape[1])
        self.sides = shapes.T.astype(np.int32, order="C")
        self.sizes = [self.join(shape) for shape in shapes.tolist()]
        two_typical = np.minimum(2 * np.median(shapes[shape_of], axis=0), length)
        self.plenty = self.join(two_typical.astype(int).tolist())
        self.left = np.bincount(shape_of).tolist()
        self.in_stock = np.ones(len(shapes), bool)
        self.draws = deque(shape_of.tolist())
        self.best_fits: dict[int, tuple[int, int]] = {}

    def join(self, lengths: list[int]) -> int:
        return sum(value << (self.width * side) for side, value in enumerate(lengths))

    def fill_rows(self) -> tuple[list[int], list[int]]:
        """The shapes in the order they are placed, and how many go in each row."""
        picks: list[int] = []
        row_sizes = []
        while (shape := self.best_fit(self.empty_row)[0]) >= 0:
            room, before = self.empty_row, len(picks)
            while shape >= 0:
                picks.append(shape)
                room -= self.sizes[shape]
                self.left[shape] -= 1
                if not self.left[shape]:
                    self.in_stock[shape] = False
                shape = self.choose(room)
            row_sizes.append(len(picks) - before)
        return picks, row_sizes

    def choose(self, room: int) -> int:
        """The next shape for a row with this much room, or -1 if none fits."""
        guards, draws = self.guards, self.draws
        roomy = (room - self.plenty) & guards == guards
        best, least_waste = (-1, 1 << 62) if roomy else self.best_fit(room)
        if not roomy and (best < 0 or least_waste == 0):
            return best
        for _ in range(_TRIES):
            while draws and not self.left[draws[0]]:
                draws.popleft()
            if not draws:
                break
            shape = draws[0]
            draws.rotate(-1)
            rest = room - self.sizes[shape]
            if rest & guards != guards:
                continue
            if (rest - self.plenty) & guards == guards:
                return shape
            waste = self.best_fit(rest)[1]
            if waste == 0:
                return shape
            if waste < least_waste:
                best, least_waste = shape, waste
        return best if best >= 0 else self.best_fit(room)[0]

    def best_fit(self, room: int) -> tuple[int, int]:
        """The largest shape in stock that fits, or -1, and the tokens of room that it leaves."""
        known = self.best_fits.get(room)
        if known and (known[0] < 0 or self.left[known[0]]):
            return known
        fits, free = self.in_stock, 0
        for side, lengths in enumerate(self.sides):
            space = (room >> (self.width * side)) & ((1 << (self.width - 1)) - 1)
            fits, free = fits & (lengths <= space), free + space
        shape = int(fits.argmax())
        found = (shape, free - sum(self.sides[:, shape].tolist())) if fits[shape] else (-1, free)
        self.best_fits[room] = found
        return found
