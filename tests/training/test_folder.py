"""What a run folder holds, who may write to it, and where it may be."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import fsspec
import jax
import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint import v1 as ocp
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import transformer
from tests import runs
from transformer import UserError
from transformer.bundle import FORMAT
from transformer.errors import Stopped
from transformer.tasks.translation.batches import translation_batches
from transformer.training import folder as folders

FORMATS = Path(__file__).parent / "formats"


def test_a_run_folder_holds_what_is_promised(unbroken):
    names = {path.name for path in unbroken.iterdir()}
    assert names >= {"config.yaml", "run.json", "model.json", "characters.json", "loss.png"}
    assert [step for step, _ in runs.logged(unbroken)] == [2, 4, 6, 8, 10, 12]
    assert all(speed > 0 for _, speed in runs.logged(unbroken, "tokens_per_second"))
    assert [step for step, _ in runs.logged(unbroken, "valid_loss")] == [4, 8, 12]
    assert runs.saved(unbroken) == [8, 12]


def test_valid_loss_is_unsmoothed_and_over_the_whole_split(data, tmp_path):
    model = runs.train(tmp_path / "run", data | {"train.label_smoothing": 0.5, "train.steps": 1})
    [batch] = translation_batches(model.tokenizer, *zip(*runs.pairs()[60:71], strict=True))
    total, tokens = jax.jit(transformer.loss)(model.params, model.config, batch)
    assert runs.logged(model.folder, "valid_loss") == [
        (1, pytest.approx(float(total / tokens), 1e-5))
    ]


def test_tensorboard_gets_the_metrics_in_its_own_framing(unbroken, tmp_path):
    [path] = (unbroken / "tensorboard").iterdir()
    content, events = path.read_bytes(), []
    writer = RecordWriter(str(tmp_path / "framed"))
    while content:
        [size] = struct.unpack("<Q", content[:8])
        writer.write(content[12 : 12 + size])
        events.append(Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    writer.close()
    assert path.read_bytes() == (tmp_path / "framed").read_bytes()
    losses = {e.step: x.simple_value for e in events for x in e.summary.value if x.tag == "loss"}
    assert losses == pytest.approx(dict(runs.logged(unbroken)))


def test_each_line_of_metrics_is_on_disk_while_training_goes_on(data, tmp_path):
    with runs.after_step(6, lambda _: 1 / 0 if runs.logged(tmp_path / "run") else None):
        settings = data | {"train.validate_every": 12}
        with pytest.raises(ZeroDivisionError):
            runs.train(tmp_path / "run", settings)
    assert runs.saved(tmp_path / "run") == []
    with pytest.raises(UserError, match="no checkpoint yet"):
        runs.load(tmp_path / "run")


@pytest.mark.parametrize(("name", "shown"), [("notes.txt", "notes.txt"), ("run.json", "program")])
def test_a_folder_with_other_files_is_refused(data, tmp_path, name, shown):
    (tmp_path / name).write_text('{"status": "mine"}')
    with pytest.raises(UserError, match=shown):
        runs.train(tmp_path, data)
    with pytest.raises(UserError, match="is a file"):
        runs.train(tmp_path / name, data)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"status": "mine"}']


def test_a_mistake_leaves_no_folder(data, tmp_path):
    with pytest.raises(UserError, match=r"missing\.tsv"):
        runs.train(tmp_path / "run", data | {"data.train": "missing.tsv"})
    assert list(tmp_path.iterdir()) == []


def test_a_second_job_is_refused_until_the_first_dies(finished, data):
    hold = (
        "import sys; from transformer.training import folder\n"
        "with folder.claimed(folder.locate(sys.argv[1])): print(flush=True); input()"
    )
    before, pipes = runs.contents(finished), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, finished], cwd=runs.ROOT, **pipes) as first:
        assert first.stdout.readline() == b"\n"
        with pytest.raises(UserError, match="Another job"):
            runs.train(finished, data | {"train.steps": 20})
        first.kill()
    runs.train(finished, data)
    assert runs.contents(finished) == before


def test_a_profile_is_a_trace_in_the_run_folder(unbroken, data, tmp_path):
    runs.train(tmp_path / "run", data | {"train.profile": True})
    [trace] = (tmp_path / "run/profile").rglob("*.xplane.pb")
    assert b"update" in trace.read_bytes()
    assert runs.logged(tmp_path / "run") == runs.logged(unbroken)


def test_running_out_of_memory_names_the_keys_to_change(data, tmp_path):
    def allocate(_):
        jax.jit(lambda: jax.numpy.zeros((2**23, 2**23)))().block_until_ready()

    with (
        runs.after_step(1, allocate),
        pytest.raises(
            UserError, match=r"train\.microbatches, model\.remat=true, or parallel\.fsdp"
        ),
    ):
        runs.train(tmp_path / "run", data)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_opens_translates_and_resumes(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / str(version), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    for name, section in (("run/run.json", "config"), ("run/model.json", None)):
        stored = json.loads(Path(name).read_text())
        del (stored[section] if section else stored)["model"]["scale_outputs"]  # A newer key.
        Path(name).write_text(json.dumps(stored))

    model = runs.load("run")
    assert model.translate(list(expected["translations"])) == [*expected["translations"].values()]
    with runs.on_devices(1):
        transformer.train("run/config.yaml", expected["overrides"], out="run")
    assert runs.logged("run")[-1] == pytest.approx(expected["last_loss"], rel=1e-3)


def test_a_later_format_is_refused(finished, data):
    stored = json.loads((finished / "run.json").read_text())
    (finished / "run.json").write_text(json.dumps(stored | {"format": FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        runs.train(finished, data)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The local folder that stands for `gs://bucket`, under both epath and Orbax."""

    def local(path):
        return os.fspath(path).replace("gs://bucket", str(tmp_path))

    class Objects(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(local(path))

        def open(self, path, mode, **options):
            assert "a" not in mode
            return super().open(path, mode, **options)

        def mv(self, path, target, **options):
            assert not self.isdir(path)
            super().mv(path, target, **options)

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: Objects(auto_mkdir=True))
    monkeypatch.setattr(fsspec.config, "conf", {})
    for name in ("save_checkpointables_async", "load_checkpointables", "checkpointables_metadata"):

        def redirected(path, *rest, real=getattr(ocp, name), **options):  # noqa: B008
            return real(local(path), *rest, **options)

        monkeypatch.setattr(ocp, name, redirected)
    return tmp_path


def test_a_run_in_a_mock_bucket_resumes_past_an_unmarked_checkpoint(bucket, unbroken, data, capsys):
    with runs.after_step(9, lambda _: signal.raise_signal(signal.SIGTERM)), pytest.raises(Stopped):
        runs.train("gs://bucket/run", data)
    (bucket / "run/checkpoints/9/commit_success.txt").unlink()
    model = runs.train("gs://bucket/run", data | {"data.test": data["data.valid"]})
    assert "Resuming after step 8" in capsys.readouterr().err
    assert str(model.folder) == "gs://bucket/run"
    assert runs.load("gs://bucket/run").metrics == model.metrics
    assert runs.saved(bucket / "run") == [8, 12]
    assert {"scores.json", "loss.png"} < {path.name for path in (bucket / "run").iterdir()}
    assert not (bucket / "run" / folders.LOCK).exists()
    assert fsspec.config.conf["gcs"] == {"use_listings_cache": False}
    runs.assert_same_run(bucket / "run", unbroken)


def test_writing_events_imports_no_pytorch_and_leaves_it_importable(tmp_path):
    (tmp_path / "torch.py").write_text("Tensor = print('imported')")
    code = "from transformer.training import metrics; metrics._event(step=1); print('written')\n"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    arguments = [sys.executable, "-c", code + "import torch"]
    shown = subprocess.check_output(arguments, text=True, cwd=runs.ROOT, env=environment)
    assert shown.split() == ["written", "imported"]
