"""Whether `transformer translate` streams ten times the lines in flat memory and linear time.

python benchmarks/streaming.py

The model has one layer on each side, and is trained first, on the demo's grammar. Each figure is
that of a whole process, whose start is also measured alone, on one line.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformer.data import grammar

COMMAND = [sys.executable, "-m", "transformer"]
TRAINING = (
    "demo model.width=32 model.mlp_width=64 model.encoder_layers=1 model.decoder_layers=1 "
    "model.dropout=0 train.steps=300 train.batch_size=16 train.validate_every=300"
)


def translate(folder: Path, count: int) -> dict[str, float]:
    """Seconds and peak resident memory, for this many lines from standard input to output."""
    sentences = itertools.cycle(source for source, _ in grammar.sentences()["train"])
    with (folder / "in").open("w+", encoding="utf-8") as lines, (folder / "out").open("w+b") as out:
        lines.writelines(line + "\n" for line in itertools.islice(sentences, count))
        lines.seek(0)
        start = time.perf_counter()
        process = subprocess.Popen([*COMMAND, "translate", folder / "run"], stdin=lines, stdout=out)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        assert status == 0 and sum(1 for line in out if line.strip()) == count
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "lines": count,
        "seconds": round(seconds, 1),
        "processor_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_megabytes": round(peak / 1e6),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*COMMAND, "train", *TRAINING.split(), "--out", folder / "run"], check=True)
        translate(folder, 10_000), translate(folder, 1)  # These fill the cache of compiled code.
        print(json.dumps([translate(folder, count) for count in (1, 10_000, 100_000)], indent=2))
