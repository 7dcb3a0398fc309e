import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import attention, causal_mask, padding_mask

QUERIES, KEYS, VALUES = (tiny.normal(seed, 2, n, 4, 8) for seed, n in enumerate([5, 7, 7]))


def test_attention_and_its_weights_equal_flax_s():
    bias, visible = tiny.normal(3, 2, 4, 5, 7), tiny.normal(4, 2, 5, 7) > -0.5
    ours = jax.jit(functools.partial(attention, return_weights=True))
    options = {"bias": bias, "mask": visible[:, None]}
    theirs = (
        jax.jit(nn.dot_product_attention)(QUERIES, KEYS, VALUES, **options),
        jax.jit(nn.dot_product_attention_weights)(QUERIES, KEYS, **options),
    )
    tiny.assert_close(ours(QUERIES, KEYS, VALUES, visible, bias=bias), theirs)


def test_any_number_of_batch_axes_is_taken():
    run = jax.jit(lambda *inputs: attention(*inputs, causal_mask()))
    expected = np.asarray(run(QUERIES, KEYS, VALUES))
    tiny.assert_close(run(QUERIES[1], KEYS[1], VALUES[1]), expected[1])
    tiny.assert_close(run(QUERIES[:, None], KEYS[:, None], VALUES[:, None]), expected[:, None])


def test_a_query_that_sees_nothing_has_zero_weights():
    mask = padding_mask(np.arange(14).reshape(2, 7) < 3)
    output, weights = jax.jit(lambda: attention(QUERIES, KEYS, VALUES, mask, return_weights=True))()
    assert not np.asarray(output)[1].any() and not np.asarray(weights)[1].any()
    tiny.assert_close(np.asarray(weights)[0, ..., :3].sum(-1), np.ones((4, 5)))


def test_softmax_of_bfloat16_inputs_is_float32():
    inputs = [(30 * x).astype(jnp.bfloat16) for x in (QUERIES, KEYS, VALUES)]
    run = jax.jit(functools.partial(attention, return_weights=True))
    output, weights = run(*inputs)
    assert (output.dtype, weights.dtype) == (jnp.bfloat16, jnp.float32)
    tiny.assert_close(weights, run(*(x.astype(np.float32) for x in inputs))[1], 1e-3)


@pytest.mark.parametrize("kernel", ["xla", "blockwise"])
def test_dropout_on_weights_keeps_their_mean_and_differs_for_each_query(kernel):
    queries, keys = np.zeros((1, 512, 1, 64), np.float32), np.eye(64, dtype="f")[None, :, None]
    run = functools.partial(attention, dropout_rate=0.25, kernel=kernel)
    weights = np.asarray(jax.jit(run)(queries, keys, keys, key=jax.random.key(0)))[0, :, 0]
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert weights.sum(-1).mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(weights, axis=0)) == 512


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.zeros((5, 7)), "additive mask"), (np.ones((2, 4, 5, 7), bool), "no axis for heads")],
)
def test_a_mask_that_could_be_misread_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(attention, QUERIES, KEYS, VALUES, mask)
