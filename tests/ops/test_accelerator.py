"""Run on a GPU or TPU with `JAX_PLATFORMS=cuda pytest -m accelerator`, or `tpu`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer
from tests import tiny
from tests.ops.kernel_cases import CASES, check

pytestmark = pytest.mark.accelerator


@pytest.fixture
def fused():
    if jax.default_backend() == "cpu":
        pytest.fail("These tests need an accelerator: set JAX_PLATFORMS to cuda or tpu.")
    return {"gpu": "cudnn", "tpu": "splash"}[jax.default_backend()]


@pytest.mark.parametrize("case", CASES)
def test_fused_kernel_equals_reference(fused, case):
    check(functools.partial(transformer.attention, kernel=fused), CASES[case], jnp.bfloat16)


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(
    ("kernel", "case", "dtype"),
    [
        ("blockwise", "causal odd length grouped", "float32"),
        ("blockwise", "packed grouped with half a tile and an empty row", "bfloat16"),
        ("blockwise", "packed cross grouped with a missing source", "bfloat16"),
        ("xla", "padded with half a tile and an empty row", "bfloat16"),
    ],
)
def test_unfused_kernel_equals_reference(kernel, case, dtype):
    check(functools.partial(transformer.attention, kernel=kernel), CASES[case], jnp.dtype(dtype))


def test_packed_rows_stay_isolated_through_the_whole_model(fused):
    config = tiny.config(width=128, heads=2, mlp_width=128, precision="bfloat16", kernel=fused)
    params = tiny.params(config)
    batch = tiny.batch([(50, 70), (70,), ()], [(100, 60), (60,), ()], (128, 192))
    changed = {}
    for name, start, size in [("source_tokens", 50, 70), ("target_tokens", 100, 60)]:
        batch[name][1, :size] = batch[name][0, start : start + size]
        changed[name] = batch[name].copy()
        changed[name][0, :start] = (changed[name][0, :start] + 1) % tiny.VOCAB

    before, after = (
        np.asarray(tiny.logits(params, config, x), np.float32) for x in (batch, batch | changed)
    )
    assert np.isfinite(before).all()
    assert np.abs(after[0, :100] - before[0, :100]).max() > 1
    np.testing.assert_array_equal(after[0, 100:160], before[0, 100:160])
    np.testing.assert_allclose(before[0, 100:160], before[1, :60], atol=0.03 * np.abs(before).max())
