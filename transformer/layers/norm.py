"""LayerNorm and RMSNorm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.ops.precision import activation_type
from transformer.params import Params, Spec, Specs, ones


def spec(config: ModelConfig) -> Specs:
    """A scale, and for LayerNorm a bias."""
    scale = Spec((config.width,), initializer=ones)
    return {"scale": scale} | ({"bias": Spec((config.width,))} if config.norm == "layer" else {})


def apply(
    params: Params, config: ModelConfig, x: Float[Array, "*batch width"]
) -> Float[Array, "*batch width"]:
    """Normalises the last axis, in float32. RMSNorm leaves the mean in."""
    y = _standardize(config.norm == "layer", config.norm_epsilon, x)
    y *= jax.lax.broadcast_to_rank(params["scale"], y.ndim)
    if "bias" in params:
        y += jax.lax.broadcast_to_rank(params["bias"], y.ndim)
    return y.astype(activation_type(config.precision))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardize(center: bool, epsilon: float, x: Array) -> Array:
    return _standardized_and_factor(center, epsilon, x)[0]


def _standardized_and_factor(center: bool, epsilon: float, x: Array) -> tuple[Array, Array]:
    x = x.astype(jnp.float32)
    if center:
        x -= x.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    return x * factor, factor


@_standardize.defjvp
def _standardize_derivative(center: bool, epsilon: float, primals: Any, tangents: Any) -> Any:
    """Its two means do not depend on each other, so the backward pass reads each row once."""
    y, factor = _standardized_and_factor(center, epsilon, *primals)
    change = tangents[0].astype(jnp.float32)
    removed = y * (y * change).mean(-1, keepdims=True)
    if center:
        removed += change.mean(-1, keepdims=True)
    return y, factor * (change - removed)
