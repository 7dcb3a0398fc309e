"""Kills a real run again and again, and compares it with an unbroken one.

`python -m tests.training.kills 20` is the long form of the test in `test_processes.py`.
"""

import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests import runs

STEPS_BETWEEN = 100
MOMENTS = ("save", "step", "save", "start", "step")


def wait_until(condition, *processes):
    """Fails if one of the processes ends first."""
    deadline = time.monotonic() + 300
    while not condition():
        assert all(process.poll() is None for process in processes)
        assert time.monotonic() < deadline
        time.sleep(0.003)


def last_logged(out):
    return max((step for step, _ in runs.logged(out)), default=0)


def unfinished_saves(out):
    return [path.name for path in out.glob("checkpoints/*.orbax-checkpoint-tmp*")]


def starts(out):
    """How many processes have got as far as training."""
    return len(list(out.glob("tensorboard/events*[0-9]")))


def kill_repeatedly(folder, kills, seed=0):
    """Returns how many of the kills left a save unfinished."""
    chance, out, log = random.Random(seed), folder / "killed", folder / "log"
    settings = runs.write_corpus(folder) | {
        "train.steps": STEPS_BETWEEN * (kills + 2),
        "train.checkpoint_every": 45,
        "train.validate_every": 110,
        "train.log_every": 7,
    }

    def finish(out):
        with runs.start(runs.arguments(out, settings), log) as process:
            assert process.wait() == 0, log.read_text()

    def kill(moment, step):
        before = starts(out)
        with runs.start(runs.arguments(out, settings), log) as process:
            try:
                if moment == "start":
                    wait_until(lambda: "Steps:" in log.read_text(), process)
                else:
                    wait_until(lambda: starts(out) > before and last_logged(out) >= step, process)
                if moment == "save":
                    wait_until(lambda: unfinished_saves(out), process)
                time.sleep(chance.uniform(0, 0.5 if moment == "start" else 0.02))
            finally:
                process.kill()
            assert process.wait() == -signal.SIGKILL
        return starts(out) > before and bool(unfinished_saves(out))

    finish(folder / "unbroken")
    during_saves = 0
    for number in range(kills):
        moment = MOMENTS[number % len(MOMENTS)]
        during_saves += kill(moment, STEPS_BETWEEN * number + chance.randrange(STEPS_BETWEEN) + 1)
        print(f"Killed at a {moment}: step {last_logged(out)}, unfinished {unfinished_saves(out)}")
    finish(out)
    assert "Resuming after step" in log.read_text()
    assert not list(out.glob("checkpoints/*[!0-9]")) + list(out.glob("checkpoints/damaged*"))
    runs.assert_same_run(out, folder / "unbroken")
    return during_saves


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count = int(sys.argv[1])
        during = kill_repeatedly(Path(scratch), count)
    print(f"{count} kills, {during} of them during a save: weights and losses equal bit for bit.")
