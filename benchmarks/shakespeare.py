"""Time to a validation loss of 1.88 on Shakespeare: a plain PyTorch GPT, and `shakespeare`.

    python benchmarks/shakespeare.py                     finds each side's steps, then times them
    python benchmarks/shakespeare.py --steps 2200 350    times steps that were found before

Each side gets the fewest of its candidate steps that reach the loss, with its schedule scaled to
them. A timing is a whole process: imports, reading, compiling, training, one score on the whole
validation text, and saving. Ours is timed with empty caches (cold), and then again (warm).
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

CONTEXT, BATCH, WIDTH, HEADS, LAYERS = 64, 12, 128, 4, 4
PEAK_RATE, LAST_RATE, WARMUP = 1e-3, 1e-4, 100
PYTORCH_STEPS = range(1800, 4001, 200)
OUR_STEPS = range(250, 2001, 25)

Run = Callable[[int], tuple[float, float]]
"""Trains for so many steps. Returns the seconds and the validation loss."""


def train_pytorch(path: str, steps: int) -> float:
    """nanoGPT's settings for a CPU: float32, no compilation, no biases, no dropout."""
    import torch
    from torch import nn
    from torch.nn import functional

    torch.manual_seed(0)
    text = Path(path).read_text("utf-8")
    alphabet = {letter: number for number, letter in enumerate(sorted(set(text)))}
    ids = torch.tensor([alphabet[letter] for letter in text])
    train, valid = ids[: len(ids) * 9 // 10], ids[len(ids) * 9 // 10 :]

    def linear(inputs: int, outputs: int, deviation: float = 0.02) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False)
        nn.init.normal_(layer.weight, std=deviation)
        return layer

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            narrow = 0.02 / math.sqrt(2 * LAYERS)
            self.split = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), linear(WIDTH, 3 * WIDTH))
            self.join = linear(WIDTH, WIDTH, narrow)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH, bias=False),
                linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                linear(4 * WIDTH, WIDTH, narrow),
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            parts = self.split(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
            x = x + self.join(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    table = nn.Parameter(0.02 * torch.randn(len(alphabet), WIDTH))
    places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
    body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    weights = [table, places, *body.parameters()]

    def loss(rows: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(rows[:, :-1], table) + places[: rows.shape[1] - 1]
        return functional.cross_entropy((body(x) @ table.T).flatten(0, 1), rows[:, 1:].flatten())

    groups = [
        {"params": [x for x in weights if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in weights if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = train.unfold(0, CONTEXT + 1, 1)
    for step in range(steps):
        fall = (1 + math.cos(math.pi * (step - WARMUP) / max(1, steps - WARMUP))) / 2
        rate = LAST_RATE + fall * (PEAK_RATE - LAST_RATE)
        for group in optimizer.param_groups:
            group["lr"] = PEAK_RATE * (step + 1) / WARMUP if step < WARMUP else rate
        loss(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    whole = valid.unfold(0, CONTEXT + 1, CONTEXT)
    batches = [*whole.split(64), valid[None, len(whole) * CONTEXT :]]
    with torch.no_grad(), tempfile.TemporaryFile() as file:
        torch.save([weights, optimizer.state_dict()], file)
        total = sum(loss(x).item() * x[:, 1:].numel() for x in batches if x.shape[1] > 1)
    return total / (len(valid) - 1)


def timed(*arguments: str, **environment: str) -> tuple[float, str]:
    """The seconds that a Python process takes, and what it prints."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def run_pytorch(steps: int) -> tuple[float, float]:
    from transformer.data.downloads import SHAKESPEARE

    seconds, printed = timed(__file__, "--pytorch", str(SHAKESPEARE.fetch("input.txt")), str(steps))
    return seconds, float(printed)


def run_ours(steps: int, cache: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"train.steps={steps}", f"train.validate_every={steps}"
        command = "-m", "transformer", "train", "shakespeare", *settings, "--out", f"{folder}/run"
        caches = {"TRANSFORMER_CACHE": cache, "JAX_COMPILATION_CACHE_DIR": f"{cache}/compiled"}
        seconds, _ = timed(*command, JAX_PLATFORMS="cpu", **caches)
        lines = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
        return seconds, [line["valid_loss"] for line in lines if "valid_loss" in line][-1]


def fewest_steps(run: Run, candidates: Sequence[int], goal: float) -> int:
    """The first of the candidates that reaches the goal."""
    for steps in candidates:
        loss = run(steps)[1]
        print(f"{steps} steps: {loss:.4f}", file=sys.stderr)
        if loss <= goal:
            return steps
    sys.exit(f"{candidates[-1]} steps do not reach {goal}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--goal", type=float, default=1.88)
    parser.add_argument("--steps", type=int, nargs=2, metavar=("PYTORCH", "OURS"))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--pytorch", nargs=2, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.pytorch:
        print(train_pytorch(asked.pytorch[0], int(asked.pytorch[1])))
        return

    with tempfile.TemporaryDirectory() as cache:
        theirs, ours = asked.steps or (
            fewest_steps(run_pytorch, PYTORCH_STEPS, asked.goal),
            fewest_steps(lambda steps: run_ours(steps, cache), OUR_STEPS, asked.goal),
        )
    runs: dict[str, list[tuple[float, float]]] = {"pytorch": [], "cold": [], "warm": []}
    for _ in range(asked.repeats):
        runs["pytorch"].append(run_pytorch(theirs))
        with tempfile.TemporaryDirectory() as cache:
            runs["cold"].append(run_ours(ours, cache))
            runs["warm"].append(run_ours(ours, cache))

    result: dict[str, object] = {"goal": asked.goal, "cores": os.cpu_count()}
    baseline = statistics.median(seconds for seconds, _ in runs["pytorch"])
    for name, measured in runs.items():
        seconds, losses = zip(*measured, strict=True)
        result[name] = {
            "steps": theirs if name == "pytorch" else ours,
            "valid_loss": round(max(losses), 4),
            "reached": max(losses) <= asked.goal,
            "seconds": [round(x, 1) for x in seconds],
            "share_of_pytorch_time": round(statistics.median(seconds) / baseline, 3),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
