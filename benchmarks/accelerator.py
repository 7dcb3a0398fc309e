"""Runs the accelerator's tests and benchmarks, and writes each result as soon as it has it.

    python benchmarks/accelerator.py [STAGE ...] --out results.json

It needs no network if $TRANSFORMER_DATA holds Multi30k. --tiny rehearses it on any machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SMALL = (
    "model.width=16 model.heads=2 model.mlp_width=32 model.encoder_layers=1 model.decoder_layers=1"
)
STEP = f"{SMALL} model.vocab_size=64 train.batch_size=2 data.row_length=32 --steps 1 --rounds 1"
STAGES = {
    "tests": (
        "-m pytest -q -m accelerator tests/ops",
        "-m pytest -q --co -m accelerator tests/ops",
    ),
    "kernels": ("benchmarks/attention.py", "benchmarks/attention.py --tokens 32 --lengths 32"),
    "base": (
        "benchmarks/training.py base --peers eager compiled",
        f"benchmarks/training.py base {STEP}",
    ),
    "gpt2": (
        "benchmarks/training.py gpt2 --peers eager compiled --steps 10",
        f"benchmarks/training.py gpt2 {STEP}",
    ),
    "search": (
        "benchmarks/search.py",
        "benchmarks/search.py --sentences 2 --length 4 --width 16 --layers 1 --vocabulary 64",
    ),
    "multi30k": (
        "benchmarks/recipe.py multi30k --twice",
        f"benchmarks/recipe.py demo {SMALL} train.steps=2 decode.beam=1",
    ),
    "resume": (
        "benchmarks/recipe.py demo model.dropout=0.1 data.row_length=128 --resume",
        f"benchmarks/recipe.py demo {SMALL} train.log_every=1 decode.beam=1 --resume",
    ),
}
"""Each stage's arguments to Python, at full size and for the rehearsal."""
STAGES["exact"] = (f"{STAGES['resume'][0]} model.kernel=xla", STAGES["resume"][1])
FLAGS = {"exact": "--xla_gpu_exclude_nondeterministic_ops=true"}


def run_stage(name: str, tiny: bool) -> dict[str, Any]:
    """Runs a stage in a process of its own, which leaves the device empty for the next."""
    start = time.perf_counter()
    # An empty list of platforms lets JAX pick the accelerator, where the tests would pick the CPU.
    environment = {"JAX_PLATFORMS": ""} | dict(os.environ)
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {FLAGS.get(name, '')}".strip()
    command = [sys.executable, *STAGES[name][tiny].split()]
    ended = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    last = ended.stdout.strip().rpartition("\n")[2]
    result = json.loads(last) if last.startswith("{") else {"output": ended.stdout[-4000:]}
    return result | {
        "status": ended.returncode,
        "stage_seconds": round(time.perf_counter() - start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"{min(unknown)} is not a stage. Choose from {', '.join(STAGES)}.")
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    stages = arguments.stages or list(STAGES)
    for name in stages:
        results[name] = run_stage(name, arguments.tiny)
        arguments.out.write_text(json.dumps(results, indent=2) + "\n")
        print(name, json.dumps(results[name]), flush=True)
    sys.exit(any(results[name]["status"] for name in stages))


if __name__ == "__main__":
    main()
