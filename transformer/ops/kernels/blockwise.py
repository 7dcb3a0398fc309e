"""Attention for one block of queries at a time, so that memory is linear in the length."""

from typing import Any

import jax
import jax.numpy as jnp

from transformer.ops.kernels.request import Equation, Request, pad_to_tiles

BLOCK = 256
WORTHWHILE_LENGTH = 1024


def obstacle(request: Request) -> str | None:
    """Why this kernel cannot compute the request, if it cannot."""
    return "it returns no weights" if request.return_weights else None


def drawback(request: Request) -> str | None:
    """Why plain XLA would be the better choice, if it would."""
    queries, keys = request.lengths
    return "the sequence is short" if queries <= BLOCK or keys < WORTHWHILE_LENGTH else None


def run(request: Request, equation: Equation) -> jax.Array:
    """Applies the plain equation to each block, and again in the backward pass."""
    queries, keys = request.lengths
    mask = request.mask

    @jax.checkpoint
    def attend(start: jax.Array) -> jax.Array:
        def rows(x: jax.Array | None, axis: int) -> Any:
            if x is None or x.shape[axis] != queries:
                return x
            return jax.lax.dynamic_slice_in_dim(
                pad_to_tiles(x, axis, tile=BLOCK), start, BLOCK, axis
            )

        part = mask.replace(
            causal=False,
            query_segments=rows(mask.query_segments, -1),
            allowed=rows(mask.allowed, -2),
            query_positions=None,
        )
        if mask.causal:
            last_key = start + keys - queries + jnp.arange(BLOCK)
            part &= jnp.arange(keys)[None, :] <= last_key[:, None]
        return equation(
            request._replace(
                queries=rows(request.queries, -3),
                mask=part,
                bias=rows(request.bias, -2),
                key=None if request.key is None else jax.random.fold_in(request.key, start),
            )
        )

    blocks = jnp.moveaxis(jax.lax.map(attend, jnp.arange(0, queries, BLOCK)), 0, -4)
    joined = blocks.reshape(*blocks.shape[:-4], -1, *blocks.shape[-2:])
    return joined[..., :queries, :, :]
