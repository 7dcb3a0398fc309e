"""A run that is stopped, changed or run again."""

import dataclasses
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import transformer
from tests import runs
from tests.own_attention import LearnedBias
from transformer import UserError
from transformer.data.sources import open_files
from transformer.errors import Stopped
from transformer.tasks import translation
from transformer.training.folder import read_config


def stop_at(step, out, settings, number=signal.SIGTERM):
    with (
        runs.after_step(step, lambda _: signal.raise_signal(number)),
        pytest.raises(Stopped, match=f"Saved step {step}") as stop,
    ):
        runs.train(out, settings)
    assert stop.value.signal == number


def scripted(scores):
    """A task whose BLEU at each validation is given."""
    coming = iter(scores)

    def prepare(config, parent):
        prepared = translation.prepare(config, parent)
        return dataclasses.replace(prepared, score=lambda _: {"bleu": next(coming)})

    return {"task": dataclasses.replace(translation.TASK, prepare=prepare), "train.best_by": "bleu"}


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("stopped") / "run"
    stop_at(5, out, data)
    return out


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """Stopped at step 5: in the second epoch, between validations and between logged lines."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


def test_a_run_stopped_by_signals_ends_as_an_unbroken_one(stopped, unbroken, data):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert runs.saved(stopped) == [4, 5]
    stop_at(8, stopped, data, signal.SIGINT)
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "loss": 9.0}\n{"step": 12, "lo')
    runs.train(stopped, data)
    runs.assert_same_run(stopped, unbroken)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_a_stopped_runs_best_weights_are_validated_ones(stopped):
    best, last = (runs.load(stopped, checkpoint=x).params for x in ("best", "last"))
    shutil.rmtree(stopped / "checkpoints/5")
    jax.tree.map(np.testing.assert_array_equal, best, runs.load(stopped, checkpoint="last").params)
    assert not np.array_equal(best["embedding"]["weight"], last["embedding"]["weight"])


def test_a_stop_in_the_last_step_leaves_the_curve_and_scores_to_the_next_command(data, tmp_path):
    out, settings = tmp_path / "run", data | {"data.test": data["data.valid"]}
    stop_at(12, out, settings)
    assert not {"loss.png", "scores.json"} & {path.name for path in out.iterdir()}
    runs.train(out, settings)
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    scores = json.loads((out / "scores.json").read_text())
    assert scores["loss"] == pytest.approx(runs.logged(out, "valid_loss")[-1][1], rel=1e-5)


def test_harmless_changes_apply(stopped, unbroken, data, capsys):
    runs.train(stopped, data | {"optimizer.learning_rate": 0.005, "train.log_every": 1})
    assert "Changed optimizer.learning_rate: 0.01 -> 0.005" in capsys.readouterr().err
    rates, before = (dict(runs.logged(x, "learning_rate")) for x in (stopped, unbroken))
    assert list(rates) == [2, 4, *range(6, 13)]
    assert rates[8] == pytest.approx(before[8] / 2)
    assert runs.logged(stopped, "valid_loss")[-1] > runs.logged(unbroken, "valid_loss")[-1]
    assert "learning_rate: 0.005" in (stopped / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("train.batch_size", 16, "train.batch_size: 8 -> 16"),
        ("model.width", 32, "model.width: 16 -> 32"),
        ("train.seed", 1, "train.seed: 0 -> 1"),
        ("optimizer.name", "muon", "optimizer.name: adamw -> muon"),
        ("init_from", "other", "init_from: None -> other"),
        ("data.row_length", 64, "rows of 64 tokens"),
        ("train.steps", 5, "at step 5.*train.steps=6"),
        ("train.steps", 3, "at step 5.*train.steps=6"),
    ],
)
def test_other_changes_are_refused_with_the_difference(stopped, data, key, value, shown):
    before = runs.contents(stopped)
    with pytest.raises(UserError, match=shown):
        runs.train(stopped, data | {key: value})
    assert runs.contents(stopped) == before


@pytest.mark.parametrize("folder", ["stopped", "finished"])
def test_an_edited_corpus_is_refused(folder, tmp_path, request):
    edited = runs.write_corpus(tmp_path / "corpus")
    with Path(edited["data.train"]).open("a") as file:
        file.write("The cat\tLe chat\n")
    with pytest.raises(UserError, match=r"(?s)data has changed.*- +60 examples.*\+ +61 examples"):
        runs.train(request.getfixturevalue(folder), edited)


def test_a_finished_run_is_left_alone_after_a_move_and_without_its_data(finished, tmp_path, capsys):
    moved = runs.write_corpus(tmp_path / "corpus")
    runs.train(finished, moved)
    shutil.rmtree(tmp_path / "corpus")
    before = runs.contents(finished)
    model = runs.train(finished, moved | {"train.steps": 6})
    printed = capsys.readouterr().err
    assert "is finished, at step 12" in printed
    assert "No effect on a finished run: train.steps: 12 -> 6" in printed
    assert runs.contents(finished) == before
    assert model.translate("The cat") == runs.load(finished).translate("The cat")


def test_a_notice_names_the_folder_as_it_was_given(finished, data, monkeypatch, capsys):
    monkeypatch.chdir(finished.parent)
    assert runs.train(finished.name, data).folder.is_absolute()
    assert f"The run in {finished.name} is finished" in capsys.readouterr().err


def test_the_stored_config_describes_the_same_run(finished, capsys):
    before = runs.contents(finished)
    with runs.on_devices(1):
        transformer.train(finished / "config.yaml", out=finished)
    assert "is finished" in capsys.readouterr().err
    assert runs.contents(finished) == before


def test_a_finished_run_takes_new_test_data_and_decoding(finished, data):
    def examples():
        return json.loads((finished / "scores.json").read_text())["examples"]

    test = data["data.valid"].replace("valid.tsv", "test.tsv")
    runs.train(finished, data | {"data.test": test})
    assert examples() == 4
    changed = data | {"data.test": data["data.valid"], "decode.bleu_tokenizer": "char"}
    assert runs.train(finished, changed).usage.decode.bleu_tokenizer == "char"
    assert examples() == 11
    assert "tok:char" in (finished / "scores.json").read_text()
    assert runs.load(finished).usage.decode.bleu_tokenizer == "char"

    before = runs.contents(finished)
    with pytest.raises(UserError, match=r"missing\.tsv"):
        runs.train(finished, data | {"data.test": "missing.tsv"})
    assert runs.contents(finished) == before


def test_more_epochs_continue_a_finished_run_at_a_printed_rate(finished, unbroken, data, capsys):
    runs.train(finished, data | {"train.steps": None, "train.epochs": 4, "train.log_every": 1})
    step, rate = runs.logged(finished, "learning_rate")[-1]
    assert step == 13  # Four epochs of 26 rows, 8 at a time.
    assert f"after step 12, with a learning rate of {rate:.3g}" in capsys.readouterr().err
    assert runs.logged(finished)[:-1] == runs.logged(unbroken)
    assert runs.saved(finished) == [12, 13]


def test_the_highest_bleu_wins_and_patience_survives_a_stop(data, tmp_path, capsys):
    out, bleus = tmp_path / "run", [1.0, 5.0, 3.0, 5.0, 2.0, 4.0]
    settings = data | scripted(bleus) | {"train.validate_every": 2, "train.patience": 3}
    stop_at(7, out, settings)
    model = runs.train(out, settings)
    assert "no better bleu in 3 validations" in capsys.readouterr().err
    assert runs.logged(out, "valid_bleu") == list(zip(range(2, 11, 2), bleus, strict=False))
    assert runs.saved(out) == [4, 8, 10]
    with runs.on_devices(1):
        loss = model.evaluate()["loss"]
    assert loss == pytest.approx(dict(runs.logged(out, "valid_loss"))[4], rel=1e-5)

    runs.train(out, settings)
    assert "at step 10. To go on, raise train.patience" in capsys.readouterr().err
    runs.train(out, settings | {"train.patience": 4})
    assert runs.saved(out) == [4, 10, 12]


def test_own_attention_and_data_survive_resume(data, tmp_path):
    def own_data(config, split, fields, documents):
        return open_files(data.get(f"data.{split}", data["data.valid"]), fields, config)

    def settings():
        return {"data.dataset": own_data, "model.decoder_attention": LearnedBias(reach=2)}

    whole, out = runs.train(tmp_path / "whole", settings()), tmp_path / "run"
    stop_at(6, out, settings())
    with pytest.raises(UserError, match=r"reach=2.*reach=3"):
        runs.train(out, settings() | {"model.decoder_attention": LearnedBias(reach=3)})
    jax.tree.map(np.testing.assert_array_equal, runs.train(out, settings()).params, whole.params)
    assert json.loads((out / "scores.json").read_text())["examples"] == 11
    assert runs.train(out, settings()).config.decoder_attention == LearnedBias(reach=2)
    with pytest.raises(UserError, match="LearnedBias"):
        runs.load(out)
    loaded = runs.load(out, decoder_attention=LearnedBias(reach=2))
    jax.tree.map(np.testing.assert_array_equal, loaded.params, whole.params)


def test_init_from_starts_at_the_parents_score_and_resumes_without_it(finished, data, tmp_path):
    out, score = tmp_path / "child", runs.logged(finished, "valid_loss")[-1][1]
    own = {key: x for key, x in runs.TINY.items() if key.startswith(("train.", "decode.", "data."))}
    settings = (
        data | own | {"init_from": str(finished), "train.steps": 2, "model.precision": "float32"}
    )
    parent = runs.load(finished)
    with runs.on_devices(1):
        with pytest.raises(UserError, match=r"model\.width is 16"):
            transformer.train({}, settings | {"model.width": 32}, out=out)
        terminate = runs.after_step(1, lambda _: signal.raise_signal(signal.SIGTERM))
        with terminate, pytest.raises(Stopped):
            transformer.train({}, settings, out=out)
        shutil.rmtree(finished)
        child = transformer.train({}, settings, out=out)
    validated = runs.logged(out, "valid_loss")
    assert [step for step, _ in validated] == [0, 2]
    assert validated[0][1] == pytest.approx(score, rel=1e-6)
    assert child.config.width == 16
    assert child.tokenizer.fingerprint() == parent.tokenizer.fingerprint()
    config = read_config(child.folder)
    assert config.optimizer.learning_rate < runs.TINY["optimizer.learning_rate"] / 5
