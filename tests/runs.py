"""Tiny training runs, in this process or in a real one.

`train(out, settings)` takes dotted keys on top of `TINY`. Runs that share the model, the optimiser
and `train.steps` share one compiled step, so change those only where they are the point.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import transformer
from transformer import sharding
from transformer.data import grammar
from transformer.training.devices import MeshStep

ROOT = Path(__file__).parents[1]
TINY = {
    "tokenizer.kind": "character",
    "data.row_length": 32,
    "model.width": 16,
    "model.heads": 2,
    "model.mlp_width": 32,
    "model.encoder_layers": 1,
    "model.decoder_layers": 1,
    "model.bias": False,
    "model.norm": "rms",
    "model.dropout": 0.1,
    "model.precision": "float32",
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 0.01,
    "train.batch_size": 8,
    "train.steps": 12,
    "train.consistency": 0,
    "train.average_fraction": 0.2,
    "train.log_every": 2,
    "train.validate_every": 4,
    "decode.beam": 1,
}


@functools.cache
def pairs():
    """Generated English and French, a few words of each sentence, of uneven lengths."""
    cut = (
        tuple(" ".join(side.split()[: 1 + index % 3]) for side in pair)
        for index, pair in enumerate(grammar.sentences()["train"][:400])
    )
    return list(dict.fromkeys(cut))


def write_corpus(folder):
    """Writes `train.tsv`, `valid.tsv` and `test.tsv`. Returns the keys that name the first two."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": slice(60), "valid": slice(60, 71), "test": slice(71, 75)}.items():
        rows = ["source\ttarget", *map("\t".join, pairs()[part])]
        (folder / f"{name}.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    return {f"data.{name}": str(folder / f"{name}.tsv") for name in ("train", "valid")}


@contextlib.contextmanager
def on_devices(count):
    """Meshes that are made inside it take only the first `count` of the simulated devices."""
    limited = functools.partial(sharding.make_mesh, devices=jax.devices()[:count])
    with mock.patch.object(sharding, "make_mesh", limited):
        yield


def train(out, settings, devices=1):
    """Trains or resumes in this process, and returns the model."""
    with on_devices(devices):
        return transformer.train({}, TINY | settings, out=out)


def load(folder, devices=1, **options):
    """`transformer.load` on that many devices."""
    with on_devices(devices):
        return transformer.load(folder, **options)


@contextlib.contextmanager
def after_step(number, action):
    """Inside it, the state that step `number` gives goes through `action`, which may replace it."""
    step = MeshStep.__call__

    def watched(self, state, batch):
        state, metrics = step(self, state, batch)
        return (action(state) or state if state.step == number else state), metrics

    with mock.patch.object(MeshStep, "__call__", watched):
        yield


def logged(folder, name="loss"):
    """`(step, value)` for each whole line of the metrics that has `name`."""
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(line["step"], line[name]) for line in map(json.loads, lines) if name in line]


def saved(folder):
    """The steps that have a checkpoint, in order."""
    return sorted(int(p.name) for p in Path(folder).glob("checkpoints/*") if p.name.isdecimal())


def contents(folder):
    """Every file's bytes, but for the lock's."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_same_run(folder, other):
    """The last weights, and all that was logged but for speeds, are equal bit for bit."""
    for name in ("loss", "valid_loss", "gradient_norm", "learning_rate"):
        assert logged(folder, name) == logged(other, name) != []
    weights = (load(path, checkpoint="last").params for path in (folder, other))
    jax.tree.map(np.testing.assert_array_equal, *weights)


def assert_close_losses(folder, other):
    """Training and validation losses are equal within rounding."""
    for name in ("loss", "valid_loss"):
        assert logged(other, name)
        np.testing.assert_allclose(logged(folder, name), logged(other, name), rtol=2e-5)


def arguments(out, settings):
    """The command line of `train(out, settings)`."""
    config = Path(out).parent / "empty.yaml"
    config.write_text("{}\n")
    return ["train", str(config), *(f"{k}={x}" for k, x in (TINY | settings).items()), "--out", out]


def start(arguments, log, devices=1, module="transformer", **environment):
    """A real process, whose standard error goes to the file `log`. The caller ends it."""
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with Path(log).open("w") as errors:
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            cwd=ROOT,
            env=os.environ | environment,
        )
