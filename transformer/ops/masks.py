"""Masks describe who may see whom. They become a matrix only when a kernel needs one."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped


class Mask(struct.PyTreeNode):
    """Which keys each query may see. Combine masks with `&`; `Mask()` hides nothing.

    The positions hide nothing either. They say where each query and key stands in its own
    sequence, which differs from its index in a packed row or a cache.
    """

    causal: bool = struct.field(pytree_node=False, default=False)
    real_keys: Bool[Array, "*#batch keys"] | None = None
    query_segments: Int[Array, "*#batch queries"] | None = None
    key_segments: Int[Array, "*#batch keys"] | None = None
    allowed: Bool[Array, "*#batch #queries #keys"] | None = None
    query_positions: Int[Array, "*#batch queries"] | None = None
    key_positions: Int[Array, "*#batch keys"] | None = None

    def __and__(self, other: "Mask | ArrayLike") -> "Mask":
        if not isinstance(other, Mask):
            other = as_mask(other)
        allowed = _both(self.allowed, other.allowed)
        if self.key_segments is not None:
            allowed = _both(allowed, other._same_segment())
        segmented = self if self.key_segments is not None else other
        placed = self if self.key_positions is not None else other
        return Mask(
            causal=self.causal or other.causal,
            real_keys=_both(self.real_keys, other.real_keys),
            query_segments=segmented.query_segments,
            key_segments=segmented.key_segments,
            allowed=allowed,
            query_positions=placed.query_positions,
            key_positions=placed.key_positions,
        )

    def dense(self, queries: int, keys: int) -> Bool[Array, "*batch queries keys"]:
        """The matrix, true where a query may see a key. Causal masks align at the last key."""
        parts = [
            jnp.tri(queries, keys, keys - queries, dtype=bool) if self.causal else None,
            None if self.real_keys is None else self.real_keys[..., None, :],
            self._same_segment(),
            self.allowed,
        ]
        present = (part for part in parts if part is not None)
        return functools.reduce(
            jnp.logical_and, _same_rank(jnp.ones((queries, keys), bool), *present)
        )

    def distances(self) -> Int[Array, "*batch queries keys"]:
        """Each key's position minus each query's. Earlier keys are negative."""
        if self.query_positions is None or self.key_positions is None:
            raise ValueError("This mask holds no positions. The masks that a model passes do.")
        return self.key_positions[..., None, :] - self.query_positions[..., :, None]

    def _same_segment(self) -> jax.Array | None:
        if self.query_segments is None or self.key_segments is None:
            return None
        keys = self.key_segments[..., None, :]
        return (self.query_segments[..., :, None] == keys) & (keys != 0)


def causal_mask() -> Mask:
    """Each query sees the keys up to its own place."""
    return Mask(causal=True)


def padding_mask(real_keys: Shaped[ArrayLike, "*batch keys"]) -> Mask:
    """Hides the keys that are false or zero."""
    return Mask(real_keys=jnp.asarray(real_keys, bool))


def segment_mask(
    query_segments: Int[ArrayLike, "*batch queries"],
    key_segments: Int[ArrayLike, "*batch keys"] | None = None,
) -> Mask:
    """Each query sees the keys with its own segment id. Id 0 is padding, and sees nothing."""
    keys = query_segments if key_segments is None else key_segments
    return Mask(query_segments=jnp.asarray(query_segments), key_segments=jnp.asarray(keys))


def as_mask(mask: Mask | ArrayLike | None) -> Mask:
    """Takes a `Mask`, a boolean `[..., queries, keys]` matrix, or nothing."""
    if mask is None or isinstance(mask, Mask):
        return mask or Mask()
    matrix = jnp.asarray(mask)
    if matrix.dtype != bool or matrix.ndim < 2:
        raise ValueError(
            "A mask must be a Mask or a boolean [..., queries, keys] matrix, not "
            f"{matrix.dtype}{list(matrix.shape)}. Pass an additive mask as `bias`."
        )
    return Mask(allowed=matrix)


def _both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    if first is None or second is None:
        return second if first is None else first
    return jnp.logical_and(*_same_rank(first, second))


def _same_rank(*arrays: jax.Array) -> list[jax.Array]:
    rank = max(array.ndim for array in arrays)
    return [jax.lax.broadcast_to_rank(array, rank) for array in arrays]
