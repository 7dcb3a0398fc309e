"""Position arithmetic. Angles are float32 whatever the model's precision."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer.config import RotaryScaling


def segment_positions(segment_ids: Int[ArrayLike, "*batch length"]) -> Int[Array, "*batch length"]:
    """Each token's place in its own segment: `[1, 1, 1, 2, 2]` gives `[0, 1, 2, 0, 1]`."""
    ids = jnp.asarray(segment_ids)
    index = jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
    starts = jnp.where(ids != jnp.roll(ids, 1, axis=-1), index, 0)
    return index - jax.lax.cummax(starts, ids.ndim - 1)


def sinusoidal_positions(
    positions: Int[ArrayLike, "*shape"], width: int, base: float = 10_000.0
) -> Float[Array, "*shape width"]:
    """The 2017 paper's encoding: sines at even indices and cosines at odd ones."""
    angles = _angles(positions, _frequencies(width, base))
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return waves.reshape(*angles.shape[:-1], -1)[..., :width]


def rotary_positions(
    x: Float[Array, "*batch length heads size"],
    positions: Int[ArrayLike, "... length"],
    base: float = 10_000.0,
    scaling: RotaryScaling | None = None,
) -> Float[Array, "*batch length heads size"]:
    """Turns each pair `(x[i], x[i + size/2])` by an angle that grows with its position."""
    angles = _angles(positions, _stretch(_frequencies(x.shape[-1], base), scaling))
    angles = jax.lax.broadcast_to_rank(angles[..., None, :], x.ndim)
    # Without the barrier the compiler evaluates the sines again for every head of every layer.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


def relative_buckets(
    distances: Int[Array, "*shape"], buckets: int, max_distance: int, causal: bool
) -> Int[Array, "*shape"]:
    """T5's buckets for key-minus-query distances: exact when near, logarithmic when far."""
    side = buckets if causal else buckets // 2
    exact = side // 2
    size = jnp.maximum(-distances, 0) if causal else jnp.abs(distances)
    # A table made on the host, so that no device's logarithm moves a boundary.
    far = np.log(np.arange(exact, max_distance + 1, dtype=np.float32) / exact)
    far = exact + (far / math.log(max_distance / exact) * (side - exact)).astype(np.int32)
    table = jnp.asarray(np.minimum(np.concatenate([np.arange(exact), far]), side - 1))
    bucket = table[jnp.minimum(size, max_distance)]
    return bucket if causal else bucket + side * (distances > 0)


def _frequencies(size: int, base: float) -> np.ndarray:
    return base ** -(np.arange(0, size, 2) / size)


def _stretch(frequencies: np.ndarray, scaling: RotaryScaling | None) -> np.ndarray:
    if scaling is None:
        return frequencies
    if scaling.original_length is None:
        return frequencies / scaling.factor
    turns = frequencies * scaling.original_length / (2 * math.pi)
    ends = [scaling.low_frequency_factor, scaling.high_frequency_factor]
    return frequencies * np.interp(turns, ends, [1 / scaling.factor, 1])


def _angles(positions: ArrayLike, frequencies: np.ndarray) -> Array:
    places = jnp.asarray(positions, jnp.float32)[..., None]
    return places * jax.lax.broadcast_to_rank(jnp.asarray(frequencies, jnp.float32), places.ndim)
