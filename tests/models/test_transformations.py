"""Every public pure function under `jit`, `vmap`, `pmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import transformer
from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer.layers import attention, block, embedding, mlp, norm, stack
from transformer.models import encoder_decoder

# A smooth activation, so that finite differences can check the gradients.
CONFIG = tiny.config(activation="silu", gated_mlp=True, positions="rotary")
PARAMS, BATCH = tiny.params(CONFIG), tiny.batch()
LAYER = PARAMS["decoder"]["layers"]["0"]
TOKENS, SEGMENTS = BATCH["target_tokens"], BATCH["target_segments"]
X, HEADS = tiny.normal(0, 2, 6, 16), tiny.normal(1, 2, 6, 4, 4)
SEARCH = {"length": 4, "start_id": 1, "end_id": 2}


def masked_attention(x, segments):
    mask = transformer.causal_mask() & transformer.segment_mask(segments)
    return transformer.attention(x, x**2, x, mask & transformer.padding_mask(segments))


def train(params, batch):
    state = transformer.train_state(params, CONFIG, optax.sgd(0.1))
    state, metrics = transformer.train_step(state, batch)
    return state.params, metrics


def optimize(gradients):
    optimizer = transformer.make_optimizer(transformer.OptimizerConfig(), CONFIG, 10)
    return optimizer.update(gradients, optimizer.init(gradients), gradients)[0]


def beam_search(params, sources, limits):
    def step(state, tokens):
        return encoder_decoder.step(params, CONFIG, state, tokens)

    state = encoder_decoder.start(params, CONFIG, sources, None, 4, beams=2)
    return transformer.beam_search(step, encoder_decoder.reorder, state, limits, beams=2, **SEARCH)


def greedy_search(table, limits):
    return transformer.greedy_search(lambda _, last: (table[last], None), None, limits, **SEARCH)


def with_config(function, **options):
    return lambda params, *inputs: function(params, CONFIG, *inputs, **options)


# A function and its arguments. The gradient is taken by the first.
DIFFERENTIABLE = {
    "attention and masks": (masked_attention, HEADS, SEGMENTS),
    "rotary_positions": (transformer.rotary_positions, HEADS, TOKENS),
    "cross_entropy": (transformer.cross_entropy, tiny.normal(2, 2, 6, 20), TOKENS, SEGMENTS),
    "embedding": (
        lambda p, ids: embedding.logits(p, CONFIG, embedding.apply(p, CONFIG, ids)),
        {"embedding": PARAMS["embedding"]},
        TOKENS,
    ),
    "norm": (lambda x, params: norm.apply(params, CONFIG, x), X, LAYER["mlp_norm"]),
    "mlp": (with_config(mlp.apply), LAYER["mlp"], X),
    "multi-head attention": (with_config(attention.apply), LAYER["attention"], X),
    "block": (lambda p, x: block.apply(p, CONFIG, x, memory=x[:, 1:]), LAYER, X),
    "encode": (with_config(transformer.encode), PARAMS, TOKENS, SEGMENTS),
    "decode": (
        lambda p, ids, x: transformer.decode(p, CONFIG, ids, memory=stack.Memory(x)),
        PARAMS,
        TOKENS,
        X,
    ),
    "apply": (with_config(transformer.apply), PARAMS, *tiny.inputs(BATCH).values()),
    "loss": (with_config(transformer.loss, smoothing=0.1), PARAMS, BATCH),
}
SMALL = tiny.config(family="decoder")
FUNCTIONS = DIFFERENTIABLE | {
    "dense mask": (lambda ids: transformer.segment_mask(ids).dense(6, 6), SEGMENTS),
    "segment_positions": (transformer.segment_positions, SEGMENTS),
    "sinusoidal_positions": (lambda places: transformer.sinusoidal_positions(places, 6), TOKENS),
    "init": (lambda seeds: transformer.init(SMALL, jax.random.key(seeds[0])), np.arange(4)),
    "make_optimizer": (optimize, PARAMS),
    "train_step": (train, PARAMS, BATCH),
    "beam_search": (beam_search, PARAMS, TOKENS, np.array([4, 2])),
    "greedy_search": (greedy_search, tiny.normal(3, 20, 20), np.array([4, 2])),
}


def variant(arguments, number):
    def vary(x):
        return x * (1 + number / 8) if x.dtype == np.float32 else np.roll(x, number, axis=0)

    return jax.tree.map(vary, arguments)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_and_pmap_equal_a_loop_over_jit(name):
    function, *arguments = FUNCTIONS[name]
    variants = [variant(arguments, number) for number in range(4)]
    expected = stacked([jax.jit(function)(*each) for each in variants])
    for mapped in jax.jit(jax.vmap(function)), jax.pmap(function, devices=jax.devices()[:4]):
        tiny.assert_close(mapped(*stacked(variants)), expected, 1e-4)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_gradient_equals_finite_differences(name):
    function, first, *rest = DIFFERENTIABLE[name]

    def number(first, rest):
        output, _ = ravel_pytree(function(first, *rest))
        return jnp.vdot(output, tiny.normal(4, len(output)))

    both = jax.jit(jax.value_and_grad(number))
    gradient = jax.device_get(both(first, rest)[1])
    random = np.random.default_rng(5)
    direction = jax.tree.map(lambda x: 3e-4 * random.standard_normal(x.shape, "f"), gradient)
    up, down = (
        both(jax.tree.map(move, first, direction), rest)[0] for move in (np.add, np.subtract)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert (float(up) - float(down)) / 2 == pytest.approx(slope, rel=0.02)
