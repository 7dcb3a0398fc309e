"""LayerNorm and RMSNorm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.params import Params, Spec, Specs, ones


def spec(config: ModelConfig) -> Specs:
    """A scale, and for LayerNorm a bias."""
    scale = Spec((config.width,), initializer=ones)
    return {"scale": scale} | ({"bias": Spec((config.width,))} if config.norm == "layer" else {})


def apply(
    params: Params, config: ModelConfig, x: Float[Array, "*batch width"]
) -> Float[Array, "*batch width"]:
    """Normalises the last axis, in float32. RMSNorm leaves the mean in."""
    x = x.astype(jnp.float32)
    if config.norm == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon)
    x *= jax.lax.broadcast_to_rank(params["scale"], x.ndim)
    return x + jax.lax.broadcast_to_rank(params["bias"], x.ndim) if "bias" in params else x
