"""Parameter specs: each leaf states its shape, logical axes and initialiser once."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Params = dict[str, Any]
"""A nested dict of arrays."""
Specs = dict[str, Any]
"""A nested dict of `Spec`, with the same keys as the parameters that it describes."""
Initializer = Callable[[jax.Array, tuple[int, ...]], jax.Array]

zeros = jax.nn.initializers.zeros
ones = jax.nn.initializers.ones


@dataclass(frozen=True)
class Normal:
    """Draws from a normal distribution. Equal instances let `initialize` share their work."""

    deviation: float

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.deviation * jax.random.normal(key, shape, jnp.float32)


@dataclass(frozen=True)
class Spec:
    """One parameter. `axes` names each dimension for sharding; left out, it is replicated."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()
    initializer: Initializer = zeros

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it maps hidden vectors to hidden vectors, which is what Muon is for."""
        return len(self.axes) == 2 and set(self.axes) <= {"width", "heads", "mlp", "hidden"}


def initialize(specs: Specs, key: jax.Array) -> Params:
    """Fresh float32 parameters."""
    leaves, structure = jax.tree.flatten(specs)
    keys = jax.random.split(key, len(leaves))
    # One draw for all leaves of a kind, so compilation time does not grow with depth.
    kinds = defaultdict(list)
    for index, leaf in enumerate(leaves):
        kinds[leaf].append(index)
    arrays: dict[int, jax.Array] = {}
    for leaf, indices in kinds.items():
        drawn = jax.vmap(leaf.initializer, (0, None))(keys[jnp.array(indices)], leaf.shape)
        arrays.update(zip(indices, drawn, strict=True))
    return jax.tree.unflatten(structure, [arrays[index] for index in range(len(leaves))])


def count(tree: Params | Specs) -> int:
    """The number of parameters in a tree of arrays or of specs."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
