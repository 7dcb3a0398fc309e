"""Which rows make the batch at each step."""

from functools import lru_cache

import numpy as np


def batch_indices(rows: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The rows of batch `step`, counted from 0: a slice of one permutation after another."""
    if rows < 1 or batch_size < 1 or step < 0:
        raise ValueError(f"There is no batch {step} of {batch_size} among {rows} rows.")
    first, last = int(step) * batch_size, (int(step) + 1) * batch_size
    return np.concatenate(
        [
            _epoch_order(rows, seed, epoch)[max(first - epoch * rows, 0) : last - epoch * rows]
            for epoch in range(first // rows, (last - 1) // rows + 1)
        ]
    )


def row_seeds(batch_size: int, seed: int, step: int) -> np.ndarray:
    """A `uint64` for each row of batch `step`, from which to draw its masks or augmentation."""
    first = np.uint64(int(step) * batch_size) + _scramble(np.array([seed], np.uint64))
    return _scramble(first + np.arange(batch_size, dtype=np.uint64))


def draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """`[len(seeds), count]` numbers from 0 up to 1. Each row depends on its own seed alone."""
    first = _scramble(np.asarray(seeds).astype(np.uint64))[:, None]
    return (_scramble(first + np.arange(count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


def permutation(count: int, seed: int = 0, epoch: int = 0) -> np.ndarray:
    """A shuffle of `range(count)` that is the same on every machine and version of NumPy."""
    key = _scramble(_scramble(np.array([seed], np.uint64)) + np.uint64(epoch))
    # Scrambling is one to one, so there are no ties for a sorting algorithm to break its own way.
    return np.argsort(_scramble(key + np.arange(count, dtype=np.uint64)))


_epoch_order = lru_cache(maxsize=2)(permutation)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 generator's output at these positions."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
