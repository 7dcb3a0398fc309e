"""Dropout, from a hash of each element's index."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def dropout(x: Float[Array, "*shape"], rate: float, key: Array | None) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate` and scales the rest up. No key, no dropout.

    The result depends on the key and the global shape alone, so it is the same on any mesh.
    """
    if key is None or rate == 0:
        return x
    # JAX's own generator costs some hundred operations an element and is not fused into its
    # neighbours. The key's words are already well mixed, so two cheap rounds are enough here.
    words = jax.random.key_data(key)
    index = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    bits = _mix(_mix(index + words[0]) ^ words[1])
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def split(key: Array | None, parts: int) -> list[Array | None]:
    """`jax.random.split` for a key that may be absent."""
    return [None] * parts if key is None else list(jax.random.split(key, parts))


def _mix(x: Array) -> Array:
    """A bijection on 32 bits with the constants of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
