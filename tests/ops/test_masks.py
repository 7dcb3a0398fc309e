import functools
import itertools
import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.tiny import strict_ranks  # noqa: F401
from transformer import Mask, causal_mask, padding_mask, segment_mask, segment_positions

ROWS, QUERIES, KEYS = 2, 3, 5


def ids(length):
    return arrays(np.int32, (ROWS, length), elements=st.integers(0, 2), fill=st.nothing())


# Each mask comes with its meaning for one row, query and key.
MASKS = st.one_of(
    st.just((causal_mask(), lambda row, q, k: k <= q + KEYS - QUERIES)),
    ids(KEYS).map(lambda real: (padding_mask(real), lambda row, q, k: real[row, k] != 0)),
    st.builds(
        lambda a, b: (segment_mask(a, b), lambda row, q, k: a[row, q] == b[row, k] != 0),
        ids(QUERIES),
        ids(KEYS),
    ),
    arrays(bool, (QUERIES, KEYS)).map(lambda matrix: (matrix, lambda row, q, k: matrix[q, k])),
)


@given(st.lists(MASKS, max_size=5))
def test_combined_masks_show_only_what_every_one_shows(parts):
    combined = functools.reduce(operator.and_, (mask for mask, _ in parts), Mask())
    visible = np.broadcast_to(combined.dense(QUERIES, KEYS), (ROWS, QUERIES, KEYS))
    for index in np.ndindex(visible.shape):
        assert visible[index] == all(sees(*index) for _, sees in parts)


def test_two_segment_masks_both_apply():
    mask = segment_mask(np.array([1, 1, 2])) & segment_mask(np.array([1, 2, 2]))
    np.testing.assert_array_equal(mask.dense(3, 3), np.eye(3, dtype=bool))


@given(ids(8))
def test_positions_start_again_in_each_segment(segments):
    expected = [
        [place for _, run in itertools.groupby(row) for place, _ in enumerate(run)]
        for row in segments
    ]
    assert segment_positions(segments).tolist() == expected
