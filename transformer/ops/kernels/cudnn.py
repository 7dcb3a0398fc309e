"""NVIDIA's fused attention."""

import jax
import jax.numpy as jnp

from transformer.ops.kernels.request import (
    TILE,
    Equation,
    Request,
    first_true,
    fused_obstacle,
    on_each_shard,
    pad_to_tiles,
)
from transformer.ops.precision import has_bfloat16


def obstacle(request: Request) -> str | None:
    """Why this kernel cannot compute the request, if it cannot."""
    size = request.queries.shape[-1]
    return fused_obstacle(request, "gpu") or first_true(
        {
            "it needs 16-bit inputs": request.queries.dtype not in (jnp.bfloat16, jnp.float16),
            "it needs a head size of 8, 16, ... 128": size % 8 or size > 128,
            "it needs an Ampere GPU or a later one": not has_bfloat16(),
        }
    )


def drawback(request: Request) -> str | None:
    """Why plain XLA would be the better choice, if it would."""
    return f"the sequence is shorter than {TILE}" if min(request.lengths) < TILE else None


def run(request: Request, _: Equation) -> jax.Array:
    """A plain causal mask is free. Any other reaches the kernel as a matrix."""
    mask = request.mask
    queries, keys = request.lengths

    def kernel(q: jax.Array, k: jax.Array, v: jax.Array, *matrix: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=matrix[0] if matrix else None,
            scale=request.scale,
            is_causal=mask.causal and not matrix,
            implementation="cudnn",
        )

    plain = mask.real_keys is None and mask.key_segments is None and mask.allowed is None
    if plain and (mask.causal or keys % TILE == 0):
        return on_each_shard(kernel, request)

    shape = (request.queries.shape[0], queries, keys)
    visible = pad_to_tiles(jnp.broadcast_to(mask.dense(queries, keys), shape), 1, 2)
    # The kernel's softmax is undefined over no keys. Such a query sees them all, and is zeroed.
    blind = ~visible.any(-1, keepdims=True)
    output = on_each_shard(kernel, request, (visible | blind)[:, None])
    return jnp.where(blind[:, :queries, None], 0, output)
