"""Splash attention, the fused kernel for TPUs."""

import math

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

LARGEST_BLOCK = 512


def obstacle(request: Request) -> str | None:
    """Why this kernel cannot compute the request, if it cannot."""
    return fused_obstacle(request, "tpu") or first_true(
        {"it takes no mask given as a matrix": request.mask.allowed is not None}
    )


def drawback(request: Request) -> str | None:
    """Why plain XLA would be the better choice, if it would."""
    return f"the sequence is shorter than {TILE}" if min(request.lengths) < TILE else None


def run(request: Request, _: Equation, interpret: bool = False) -> jax.Array:
    """Padding of every kind becomes segment 0. `interpret` runs the kernel's code on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    def kernel(q: jax.Array, k: jax.Array, v: jax.Array, *segments: jax.Array) -> jax.Array:
        shape = (q.shape[1], k.shape[1])
        head_mask = splash.CausalMask(shape) if request.mask.causal else splash.FullMask(shape)
        rows, columns = (math.gcd(length, LARGEST_BLOCK) for length in shape)
        blocks = splash.BlockSizes(
            block_q=rows,
            block_kv=columns,
            block_q_dkv=rows,
            block_kv_dkv=columns,
            block_q_dq=rows,
            block_kv_dq=columns,
        )
        attend = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([head_mask] * q.shape[2]), block_sizes=blocks, interpret=interpret
        )
        by_head = (x.swapaxes(1, 2) for x in (q * request.scale, k, v))
        return jax.vmap(attend)(*by_head, splash.SegmentIds(*segments)).swapaxes(1, 2)

    mask, batch = request.mask, request.queries.shape[0]
    query_segments, key_segments = (
        jnp.broadcast_to(1 if ids is None else ids, (batch, length)).astype(jnp.int32)
        for ids, length in zip(
            (mask.query_segments, mask.key_segments), request.lengths, strict=True
        )
    )
    if mask.real_keys is not None:
        key_segments *= jnp.broadcast_to(mask.real_keys, key_segments.shape)
    output = on_each_shard(
        kernel, request, pad_to_tiles(query_segments, 1), pad_to_tiles(key_segments, 1)
    )
    # The kernel gives a finite but meaningless row to a query with no key.
    return jnp.where(
        mask.dense(*request.lengths).any(-1).reshape(-1, output.shape[1], 1, 1), output, 0
    )
