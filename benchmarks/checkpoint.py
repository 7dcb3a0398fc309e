"""How long a save holds up the training loop, against the time of one step.

`held` is the time inside `Checkpoints.save`. `lost` is all that a save adds to the steps that run
while it is written: the copy on the device, and the background thread's use of Python.

    python benchmarks/checkpoint.py [key=value ...] [--shape base] [--saves 3] [--folder DIR]
"""

import argparse
import collections
import itertools
import json
import statistics
import tempfile
import time
from typing import Any

from transformer.cli import process


def measure(shape: str, overrides: dict[str, Any], saves: int, folder: str) -> dict[str, Any]:
    """Medians in seconds, after one save that compiles."""
    import jax
    import workloads

    from transformer.training import costs
    from transformer.training.checkpoints import Checkpoints, Progress
    from transformer.training.folder import locate
    from transformer.training.loop import lag

    trainer = workloads.trainer_for(workloads.workload(shape, overrides))
    checkpoints = Checkpoints(locate(folder))
    state = trainer.step.spread(trainer.initial_state())
    batches = trainer.step.feed(
        trainer.plan.prepared.train, trainer.config, range(trainer.plan.steps)
    )

    def train(more: Any) -> tuple[int, float]:
        """Takes a step, and others while `more(steps)`. Returns their number and their time."""
        nonlocal state
        start, unread = time.perf_counter(), collections.deque(maxlen=lag() + 1)
        for steps in itertools.count(1):
            state, metrics = trainer.step(state, next(batches))
            unread.append(metrics)
            jax.block_until_ready(unread[0] if steps > lag() else ())
            if not more(steps):
                break
        jax.block_until_ready(state)
        return steps, time.perf_counter() - start

    rounds = []
    train(lambda steps: False)
    for number in range(saves + 1):
        start = time.perf_counter()
        checkpoints.save(trainer.step.collect(state), Progress(step=number))
        held = time.perf_counter() - start
        count, during = train(lambda _: checkpoints.is_saving())
        plain = train(lambda steps, count=count: steps < count)[1]
        rounds.append((plain / count, held, held + during - plain, held + during))
    names = ("step_seconds", "held_seconds", "lost_seconds", "writing_seconds")
    medians = dict(zip(names, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))
    return {
        "device": jax.devices()[0].device_kind,
        "state_megabytes": round(costs.bytes_on_a_device(trainer.abstract) / 1e6),
        "copied_on_device": costs.has_room_for(trainer.abstract),
        "first_held_seconds": round(rounds[0][1], 4),
        **{name: round(seconds, 4) for name, seconds in medians.items()},
        "held_in_steps": round(medians["held_seconds"] / medians["step_seconds"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--shape", default="base")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", help="a folder on the disk to write to")
    options = parser.parse_args()
    process.prepare()
    process.keep_freed_memory()
    overrides = {"train.average_fraction": 0.035} | dict(x.split("=", 1) for x in options.overrides)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(json.dumps(measure(options.shape, overrides, options.saves, folder), indent=2))


if __name__ == "__main__":
    main()
