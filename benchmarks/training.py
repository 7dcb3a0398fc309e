"""Times our training step beside PyTorch's, on the same model, data and optimiser.

python benchmarks/training.py tiny model.precision=float32
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from transformer.cli import process


def alternate(
    sides: dict[str, Callable[[int], tuple[float, float]]], steps: int, rounds: int
) -> dict[str, Any]:
    """Each side's tokens a second, over rounds that take turns, with its start-up apart."""
    results: dict[str, Any] = {}
    for name, run in sides.items():
        start = time.perf_counter()
        run(2)
        results[name] = {"first_steps_seconds": round(time.perf_counter() - start, 1), "rounds": []}
    waits = []
    for _ in range(rounds):
        for name, run in sides.items():
            start = time.perf_counter()
            tokens, waited = run(steps)
            seconds = time.perf_counter() - start
            results[name]["rounds"].append(round(tokens / seconds))
            waits += [waited / seconds] * (name == "ours")
    for result in results.values():
        result["tokens_per_second"] = statistics.median(result["rounds"])
    results["ours"]["share_waiting_for_data"] = round(statistics.median(waits), 4)
    for name in sides.keys() - {"ours"}:
        ratio = results["ours"]["tokens_per_second"] / results[name]["tokens_per_second"]
        results[name]["our_ratio"] = round(ratio, 2)
    return results


def compare(
    shape: str, overrides: dict[str, Any], peers: list[str], steps: int, rounds: int
) -> dict[str, Any]:
    """The results for one shape. `peers` may hold `eager`, `compiled` and eager `float32`."""
    import jax
    import workloads

    work = workloads.workload(shape, overrides)
    trainer = workloads.trainer_for(work)
    sides = {"ours": workloads.our_steps(trainer)}
    for peer in peers:
        import pytorch_peer

        bfloat16 = trainer.model.precision == "bfloat16" and peer != "float32"
        sides[f"pytorch_{peer}"] = pytorch_peer.steps(work, bfloat16, compiled=peer == "compiled")
    setting = {"shape": shape, "precision": trainer.model.precision, "overrides": overrides}
    return setting | {"device": jax.devices()[0].device_kind} | alternate(sides, steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["tiny", "base", "gpt2"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    peers = ["eager", "compiled", "float32"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=["eager"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    process.keep_freed_memory()
    overrides = dict(override.split("=", 1) for override in arguments.overrides)
    results = compare(
        arguments.shape, overrides, arguments.peers, arguments.steps, arguments.rounds
    )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
