import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import causal_mask
from transformer.layers import attention, linear, mlp, norm

X, MEMORY = tiny.normal(0, 2, 5, 16), tiny.normal(1, 2, 7, 16)


def flax_apply(module, params, *inputs, **options):
    with jax.numpy_rank_promotion("allow"):
        return jax.jit(module.apply)({"params": params}, *inputs, **options)


@pytest.mark.parametrize("kind", ["self", "masked", "cross"])
def test_multi_head_attention_equals_flax_s(kind):
    config = tiny.config()
    params = tiny.draw(attention.spec(config))
    theirs = {
        name: {"kernel": part["weight"].reshape(16, 4, 4), "bias": part["bias"].reshape(4, 4)}
        for name, part in params.items()
    }
    theirs["out"] = {
        "kernel": theirs.pop("output")["kernel"].reshape(4, 4, 16),
        "bias": params["output"]["bias"],
    }
    masked, memory = kind == "masked", MEMORY if kind == "cross" else None
    ours = jax.jit(attention.apply)(
        params, config, X, causal_mask() if masked else None, memory=memory
    )
    mask = np.tri(5, dtype=bool)[None, None] if masked else None
    expected = flax_apply(nn.MultiHeadAttention(4), theirs, X, memory, mask=mask)
    tiny.assert_close(ours.output, expected)


@pytest.mark.parametrize(("kind", "module"), [("layer", nn.LayerNorm), ("rms", nn.RMSNorm)])
def test_norms_equal_flax_s_and_are_float32_for_bfloat16_inputs(kind, module):
    config, x = tiny.config(norm=kind, norm_epsilon=0.01), (X + 1).astype(jnp.bfloat16)
    params = tiny.draw(norm.spec(config))
    expected = flax_apply(module(epsilon=0.01), params, x.astype(np.float32))
    tiny.assert_close(jax.jit(norm.apply)(params, config, x), expected)


def test_a_gated_mlp_with_silu_is_swiglu():
    config = tiny.config(gated_mlp=True, activation="silu", bias=False)
    params = tiny.draw(mlp.spec(config))
    gate, up = (X @ params[name]["weight"] for name in ("gate", "up"))
    expected = gate / (1 + np.exp(-gate)) * up @ params["down"]["weight"]
    tiny.assert_close(jax.jit(mlp.apply)(params, config, X), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16_products_have_float32_sums_and_gradients(transposed):
    """With inputs that bfloat16 holds exactly, only a rounded sum could differ."""
    x, weight, cotangent = (
        tiny.normal(seed, *shape).astype(jnp.bfloat16).astype(np.float32)
        for seed, shape in enumerate([(9, 16), (12, 16) if transposed else (16, 12), (9, 12)])
    )

    @jax.jit
    def run(config):
        def product(weight, x):
            return linear.apply({"weight": weight}, config, x, transposed)

        output, backward = jax.vjp(product, jnp.asarray(weight), jnp.asarray(x))
        return output, backward(jnp.asarray(cotangent))

    tiny.assert_close(run(tiny.config(precision="bfloat16")), run(tiny.config()))
