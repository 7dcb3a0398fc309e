import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.data import binning
from transformer.data.packing import Ragged, pack, pad, windows
from transformer.errors import UserError


def counting(lengths):
    """Sequences in which no token comes twice."""
    return Ragged(np.arange(1, sum(lengths) + 1), np.cumsum([0, *lengths]))


def unpack(rows):
    """Each example's tokens on each side, read back out of the rows."""
    indices = np.arange(len(rows))
    sides = rows.take(indices)
    return [
        (example, [side.tokens[row][side.segment_ids[row] == rank + 1].tolist() for side in sides])
        for (row, rank), example in np.ndenumerate(rows.example_indices(indices))
        if example >= 0
    ]


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 70), st.integers(0, 200))
def test_each_example_is_packed_once_whole_and_aligned(seed, side_count, length, count):
    lengths = np.random.default_rng(seed).integers(1, length + 1, (side_count, count))
    sides = [counting(side) for side in lengths]
    rows = pack(sides, length)
    assert sorted(unpack(rows)) == [(i, [side[i].tolist() for side in sides]) for i in range(count)]
    assert (rows.examples, rows.tokens) == (count, tuple(lengths.sum(axis=1)))
    for tokens, segment_ids in rows.take(np.arange(len(rows))):
        assert tokens.dtype == segment_ids.dtype == np.int32
        assert tokens.shape == (len(rows), length)
        assert ((tokens == 0) == (segment_ids == 0)).all()
        steps = np.diff(segment_ids, prepend=0)
        assert np.isin(steps[segment_ids > 0], [0, 1]).all()


def test_a_corpus_of_several_blocks_is_packed_whole(monkeypatch):
    monkeypatch.setattr(binning, "_BLOCK", 16)
    side = counting(np.random.default_rng(0).integers(1, 9, 100))
    assert sorted(unpack(pack([side], 16))) == [(i, [side[i].tolist()]) for i in range(100)]


def test_rows_are_nearly_full_and_mixed_even_from_a_sorted_file():
    random = np.random.default_rng(0)
    source = np.sort(4 + random.gamma(5, 2.2, 5000).astype(int))
    target = source + random.integers(-3, 4, 5000)
    rows = pack([counting(source), counting(target)], 64)
    assert min(rows.tokens) / (len(rows) * 64) > 0.98
    examples = np.ma.masked_less(rows.example_indices(np.arange(len(rows))), 0)
    assert np.ma.median(examples.max(axis=1) - examples.min(axis=1)) > 2000


def test_row_minus_one_is_all_padding_and_other_wrong_rows_are_refused():
    rows = pack([counting([2, 2])], 4)
    [(tokens, segment_ids)] = rows.take(np.array([-1, 0, -1]))
    assert segment_ids.tolist() == [[0, 0, 0, 0], [1, 1, 2, 2], [0, 0, 0, 0]]
    assert not tokens[[0, 2]].any()
    assert rows.example_indices(np.array([-1])).tolist() == [[-1, -1]]
    for wrong in (-2, 1):
        with pytest.raises(IndexError):
            rows.take(np.array([wrong]))


def test_a_long_example_is_refused_left_out_or_cut_before_its_last_token():
    side = counting([2, 6])
    with pytest.raises(UserError, match="Example 1 has 6 tokens"):
        pack([side], 4)
    assert unpack(pack([side], 4, keep=np.array([0]))) == [(0, [[1, 2]])]
    cut = pack([side], 4, truncate=True)
    assert sorted(unpack(cut)) == [(0, [[1, 2]]), (1, [[3, 4, 5, 8]])]
    assert cut.tokens == (6,)


def test_sides_of_unequal_size_are_refused():
    with pytest.raises(UserError, match=r"\[1, 2\]"):
        pack([counting([1]), counting([1, 1])], 4)


@given(st.lists(st.integers(2, 30), min_size=1, max_size=12), st.integers(1, 40))
def test_windows_predict_every_token_but_a_documents_first_exactly_once(lengths, row_length):
    documents = counting(lengths)
    rows = windows(documents, row_length)
    [(tokens, segment_ids)] = rows.take(np.arange(len(rows)))
    assert tokens.shape[1] == row_length + 1
    predicted = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] > 0)
    expected = [token for document in documents for token in document[1:]]
    assert tokens[:, 1:][predicted].tolist() == expected
    assert (tokens[:, :-1][predicted] + 1).tolist() == expected
    assert rows.examples == len(lengths)


def test_pad_keeps_order_and_tells_a_real_zero_from_padding():
    tokens, segment_ids = pad([[5, 0], [], [7, 8, 9]], 3)
    assert tokens.tolist() == [[5, 0, 0], [0, 0, 0], [7, 8, 9]]
    assert segment_ids.tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 1]]
    with pytest.raises(UserError, match="has 4 tokens"):
        pad([[1, 2, 3, 4]], 3)
