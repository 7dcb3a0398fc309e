"""Packed batches of sentence pairs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from transformer.data.encoding import encode_rows
from transformer.data.order import batch_indices
from transformer.data.packing import Rows
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.tasks.base import Split


def as_split(rows: Rows, start_id: int) -> Split:
    """The decoder reads each target shifted by one, behind the start token, and predicts it."""

    def take(indices: np.ndarray, _: np.ndarray) -> Batch:
        source, target = rows.take(indices)
        continues = np.diff(target.segment_ids, axis=1, prepend=-1) == 0
        return {
            "source_tokens": source.tokens,
            "source_segments": source.segment_ids,
            "target_tokens": np.where(continues, np.roll(target.tokens, 1, axis=1), start_id),
            "target_segments": target.segment_ids,
            "labels": target.tokens,
        }

    return Split(len(rows), rows.length, take)


def translation_batches(
    tokenizer: Tokenizer,
    sources: Sequence[str],
    targets: Sequence[str],
    *,
    batch_size: int = 32,
    row_length: int | None = None,
    seed: int = 0,
    epochs: float = 1,
) -> Iterator[Batch]:
    """Shuffled batches of `batch_size` packed rows, ready for `train_step`.

    With no `row_length`, rows fit the longest sentence. The last batch is filled up with padding.
    """
    if len(sources) != len(targets):
        raise UserError(f"There are {len(sources):,} sources and {len(targets):,} targets.")
    rows = encode_rows(tokenizer, list(zip(sources, targets, strict=True)), row_length)
    split, total = as_split(rows, tokenizer.start_id), math.ceil(epochs * len(rows))

    def batch(step: int) -> Batch:
        indices = batch_indices(split.rows, batch_size, seed, step)
        return split.take(
            np.where(np.arange(batch_size) < total - step * batch_size, indices, -1), indices
        )

    return map(batch, range(math.ceil(total / batch_size)))
