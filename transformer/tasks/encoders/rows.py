"""Packed rows of texts or pairs, for training and for scoring."""

import math
from collections.abc import Sequence

import numpy as np

from transformer.bundle import Bundle
from transformer.config import DataConfig
from transformer.data.encoding import encode_side
from transformer.data.packing import Rows, pack
from transformer.models.losses import Batch
from transformer.tasks.base import scored_examples
from transformer.tasks.encoders.inputs import share

USUAL_ROW_LENGTH = 64


def take_inputs(rows: Rows, indices: np.ndarray, token_types: int) -> Batch:
    """The arguments of `apply` for these rows. A pair's texts follow one another in one segment."""
    sides = rows.take(indices)
    if len(sides) == 1:
        return {"tokens": sides[0].tokens, "segment_ids": sides[0].segment_ids}
    # Only a pair that is alone in its row can be too long for it. Each text keeps its end token.
    sizes = [np.count_nonzero(side.segment_ids, axis=1, keepdims=True) for side in sides]
    columns = np.arange(rows.length)[None]
    for side, size, kept in zip(sides, sizes, share(sizes[0], sizes[1], rows.length), strict=True):
        dropped = (columns >= kept - 1) & (columns < size - 1)
        side.tokens[dropped] = side.segment_ids[dropped] = 0
    tokens, segments = (np.hstack(halves) for halves in zip(*sides, strict=True))
    ranks = np.where(segments == 0, rows.length + 1, segments)
    order = np.argsort(ranks, axis=1, kind="stable")[:, : rows.length]
    tokens, segments = (np.take_along_axis(x, order, 1) for x in (tokens, segments))
    inputs = {"tokens": tokens, "segment_ids": segments}
    if token_types > 1:
        inputs["token_types"] = (order >= rows.length).astype(np.int32)
    return inputs


def scoring_rows(
    bundle: Bundle, data: DataConfig, name: str, columns: Sequence[Sequence[str]]
) -> Rows:
    """Packs examples as validation does. Those too long are counted, and left out or cut."""
    limit = bundle.config.max_length
    sides = [encode_side(bundle.vocabulary, texts, start=not n) for n, texts in enumerate(columns)]
    lengths = np.sum([side.lengths for side in sides], axis=0)
    keep = scored_examples(lengths, limit, data.truncate, name)
    unit = data.row_length or USUAL_ROW_LENGTH
    length = min(math.ceil(lengths[keep].max() / unit) * unit, limit)
    return pack(sides, length, keep, truncate=True, joined=True)
