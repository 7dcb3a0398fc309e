"""What an attention kernel is asked to compute, and what the fused ones need done first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from transformer import sharding
from transformer.ops.masks import Mask

TILE = 128


class Request(NamedTuple):
    """The arguments of `attention`, with the defaults filled in."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    mask: Mask
    bias: jax.Array | None
    scale: float
    dropout_rate: float
    key: jax.Array | None
    return_weights: bool

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        return self.queries.shape[-3], self.keys.shape[-3]


Equation = Callable[[Request], Any]


def first_true(reasons: dict[str, Any]) -> str | None:
    """The first reason that holds."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def fused_obstacle(request: Request, platform: str) -> str | None:
    """What rules out any fused kernel for `platform`."""
    queries, keys = request.lengths
    return first_true(
        {
            f"it needs a {platform.upper()}": sharding.platform() != platform,
            "it returns no weights": request.return_weights,
            "it has no dropout on attention weights": request.dropout_rate,
            "it takes no bias": request.bias is not None,
            "it needs exactly one batch axis": request.queries.ndim != 4,
            "it needs values of the keys' size": request.keys.shape != request.values.shape,
            "its causal mask needs as many queries as keys": request.mask.causal
            and queries != keys,
        }
    )


def pad_to_tiles(x: jax.Array, *axes: int, tile: int = TILE) -> jax.Array:
    """Appends zeros until each of `axes` is a whole number of tiles."""
    padded = {axis % x.ndim for axis in axes}
    return jnp.pad(x, [(0, -size % tile * (axis in padded)) for axis, size in enumerate(x.shape)])


def on_each_shard(
    kernel: Callable[..., jax.Array], request: Request, *rows: jax.Array
) -> jax.Array:
    """Runs `kernel(queries, keys, values, *rows)` on whole tiles of each device's rows and heads.

    The compiler cannot split a fused kernel, and would gather the whole batch onto every device.
    """
    inputs = [pad_to_tiles(x, 1) for x in (request.queries, request.keys, request.values)]
    if mesh := sharding.current_mesh():
        heads = sharding.partition(mesh, request.keys.shape, ("batch", None, "heads"))
        batch = sharding.partition(mesh, request.keys.shape, ("batch",))
        in_specs = (heads,) * 3 + (batch,) * len(rows)
        kernel = jax.shard_map(kernel, in_specs=in_specs, out_specs=heads, check_vma=False)
    return kernel(*inputs, *rows)[:, : request.lengths[0]]
