import jax
import numpy as np
import pytest

from tests.tiny import strict_ranks  # noqa: F401
from transformer.ops.dropout import dropout

ONES = np.ones((256, 1024), np.float32)
DROP = jax.jit(dropout, static_argnums=1)


def kept(key, rate=0.5):
    return np.asarray(DROP(ONES, rate, key)) != 0


def assert_independent(first, second):
    """Their correlation is within 4.5 standard errors of zero."""
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4.5 / first.size**0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_is_met_and_the_rest_is_scaled_up(rate):
    output = np.asarray(DROP(ONES, rate, jax.random.key(0)))
    assert abs((output == 0).mean() - rate) < 4 * (rate * (1 - rate) / output.size) ** 0.5
    np.testing.assert_allclose(np.unique(output), [0, 1 / (1 - rate)], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_vary_as_coin_tosses_do(axis):
    mask = kept(jax.random.key(1))
    counts = mask.sum(axis)
    assert abs(counts.var() / (mask.shape[axis] / 4) - 1) < 4 * (2 / counts.size) ** 0.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_element_predicts_another_at_any_distance(rate):
    mask = kept(jax.random.key(2), rate).ravel()
    power = np.abs(np.fft.rfft(mask - mask.mean())) ** 2
    correlations = np.fft.irfft(power)[1:] / (mask.var() * mask.size)
    # The largest of 131,072 normal deviates is about 4.5.
    assert np.abs(correlations).max() < 6 / mask.size**0.5


def test_keys_give_independent_masks_even_when_they_differ_in_one_bit():
    key = jax.random.key(3)
    others = [jax.random.key(2), jax.random.fold_in(key, 1), *jax.random.split(key)]
    mask = kept(key)
    for other in [*others, jax.random.wrap_key_data(np.uint32([1, 3]))]:
        assert_independent(mask, kept(other))
    np.testing.assert_array_equal(mask, kept(key))


def test_no_key_means_no_dropout():
    np.testing.assert_array_equal(DROP(ONES, 0.5, None), ONES)
