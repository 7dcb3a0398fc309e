"""What every family of models must do, through the real trainer.

Compiling is the cost, so all runs of one family on one device share a model and an optimiser.
"""

import dataclasses
import signal
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import transformer
from tests import runs, tiny
from transformer import cli, models
from transformer.config.loading import read_settings
from transformer.errors import Stopped
from transformer.layers import stack
from transformer.tasks.base import Split, mean_loss
from transformer.training import plan
from transformer.training.trainer import Trainer

SHARED = {
    "model.width": 32,
    "optimizer.schedule": "constant",
    "train.steps": 4,
    "train.validate_every": 4,
    "train.average_fraction": 0,
}
PICTURES = np.random.default_rng(0).integers(256, size=(14, 8, 8, 3), dtype=np.uint8)
TEXTS = ["the dog", "a cat sees", "a"]


class Family(NamedTuple):
    settings: dict[str, Any]
    data: str
    commands: str
    """All that it can do. The first is its main use."""
    inputs: Any = tuple(TEXTS)


def recurrent(cell, attention):
    settings = {"model.family": "recurrent", "model.cell": cell}
    commands = f"translate generate evaluate {'attention' * (attention != 'none')} export"
    return Family(settings | {"model.recurrent_attention": attention}, "pairs.tsv", commands)


ENCODING = "predict embed evaluate attention export"
FAMILIES = {
    "translator": Family({}, "pairs.tsv", "translate generate evaluate attention export"),
    "rnn-dot": recurrent("rnn", "dot"),
    "lstm-additive": recurrent("lstm", "additive"),
    "gru-none": recurrent("gru", "none"),
    "gpt": Family({"task": "language_model"}, "lines.txt", "generate evaluate attention export"),
    "masked-words": Family({"task": "masked_words"}, "lines.txt", ENCODING, ["the [MASK]og"]),
    "classifier": Family({"task": "classification"}, "labelled.tsv", ENCODING),
    "vit": Family(
        {"task": "image_classification", "model.image_size": 8, "model.patch_size": 4},
        "pictures",
        ENCODING,
        PICTURES[:3],
    ),
}


class Run(NamedTuple):
    family: Family
    settings: dict[str, Any]
    model: transformer.Model


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for split, part in {"train": range(11), "valid": range(11, 14)}.items():
        folder = root / split
        pairs = [pair for n in part for pair in runs.pairs()[3 * n : 3 * n + 3]]
        for n in part:
            (folder / "pictures" / "xyz"[n % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(PICTURES[n]).save(folder / "pictures" / "xyz"[n % 3] / f"{n}.png")
        labelled = [f"{text}\t{'xyz'[len(text) % 3]}" for text, _ in pairs]
        for name, lines in {
            "pairs.tsv": ["source\ttarget", *map("\t".join, pairs)],
            "lines.txt": [text for text, _ in pairs],
            "labelled.tsv": ["text\tlabel", *labelled],
        }.items():
            (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root


@pytest.fixture(scope="module", params=FAMILIES)
def run(request, corpora, tmp_path_factory):
    """A finished run on one device, with dropout."""
    family = FAMILIES[request.param]
    data = {f"data.{split}": str(corpora / split / family.data) for split in ("train", "valid")}
    settings = SHARED | family.settings | data
    return Run(family, settings, runs.train(tmp_path_factory.mktemp("run") / "run", settings))


@pytest.fixture(scope="module")
def trainer(run):
    with runs.on_devices(1):
        return Trainer(plan.begin(read_settings({}, runs.TINY | run.settings), None))


def answers(model, family):
    """The results of the family's main command, with every number that it gives."""
    command = family.commands.split()[0]
    options = {
        "translate": {"n_best": 1},
        "generate": {"max_new_tokens": 8, "seed": 0},
        "predict": {"top": 3},
    }
    with runs.on_devices(1):
        return getattr(model, command)(family.inputs, **options[command])


def test_overfits_one_batch(trainer):
    state, host = trainer.initial_state(), trainer.first_batch
    batch, split = trainer.step.place(host, 8), Split(8, 32, lambda *_: host)
    before = mean_loss(trainer.bundle(state.params), split)
    for _ in range(300):
        state, _ = jax.block_until_ready(trainer.step(state, batch))
    assert before > 1 and mean_loss(trainer.bundle(state.params), split) < 0.1


def test_padding_changes_neither_the_loss_nor_the_update(trainer):
    split, config = trainer.plan.prepared.train, trainer.model
    batch = split.take(np.array([0, 1, -1, split.rows - 1, 2, -1, 3, -1]), np.arange(8, dtype="u8"))
    unweighted = batch.get("weights", batch.get("target_segments")) == 0
    changed = {"labels": np.where(unweighted, batch["labels"] == 0, batch["labels"])}
    if "images" in batch:
        changed["images"] = batch["images"] + unweighted[:, None, None, None]
    for name in (name for name in batch if name.endswith("tokens")):
        segments = batch.get("segment_ids", batch.get(name.replace("tokens", "segments")))
        assert (segments.any(1) & ~segments.all(1)).any()
        changed[name] = np.where(segments == 0, (batch[name] + 5) % config.vocab_size, batch[name])

    def update(batch):
        state, metrics = trainer.step(trainer.initial_state(), trainer.step.place(batch, 8))
        return state.params, metrics

    assert unweighted.any()
    jax.tree.map(np.testing.assert_array_equal, update(batch | changed), update(batch))


def test_four_devices_give_the_result_of_one(run, tmp_path):
    model = runs.train(tmp_path / "run", run.settings | {"parallel.fsdp": 2}, devices=4)
    assert dict(model.mesh.shape) == {"data": 2, "fsdp": 2, "tensor": 1}
    runs.assert_close_losses(model.folder, run.model.folder)


def test_a_stopped_run_resumes_exactly(run, tmp_path):
    stop = runs.after_step(1, lambda _: signal.raise_signal(signal.SIGTERM))
    with stop, pytest.raises(Stopped):
        runs.train(tmp_path / "run", run.settings)
    assert runs.saved(tmp_path / "run") == [1]
    runs.train(tmp_path / "run", run.settings)
    runs.assert_same_run(tmp_path / "run", run.model.folder)


def test_the_run_folder_and_its_export_reload_to_the_same_output(run, tmp_path):
    expected = answers(run.model, run.family)
    assert all(expected)
    run.model.save(tmp_path / "export")
    for folder in run.model.folder, tmp_path / "export":
        loaded = runs.load(folder)
        jax.tree.map(np.testing.assert_array_equal, loaded.params, run.model.params)
        assert answers(runs.load(folder, precision="float32"), run.family) == expected


def test_a_child_scores_at_step_zero_what_its_parent_scored(run, tmp_path):
    settings = run.settings | {"init_from": str(run.model.folder)}
    child = runs.train(tmp_path / "child", settings | {"optimizer.muon_learning_rate": 0.01})
    [(_, score)] = runs.logged(run.model.folder, "valid_loss")
    assert runs.logged(child.folder, "valid_loss")[0] == (0, score)


def test_a_command_that_does_not_fit_says_which_do(run, capsys):
    fitting = run.family.commands.split()
    assert run.model.commands == fitting
    arguments = {"translate": [], "generate": ["a"], "chat": [], "predict": []}
    arguments |= {"embed": ["--output", "a.npy"], "attention": ["a", "--output", "a.html"]}
    for command in sorted(set(arguments) - set(fitting)):
        with runs.on_devices(1), pytest.raises(SystemExit, check=lambda error: error.code == 2):
            cli.main([command, str(run.model.folder), *arguments[command]])
        message = f"{command} does not fit this model. These do: {', '.join(fitting)}."
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "run", [n for n in FAMILIES if "generate" in FAMILIES[n][2]], indirect=True
)
def test_step_by_step_decoding_gives_the_logits_of_one_pass(run):
    config = dataclasses.replace(run.model.config, decoder_layers=2)
    family, translates = models.family(config), "translate" in run.family.commands
    source, segments = tiny.tokens(0, 2, 5), tiny.segments([(5,), (3,)], 5)
    targets = tiny.tokens(1, 2, 2, 4)

    @jax.jit
    def both(params):
        def swap_beams_and_step(state, tokens):
            if translates:
                state = family.reorder(state, jnp.array([[1, 0]] * 2))
            logits, state = family.step(params, config, state, tokens)
            return state, logits

        # The two beams change places before each step.
        def swapped(x):
            return jnp.stack([x[n, :, ::-1] if n % 2 and translates else x[n] for n in range(4)])

        rows, steps = targets.reshape(4, 4), jnp.moveaxis(targets, -1, 0)
        if translates:
            state = family.start(params, config, source, segments, 4, 2)
            whole = family.apply(params, config, source.repeat(2, 0), rows, segments.repeat(2, 0))
        else:
            state, steps = stack.empty_cache(config, 4, 4), steps.reshape(4, 4, 1)
            whole = family.apply(params, config, rows)
        logits = swapped(jax.lax.scan(swap_beams_and_step, state, swapped(steps))[1])
        return logits.reshape(4, 4, -1).swapaxes(0, 1), whole.logits

    tiny.assert_close(*both(tiny.params(config)))
