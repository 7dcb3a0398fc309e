"""Writes the tiny run of today's format: `python -m tests.training.formats.make`.

Run it once for each new format. The runs of earlier formats are never written again.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import transformer
from tests import runs
from transformer.bundle import FORMAT

SMALLER = {"model.width": 8, "model.heads": 1, "model.mlp_width": 8, "train.average_fraction": 0}
OVERRIDES = ["train.steps=62"]


def main():
    folder = Path(__file__).resolve().parent / str(FORMAT)
    folder.mkdir()
    data = runs.write_corpus(folder)
    every = {"train.steps": 60, "train.validate_every": 60, "train.log_every": 30}
    model = runs.train(folder / "run", data | SMALLER | every | {"optimizer.name": "muon"})
    sources = [source for source, _ in runs.pairs()[:3]]
    translations = dict(zip(sources, model.translate(sources), strict=True))

    for name in ("test.tsv", "run/loss.png", "run/.lock"):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "run/tensorboard")
    for name in ("run.json", "config.yaml", "checkpoints/60/commit_success.txt"):
        path = folder / "run" / name
        path.write_text(path.read_text().replace(f"{folder}/", ""))

    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(shutil.copytree(folder, Path(scratch, "copy"))),
    ):
        transformer.train("run/config.yaml", OVERRIDES, out="run")
        last = runs.logged("run")[-1]
    expected = {"translations": translations, "overrides": OVERRIDES, "last_loss": last}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()
