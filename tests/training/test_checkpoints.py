"""What is saved, and what happens when saving or reading goes wrong."""

import errno
import shutil
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from tests import runs
from transformer import RunError, UserError, cli, sharding
from transformer.training import costs, loop, saved
from transformer.training import folder as folders


def flip_bytes(folder):
    path = max(folder.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    for place in range(len(content) // 3, len(content) // 2, 97):
        content[place] ^= 1
    path.write_bytes(content)


def change_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "weights flipped": lambda step: flip_bytes(step / "weights"),
    "optimiser flipped": lambda step: flip_bytes(step / "training"),
    "optimiser missing": lambda step: shutil.rmtree(step / "training"),
    "metadata cut": lambda step: (step / "_CHECKPOINT_METADATA").write_text('{"item'),
    "metadata changed": lambda step: change_text(
        step / "_CHECKPOINT_METADATA", '"stale": 0', '"stale": 1'
    ),
}


@pytest.fixture(scope="module")
def at_step_8(tmp_path_factory, data):
    """A run that a bug ended in step 9."""
    out = tmp_path_factory.mktemp("crashed") / "run"
    with runs.after_step(9, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        runs.train(out, data)
    assert runs.saved(out) == [4, 8]
    return out


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    damage, at_step_8, unbroken, data, tmp_path, capsys
):
    out = shutil.copytree(at_step_8, tmp_path / "run")
    DAMAGE[damage](out / "checkpoints/8")
    runs.train(out, data)
    printed = capsys.readouterr().err
    assert printed.count("step 8 is damaged") == 1
    assert "Resuming after step 4" in printed
    assert len(list(out.glob("checkpoints/damaged-8-*"))) == 1
    runs.assert_same_run(out, unbroken)


def test_a_finished_run_whose_last_checkpoint_is_damaged_loads_and_mends(
    finished, unbroken, data, capsys
):
    flip_bytes(finished / "checkpoints/12/weights")
    with runs.on_devices(1):
        loss = runs.load(finished).evaluate()["loss"]
    assert loss == pytest.approx(dict(runs.logged(unbroken, "valid_loss"))[8], rel=1e-5)
    assert "step 12 is damaged" in capsys.readouterr().err
    runs.train(finished, data)
    runs.assert_same_run(finished, unbroken)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_weights_read_directly_are_those_that_orbax_reads(unbroken, fsdp, monkeypatch):
    config = folders.read(unbroken)[1].config
    mesh = sharding.make_mesh(fsdp, devices=jax.devices()[:2])
    found = []
    for left_out in "_read_with_orbax", "_read_directly":
        with monkeypatch.context() as patch:
            patch.setattr(saved, left_out, mock.Mock(side_effect=ValueError))
            found.append(saved.Saved(unbroken).weights(config, mesh, best=True)[0])
    jax.tree.map(np.testing.assert_array_equal, *found)
    assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding == y.sharding, *found))


def test_weights_that_are_readable_but_another_steps_fail_the_checksum(finished, capsys):
    shutil.rmtree(finished / "checkpoints/12/weights")
    shutil.copytree(finished / "checkpoints/8/weights", finished / "checkpoints/12/weights")
    runs.load(finished, checkpoint="last")
    assert "step 12 is damaged, and is skipped: its numbers are not" in capsys.readouterr().err


def test_with_no_whole_checkpoint_nothing_is_overwritten(finished, data):
    for step in runs.saved(finished):
        flip_bytes(finished / f"checkpoints/{step}/weights")
    before = runs.contents(finished)
    with pytest.raises(UserError, match="no checkpoint that can be read"):
        runs.train(finished, data)
    assert runs.contents(finished) == before


def test_the_last_step_is_saved_and_the_lowest_loss_wins(data, tmp_path, monkeypatch, capsys):
    losses = iter([3.0, 1.0, 2.0, 1.5])
    monkeypatch.setattr(loop, "mean_loss", lambda *_: next(losses))
    every = {"train.steps": 7, "train.checkpoint_every": 5, "train.validate_every": 2}
    saves, save = [], ocp.save_checkpointables_async
    monkeypatch.setattr(
        ocp,
        "save_checkpointables_async",
        lambda path, *rest, **options: saves.append(path.name) or save(path, *rest, **options),
    )
    runs.train(tmp_path / "run", data | every)
    assert saves == ["2", "4", "5", "6", "7"]
    assert runs.saved(tmp_path / "run") == [4, 6, 7]
    assert "best weights are those of step 4" in capsys.readouterr().err


def test_a_full_disk_in_a_background_save_keeps_the_last_checkpoint(
    at_step_8, unbroken, data, tmp_path, monkeypatch, capsys
):
    async def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = shutil.copytree(at_step_8, tmp_path / "run")
    before = runs.contents(out / "checkpoints")
    with monkeypatch.context() as patch, runs.on_devices(1), pytest.raises(SystemExit) as leaving:
        patch.setattr("orbax.checkpoint._src.path.async_path.rename", full)
        patch.setattr(cli, "process", _Untouched)
        cli.main(map(str, runs.arguments(out, data)))
    assert leaving.value.code == 1
    assert "Saving step 12 failed" in capsys.readouterr().err
    assert before.items() <= runs.contents(out / "checkpoints").items()
    assert runs.saved(out) == [4, 8]

    runs.train(out, data)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["12", "8"]
    runs.assert_same_run(out, unbroken)


class _Untouched:
    """Stands for `cli.process`, whose settings would outlast the test."""

    prepare = keep_freed_memory = staticmethod(lambda: None)


def poison(field):
    def action(state):
        def spoil(x):
            return x * jnp.nan if x.dtype == jnp.float32 else x

        return state.replace(**{field: jax.tree.map(spoil, getattr(state, field))})

    return action


@pytest.mark.parametrize(
    ("step", "field", "noticed"), [(9, "params", 10), (12, "optimizer_state", 12)]
)
def test_nan_never_replaces_a_good_checkpoint(at_step_8, data, tmp_path, step, field, noticed):
    out = shutil.copytree(at_step_8, tmp_path / "run")
    before = runs.contents(out / "checkpoints")
    with (
        runs.after_step(step, poison(field)),
        pytest.raises(RunError, match=f"diverged at step {noticed}"),
    ):
        runs.train(out, data)
    assert runs.contents(out / "checkpoints") == before
    assert np.isfinite(runs.logged(out)).all()


def test_steps_go_on_while_a_save_has_not_begun_to_write(unbroken, data, tmp_path, monkeypatch):
    later, save = threading.Event(), ocp.save_checkpointables_async

    def held(*arguments, **options):
        assert later.wait(60)
        return save(*arguments, **options)

    monkeypatch.setattr(ocp, "save_checkpointables_async", held)
    with runs.after_step(7, lambda _: later.set()):
        runs.train(tmp_path / "run", data)
    runs.assert_same_run(tmp_path / "run", unbroken)


def test_a_device_with_no_room_for_a_copy_saves_without_one(unbroken, data, tmp_path, monkeypatch):
    class Device:
        used = 100

        def memory_stats(self):
            return {"peak_bytes_in_use": self.used, "bytes_limit": 1000}

    with monkeypatch.context() as patch:
        state = jnp.zeros(100)
        patch.setattr(jax, "local_devices", lambda: [Device()])
        assert costs.has_room_for(state)
        Device.used = 500
        assert not costs.has_room_for(state)

    monkeypatch.setattr(costs, "has_room_for", lambda _: False)
    monkeypatch.delattr("transformer.training.checkpoints._copy")
    runs.train(tmp_path / "run", data)
    runs.assert_same_run(tmp_path / "run", unbroken)
