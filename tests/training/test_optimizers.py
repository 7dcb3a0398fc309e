import jax
import numpy as np
import optax
import pytest

import transformer
from tests import tiny
from transformer import OptimizerConfig, make_optimizer
from transformer.training.optimizers import MUON_MOMENTUM, schedule

MODEL = tiny.config(key_value_heads=2, positions="learned", tie_embeddings=False)
PARAMS = tiny.params(MODEL)


def shares(steps, **options):
    return np.asarray(jax.jit(schedule(OptimizerConfig(**options), steps))(np.arange(steps)))


@pytest.mark.parametrize("steps", [1, 2, 7, 100_000])
@pytest.mark.parametrize("name", ["linear", "cosine", "inverse_sqrt", "constant"])
def test_a_schedule_rises_to_its_peak_then_falls_and_is_never_zero(name, steps):
    rates = shares(steps, schedule=name)
    peak = max(1, min(100, steps // 5)) - 1
    assert rates.min() > 0 and rates[peak] == pytest.approx(1)
    assert (np.diff(rates[: peak + 1]) > 0).all() and (np.diff(rates[peak:]) < 1e-6).all()
    if steps > 7:
        last = {"constant": 1, "inverse_sqrt": (100 / steps) ** 0.5}.get(name, 0)
        assert rates[-1] == pytest.approx(last, abs=1e-4)


def test_inverse_sqrt_is_the_paper_s_formula():
    step = np.arange(1, 100_001)
    paper = 512**-0.5 * np.minimum(step**-0.5, step * 4000**-1.5)
    ours = (512 * 4000) ** -0.5 * shares(100_000, schedule="inverse_sqrt", warmup_steps=4000)
    np.testing.assert_allclose(ours, paper, rtol=1e-5)


def test_cosine_and_linear_have_their_shapes():
    cosine = optax.cosine_decay_schedule(1, 91)(np.arange(91))
    tiny.assert_close(shares(100, schedule="cosine", warmup_steps=10)[9:], cosine)
    linear = np.interp(np.arange(100), [-1, 9, 50, 100], [0, 1, 1, 0])
    tiny.assert_close(shares(100, warmup_steps=10, decay_fraction=0.5), linear)


def updates(optimizer, gradients):
    state, update = jax.jit(optimizer.init)(PARAMS), jax.jit(optimizer.update)
    for gradient in gradients:
        change, state = update(gradient, state, PARAMS)
        yield jax.device_get(change)


def in_blocks(path, x):
    return x.ndim == 2 and "layers" in jax.tree_util.keystr(path)


def test_stacked_muon_equals_optax_s_on_block_matrices_and_adamw_elsewhere():
    """Optax also corrects its momentum for bias, so it is given plain Nesterov momentum."""
    gradients = [tiny.params(MODEL, seed) for seed in (1, 2, 3)]
    nesterov = updates(optax.trace(MUON_MOMENTUM, nesterov=True), gradients)
    numbers = jax.tree.map_with_path(
        lambda path, x: optax.contrib.MuonDimensionNumbers(0, 1) if in_blocks(path, x) else None,
        PARAMS,
    )
    muon = optax.contrib.muon(1.0, beta=0, weight_decay=0.1, muon_weight_dimension_numbers=numbers)
    decayed = jax.tree.map(lambda x: x.ndim == 2, PARAMS)
    adamw = optax.adamw(0.5, b2=0.98, weight_decay=0.1, mask=decayed)
    config = OptimizerConfig("muon", 0.5, 1.0, "constant", clip_norm=None)
    ours = updates(make_optimizer(config, MODEL, 3), gradients)
    for change, *both in zip(ours, updates(muon, nesterov), updates(adamw, gradients), strict=True):
        expected = jax.tree.map_with_path(lambda path, a, b: a if in_blocks(path, a) else b, *both)
        tiny.assert_close(change, expected, 1e-4)


def test_gradients_are_clipped_by_their_global_norm():
    # With a huge epsilon and rate, Adam's first update is minus the gradient.
    config = OptimizerConfig("adamw", 1e6, weight_decay=0.0, epsilon=1e6, clip_norm=0.5)
    (change,) = updates(transformer.make_optimizer(config, MODEL, 1), [PARAMS])
    norm = sum(np.square(x).sum() for x in jax.tree.leaves(PARAMS)) ** 0.5
    tiny.assert_close(change, jax.tree.map(lambda x: -0.5 * x / norm, PARAMS), 1e-6)
