"""Trains a config through the command line, and reports its scores, time and peak memory.

With --resume it trains twice, once stopped part-way by SIGTERM, and compares the final weights.
"""

import argparse
import json
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from transformer.training.metrics import read_metrics


def train(arguments: list[str], folder: Path, stop_part_way: bool = False) -> float:
    """The seconds that the whole process took."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "transformer", "train", *arguments, "--out", str(folder)]
    with subprocess.Popen(command) as process:
        while stop_part_way and process.poll() is None and not read_metrics(folder):
            time.sleep(0.01)
        if stop_part_way:
            process.terminate()
    if process.returncode != (128 + signal.SIGTERM) * stop_part_way:
        sys.exit(f"Training ended with status {process.returncode}.")
    return round(time.perf_counter() - start, 1)


def summarise(folder: Path) -> dict[str, Any]:
    """The run's best validation loss, its test scores, and its median speed."""
    lines, scores = read_metrics(folder), folder / "scores.json"
    speeds = sorted(line["tokens_per_second"] for line in lines if "loss" in line)
    return {
        "steps": lines[-1]["step"],
        "valid_loss": min(line["valid_loss"] for line in lines if "valid_loss" in line),
        "tokens_per_second": round(speeds[len(speeds) // 2]),
        "test": json.loads(scores.read_text()) if scores.exists() else None,
    }


def same_weights(first: Path, second: Path) -> bool:
    """Whether two runs ended with the same bits."""
    import jax
    import numpy as np

    import transformer

    weights = (transformer.load(run, checkpoint="last").params for run in (first, second))
    return jax.tree.all(jax.tree.map(np.array_equal, *weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="+", metavar="CONFIG [KEY=VALUE]")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--twice", action="store_true", help="again, with compilation cached")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary:
        first, second = Path(temporary, "first"), Path(temporary, "second")
        result = {"arguments": options.arguments, "seconds": train(options.arguments, first)}
        result["peak_megabytes"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000
        result |= summarise(first)
        if options.resume:
            train(options.arguments, second, stop_part_way=True)
            train(options.arguments, second)
            result["resumes_bit_for_bit"] = same_weights(first, second)
        elif options.twice:
            result["seconds_with_compilation_cached"] = train(options.arguments, second)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
