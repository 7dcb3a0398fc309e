import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from transformer.data.order import batch_indices, permutation


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 2**32 - 1))
def test_batches_are_slices_of_one_permutation_after_another(rows, batch_size, seed):
    run = np.concatenate([batch_indices(rows, batch_size, seed, step) for step in range(rows)])
    assert len(run) == rows * batch_size
    assert (np.sort(run.reshape(-1, rows)) == np.arange(rows)).all()
    assert (batch_indices(rows, len(run), seed, 0) == run).all()


def test_each_seed_and_epoch_has_its_own_order():
    orders = {tuple(batch_indices(50, 50, seed, step)) for seed in range(5) for step in range(5)}
    assert len(orders) == 25


def test_a_far_step_needs_no_earlier_one():
    assert sorted(batch_indices(1000, 1000, 3, 10**15)) == list(range(1000))


def test_changing_a_batch_does_not_change_the_next_call():
    expected = batch_indices(9, 4, 0, 0).tolist()
    batch_indices(9, 4, 0, 0)[:] = -1
    assert batch_indices(9, 4, 0, 0).tolist() == expected


def test_the_order_equals_splitmix64_in_plain_integers():
    def scramble(value):
        value = (value + 1) * 0x9E3779B97F4A7C15 % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    key = scramble(scramble(7) + 2)
    assert permutation(30, 7, 2).tolist() == sorted(range(30), key=lambda i: scramble(key + i))


def test_every_row_is_as_likely_in_every_place():
    orders = batch_indices(5, 5 * 2000, 0, 0).reshape(-1, 5)
    shares = (orders[:, :, None] == np.arange(5)).mean(axis=0)
    np.testing.assert_allclose(shares, 0.2, atol=0.035)
