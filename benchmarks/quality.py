"""Time to the validation loss that `nn.Transformer` with AdamW has after 10 epochs of Multi30k.

    python benchmarks/quality.py peer 3e-3 6e-3     the peer's loss and steps at each rate
    python benchmarks/quality.py ours 1100 1200     our loss after each number of steps
    python benchmarks/quality.py time 2200 1200     the time of the peer's steps, and of ours

Both sides use one vocabulary, and score the whole validation split without smoothing. Each
schedule is scaled to its steps. Add `KEY=VALUE` to change our side.
"""

import argparse
import json
import statistics
from typing import Any

from transformer.cli import process

EPOCHS = 10
SHORT_RECIPE = {
    "train.consistency": 0,
    "train.batch_size": 16,
    "model.dropout": 0,
    "optimizer.learning_rate": 1e-2,
    "optimizer.muon_learning_rate": 1e-2,
}
"""What differs from `multi30k` in a run too short to overfit."""


def peer_loss(rate: float) -> dict[str, Any]:
    """Trains the peer with warm-up and linear decay, on batches that are sorted by length."""
    import numpy as np
    import pytorch_peer
    import torch
    import workloads
    from pytorch_models import Translator

    from transformer.training.optimizers import schedule

    torch.manual_seed(0)
    work = workloads.workload("tiny")
    config, random = work.config, np.random.default_rng(0)
    size = config.train.batch_size * work.split.length
    batches = [x for _ in range(EPOCHS) for x in pytorch_peer.epoch(work.sides, size, random)]
    shares = np.asarray(schedule(config.optimizer, len(batches))(np.arange(len(batches))))
    model = Translator(config.model, config.train.label_smoothing)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True
    )
    for share, (_, inputs) in zip(shares.tolist(), batches, strict=True):
        optimizer.param_groups[0]["lr"] = rate * share
        model(*inputs).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.eval().smoothing = 0.0
    valid = list(pytorch_peer.epoch(workloads.sentences(config, "valid"), size, random))
    with torch.no_grad():
        total = sum(tokens * model(*inputs).item() for tokens, inputs in valid)
    return {"rate": rate, "steps": len(batches), "valid_loss": total / sum(n for n, _ in valid)}


def our_trainer(overrides: dict[str, Any]) -> Any:
    from transformer.config import loading
    from transformer.training import plan
    from transformer.training.trainer import Trainer

    return Trainer(plan.begin(loading.read_settings("multi30k", SHORT_RECIPE | overrides), None))


def our_loss(steps: int, overrides: dict[str, Any]) -> dict[str, Any]:
    """The trainer's steps, and its validation of the averaged weights."""
    from transformer.tasks.base import mean_loss

    trainer = our_trainer(overrides | {"train.steps": steps})
    state, prepared = trainer.initial_state(), trainer.plan.prepared
    for batch in trainer.step.feed(prepared.train, trainer.config, range(steps)):
        state, metrics = trainer.step(state, batch)
        metrics["loss"].block_until_ready()
    return {"steps": steps, "valid_loss": mean_loss(trainer.bundle(state.average), prepared.valid)}


def timing(peer_steps: int, our_steps: int, overrides: dict[str, Any]) -> dict[str, Any]:
    """Each side's seconds for its steps, from three alternating rounds of 20."""
    import pytorch_peer
    import workloads
    from training import alternate

    def in_thousandths(run: Any) -> Any:
        return lambda steps: (1000 * steps, run(steps)[1])

    ours = workloads.our_steps(our_trainer(overrides))
    peer = pytorch_peer.steps(workloads.workload("tiny"), bfloat16=False, compiled=False)
    found = alternate({"ours": in_thousandths(ours), "pytorch": in_thousandths(peer)}, 20, 3)
    seconds = {
        name: [round(1000 * steps / speed, 1) for speed in found[name]["rounds"]]
        for name, steps in (("ours", our_steps), ("pytorch", peer_steps))
    }
    ratio = statistics.median(seconds["pytorch"]) / statistics.median(seconds["ours"])
    start = found["ours"]["first_steps_seconds"]
    return {"seconds": seconds, "our_compilation_seconds": start, "our_ratio": round(ratio, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["peer", "ours", "time"])
    parser.add_argument("values", nargs="+", metavar="NUMBER | KEY=VALUE")
    asked = parser.parse_args()
    process.keep_freed_memory()
    overrides = dict(value.split("=", 1) for value in asked.values if "=" in value)
    numbers = [float(value) for value in asked.values if "=" not in value]
    if asked.what == "time":
        print(json.dumps(timing(int(numbers[0]), int(numbers[1]), overrides)))
        return
    for number in numbers:
        found = peer_loss(number) if asked.what == "peer" else our_loss(int(number), overrides)
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
