"""The key-value cache for decoding."""

from typing import Any, NamedTuple, no_type_check

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer.ops.lookup import check_range
from transformer.ops.masks import Mask


class KeyValues(NamedTuple):
    """One layer's keys and values, with heads first: the order in which attention reads them."""

    keys: Float[Array, "batch groups slots size"]
    values: Float[Array, "batch groups slots size"]

    @classmethod
    def of(cls, keys: Array, values: Array) -> "KeyValues":
        """From `[batch, length, groups, size]` arrays."""
        return cls(keys.swapaxes(-3, -2), values.swapaxes(-3, -2))

    def read(self) -> tuple[Array, Array]:
        """Back to `[batch, slots, groups, size]`."""
        return self.keys.swapaxes(-3, -2), self.values.swapaxes(-3, -2)

    def write(self, new: "KeyValues", slots: Int[Array, "batch length"]) -> "KeyValues":
        """Stores `new` in each row's own slots. Slots past the end are skipped."""
        batch, groups = self.keys.shape[:2]
        # Indexing all three leading axes lets the compiler update in place, with no transpose.
        at = jnp.arange(batch)[:, None, None], jnp.arange(groups)[None, :, None], slots[:, None]
        return KeyValues(
            *(old.at[at].set(x, mode="drop") for old, x in zip(self, new, strict=True))
        )


@no_type_check  # As a pytree, it is rebuilt with other leaves and more axes.
class Cache(struct.PyTreeNode):
    """Keys and values of the tokens so far. Each row fills its slots at its own pace.

    The beams of one sentence share a row. `lineage` says which slots hold each beam's own past,
    so that reordering beams moves a few booleans and no keys. A slot that no beam has in its past
    is used again, so a search needs far fewer slots than it has written.
    """

    layers: tuple[KeyValues, ...]
    positions: Int[Array, "batch slots"]
    filled: Int[Array, " batch"]
    lineage: Bool[Array, "batch beams slots"] | None = None

    @classmethod
    def empty(
        cls, layers: int, shape: tuple[int, int, int, int], dtype: Any, beams: int | None = None
    ) -> "Cache":
        """`shape` is `(batch, groups, length, size)`. Each of `beams` gets `length` slots."""
        batch, groups, length, size = shape
        slots = length * (beams or 1)
        return cls(
            layers=tuple(
                KeyValues(*(jnp.zeros((batch, groups, slots, size), dtype) for _ in "kv"))
                for _ in range(layers)
            ),
            positions=jnp.zeros((batch, slots), jnp.int32),
            filled=jnp.zeros(batch, jnp.int32),
            lineage=None if beams is None else jnp.zeros((batch, beams, slots), bool),
        )

    @property
    def slots(self) -> int:
        """How many tokens fit in a row, over all its beams."""
        return self.positions.shape[1]

    def length_needed(self) -> Int[Array, " batch"]:
        """The fewest slots for each beam that keep a row's past in place, and hold a step more."""
        assert self.lineage is not None
        used, beams = self.lineage.any(1), self.lineage.shape[1]
        last = jnp.where(used, jnp.arange(1, self.slots + 1)[None], 0).max(1)
        return -(-jnp.maximum(last, used.sum(1) + beams) // beams)

    def claim(self, real: Bool[Array, "batch length"]) -> tuple["Cache", Array, Mask]:
        """Makes room for new tokens, and returns their slots and what each may see.

        With beams, the tokens are one for each beam. Without, they follow one another. Those that
        are not `real` are padding, and like those that do not fit, they get a slot past the end.
        """
        index = jnp.arange(self.slots)[None, None, :]
        order = jnp.cumsum(real, axis=1)
        positions = wanted = jnp.where(real, self.filled[:, None] + order - 1, 0)
        if self.lineage is not None:
            free_so_far = jnp.cumsum(~self.lineage.any(1), axis=1)
            wanted = (free_so_far[:, None, :] < order[:, :, None]).sum(2, dtype=jnp.int32)
            positions //= self.lineage.shape[1]
        check_range(wanted, self.slots, "Cache slot")
        slots = jnp.where(real, wanted, self.slots)
        if self.lineage is None:
            allowed, lineage = index <= wanted[:, :, None], None
        else:
            allowed = lineage = self.lineage | (index == slots[:, :, None])
        stored = self.positions.at[jnp.arange(len(real))[:, None], slots].set(
            positions, mode="drop"
        )
        cache = self.replace(positions=stored, filled=self.filled + real.sum(1), lineage=lineage)
        return cache, slots, Mask(allowed=allowed, query_positions=positions, key_positions=stored)

    def resized(self, slots: int) -> "Cache":
        """The same cache with this many slots in each row, which must cover those in use."""

        def fit(x: Array, axis: int) -> Array:
            return fitted(x, (*x.shape[:axis], slots, *x.shape[axis + 1 :]))

        return self.replace(
            layers=jax.tree.map(lambda x: fit(x, 2), self.layers),
            positions=fit(self.positions, 1),
            lineage=None if self.lineage is None else fit(self.lineage, 2),
        )

    def reorder(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """Gives each beam the past of its parent."""
        if self.lineage is None:
            raise ValueError("Only a cache that was made with beams can be reordered.")
        return self.replace(lineage=jnp.take_along_axis(self.lineage, parents[:, :, None], axis=1))


def fitted(x: Array, shape: tuple[int, ...]) -> Array:
    """`x` with the end of each axis cut off, or made up with zeros."""
    ends = [(0, wanted - size, 0) for size, wanted in zip(x.shape, shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), ends)
