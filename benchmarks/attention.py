"""Times each attention kernel that applies, forward and backward, beside the automatic choice."""

import argparse
import json
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import transformer
from transformer.ops import kernels
from transformer.ops.precision import activation_type, resolve

HEADS, SIZE, SENTENCE = 8, 64, 29


def measure(tokens: int, length: int, packed: bool) -> dict[str, Any]:
    """Milliseconds for `tokens` tokens in rows of `length`, with a causal mask."""
    shape = (max(1, tokens // length), length, HEADS, SIZE)
    dtype = activation_type(resolve("auto", training=True))
    inputs = [jnp.asarray(np.random.default_rng(n).normal(size=shape), dtype) for n in range(4)]
    mask = transformer.causal_mask()
    if packed:
        mask &= transformer.segment_mask(np.tile(np.arange(length) // SENTENCE + 1, (shape[0], 1)))
    request = kernels.Request(*inputs[:3], mask, None, 1.0, 0.0, None, False)
    result: dict[str, Any] = {
        "length": length,
        "packed": packed,
        "auto": kernels.choose("auto", request)[0],
    }
    usable = [name for name, kernel in kernels.KERNELS.items() if not kernel.obstacle(request)]
    for name in ["xla", *usable]:

        @jax.jit
        def both_ways(q: Any, k: Any, v: Any, cotangent: Any, mask: Any, name: str = name) -> Any:
            output, back = jax.vjp(lambda *x: transformer.attention(*x, mask, kernel=name), q, k, v)
            return output, back(cotangent)

        times = []
        for _ in range(4):
            start = time.perf_counter()
            jax.block_until_ready([both_ways(*inputs, mask) for _ in range(10)])
            times.append((time.perf_counter() - start) * 100)
        result[name] = round(statistics.median(times[1:]), 3)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 128, 1024])
    arguments = parser.parse_args()
    cases = [(length, packed) for length in arguments.lengths for packed in (True, False)]
    print(json.dumps({"milliseconds": [measure(arguments.tokens, *case) for case in cases]}))


if __name__ == "__main__":
    main()
