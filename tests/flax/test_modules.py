import importlib

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec

import transformer
from tests import tiny
from tests.own_attention import LearnedBias
from tests.tiny import strict_ranks  # noqa: F401
from transformer import sharding
from transformer.flax import linen
from transformer.layers import attention, block, stack

CONFIG = tiny.config(dropout=0.2, attention_dropout=0.2)
BATCH = tiny.batch()
X, MEMORY = jax.device_put((tiny.normal(0, 2, 6, 16), tiny.normal(1, 2, 7, 16)))
SEGMENTS, MASK = BATCH["target_segments"], transformer.causal_mask()
REMEMBERED = stack.Memory(MEMORY, BATCH["source_segments"])

# The module's settings, the call's arguments and keywords, and the pure function's result.
MODULES = {
    "MultiHeadAttention": (
        {"own": LearnedBias()},
        (X, MASK),
        {},
        lambda p: attention.apply(p, CONFIG, X, MASK, own=LearnedBias()).output,
    ),
    "Block": (
        {"role": "decoder", "cross": True},
        (X, MASK),
        {"memory": MEMORY},
        lambda p: block.apply(p, CONFIG, X, MASK, role="decoder", memory=MEMORY).output,
    ),
    "Encoder": (
        {},
        (X, SEGMENTS),
        {},
        lambda p: stack.apply(p, CONFIG, X, SEGMENTS, role="encoder").output,
    ),
    "Decoder": (
        {"cross": True},
        (X, SEGMENTS),
        {"memory": REMEMBERED},
        lambda p: stack.apply(p, CONFIG, X, SEGMENTS, role="decoder", memory=REMEMBERED).output,
    ),
    "Transformer": (
        {},
        (),
        tiny.inputs(BATCH),
        lambda p: transformer.apply(p, CONFIG, **tiny.inputs(BATCH)),
    ),
}


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_module(name):
    return getattr(importlib.import_module("transformer.flax.nnx"), name)


@pytest.mark.parametrize("name", MODULES)
def test_linen_module_equals_the_pure_function(name):
    settings, arguments, keywords, pure = MODULES[name]
    module = getattr(linen, name)(CONFIG, **settings)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *arguments, **keywords))
    params = tiny.draw(nn.unbox(shapes)["params"])
    both = jax.jit(lambda p: (module.apply({"params": p}, *arguments, **keywords), pure(p)))
    tiny.assert_close(*both(params))


@pytest.mark.parametrize("name", MODULES)
def test_nnx_module_equals_the_pure_function(nnx, name):
    settings, arguments, keywords, pure = MODULES[name]
    module = nnx.eval_shape(lambda: nnx_module(name)(CONFIG, **settings, rngs=nnx.Rngs(0)))
    module.eval()
    params = tiny.draw(nnx.to_pure_dict(nnx.state(module, nnx.Param))["params"])
    nnx.update(module, {"params": params})
    module.rngs = nnx.Rngs(0).dropout
    tiny.assert_close(*nnx.jit(lambda m, p: (m(*arguments, **keywords), pure(p)))(module, params))


def test_linen_dropout_follows_the_dropout_stream():
    module = linen.Block(CONFIG)
    variables = jax.jit(module.init)(jax.random.key(0), X)
    run = jax.jit(lambda seed: module.apply(variables, X, rngs={"dropout": jax.random.key(seed)}))
    np.testing.assert_array_equal(run(1), run(1))
    assert np.abs(run(1) - run(2)).max() > 0.1


def test_nnx_module_drops_afresh_and_has_the_pure_gradient_after_eval(nnx):
    module = nnx.jit(lambda: nnx_module("Block")(CONFIG, rngs=nnx.Rngs(0)))()
    run = nnx.jit(lambda module: module(X))
    assert np.abs(run(module) - run(module)).max() > 0.1
    module.eval()
    gradients = nnx.jit(nnx.grad(lambda module: module(X).var()))(module)
    pure = jax.jit(jax.grad(lambda params: block.apply(params, CONFIG, X).output.var()))
    tiny.assert_close(nnx.to_pure_dict(gradients)["params"], pure(module.pure_params()))


def test_linen_axes_give_the_package_s_own_layout():
    module, mesh = linen.Transformer(CONFIG), sharding.make_mesh(2, 2)
    shapes = jax.eval_shape(module.init, jax.random.key(0), **tiny.inputs(BATCH))
    axes = nn.get_partition_spec(shapes)["params"]
    assert axes["embedding"]["weight"] == PartitionSpec("vocab", "width")
    theirs = nn.logical_to_mesh_sharding(axes, mesh, tuple(sharding.RULES.items()))
    ours = sharding.shardings(mesh, transformer.spec(CONFIG))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.is_equivalent_to(b, 2), theirs, ours))


def test_nnx_parameters_carry_their_logical_axes(nnx):
    module = nnx.eval_shape(lambda: nnx_module("Block")(CONFIG, rngs=nnx.Rngs(0)))
    axes = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(module, nnx.Param)))["params"]
    assert axes["mlp"]["down"]["weight"] == PartitionSpec("mlp", "width")
