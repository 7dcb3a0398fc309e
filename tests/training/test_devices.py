"""The real trainer on several simulated devices."""

import re
import shutil

import jax
import numpy as np
import pytest

import transformer
from tests import runs
from transformer import UserError, api
from transformer.config import loading
from transformer.training import costs, run
from transformer.training.trainer import Trainer

STEADY = {"model.dropout": 0, "train.steps": 4, "train.validate_every": 2, "train.log_every": 1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def one_device(tmp_path_factory, data):
    return runs.train(tmp_path_factory.mktemp("one") / "run", data | STEADY).folder


def assert_same_gradients_and_losses(out, one_device):
    runs.assert_close_losses(out, one_device)
    norms = (runs.logged(folder, "gradient_norm") for folder in (out, one_device))
    np.testing.assert_allclose(*norms, rtol=1e-4)


@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        slow(4, {}),
        slow(8, {}),
        slow(4, {"parallel.fsdp": 4}),
        slow(8, {"parallel.fsdp": 8}),
        slow(4, {"parallel.tensor": 2, "train.microbatches": 2, "model.remat": True}),
        slow(8, {"parallel.fsdp": 2, "parallel.tensor": 2}),
        slow(4, {"parallel.strategy": "pmap", "train.microbatches": 2}),
        slow(8, {"parallel.strategy": "pmap"}),
    ],
    ids=str,
)
def test_every_layout_gives_the_one_device_loss(one_device, data, tmp_path, devices, layout):
    model = runs.train(tmp_path / "run", data | STEADY | layout, devices)
    assert model.mesh.size == devices
    assert_same_gradients_and_losses(tmp_path / "run", one_device)


def test_a_run_moves_between_layouts_and_numbers_of_devices(one_device, data, tmp_path):
    out = shutil.copytree(one_device, tmp_path / "run")
    shutil.rmtree(out / "checkpoints/4")
    split = {"parallel.fsdp": 2, "parallel.tensor": 2, "train.checkpoint_every": 3}
    with runs.after_step(4, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        runs.train(out, data | STEADY | split, devices=8)
    assert runs.saved(out) == [2, 3]
    runs.train(out, data | STEADY | {"parallel.strategy": "pmap"}, devices=4)
    assert_same_gradients_and_losses(out, one_device)


def trainer(settings):
    return run.new_trainer(loading.read_settings({}, runs.TINY | settings), None)[0]


@pytest.mark.parametrize(("ways", "name"), [(8, "muon"), slow(4, "adamw")])
def test_under_fsdp_a_device_holds_its_share_of_the_state(data, ways, name):
    wide = {"model.width": 128, "model.mlp_width": 256, "optimizer.name": name}
    sharded = trainer(data | wide | {"parallel.fsdp": ways})
    state = sharded.initial_state()
    for part in (state.params, state.optimizer_state, state.average):
        leaves = jax.tree.leaves(part)
        held = sum(x.addressable_shards[0].data.nbytes for x in leaves)
        assert held == costs.bytes_on_a_device(part)
        assert held == pytest.approx(sum(x.nbytes for x in leaves) / ways, rel=0.05)


def test_the_state_is_created_in_its_shards(data):
    sharded = trainer(data | {"model.width": 1024, "model.mlp_width": 4096, "parallel.fsdp": 8})
    memory = sharded.compile_creation().memory_analysis()
    whole_weights = 4 * transformer.count(sharded.abstract.params)
    assert memory.output_size_in_bytes == pytest.approx(4 * whole_weights / 8, rel=0.02)
    assert memory.temp_size_in_bytes < whole_weights


@pytest.mark.parametrize(
    ("layout", "shown"),
    [
        ({"parallel.fsdp": 3}, "can be: 1, 2, 4, 8"),
        ({"parallel.fsdp": 4, "parallel.tensor": 4}, "can be: 1, 2, 4, 8"),
        ({"parallel.fsdp": 8, "model.width": 20}, r"width \(20\).*would: 1, 2, 4\."),
        ({"parallel.tensor": 4}, r"heads \(2\).*would: 1, 2\."),
        ({"train.batch_size": 12}, "such as 8 or 16"),
        ({"train.microbatches": 3}, "such as 24"),
        ({"parallel.fsdp": 2, "parallel.strategy": "pmap"}, "parallel.strategy=mesh"),
    ],
)
def test_a_layout_that_does_not_divide_names_those_that_would(data, tmp_path, layout, shown):
    with pytest.raises(UserError, match=shown):
        runs.train(tmp_path / "run", data | layout, devices=8)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_sizes_a_model_that_no_memory_could_hold(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Trainer, "initial_state")
    huge = {"model.width": 2**16, "model.mlp_width": 2**18, "parallel.fsdp": 8}
    printed = api.dry_run({}, runs.TINY | data | huge)
    found = re.search(r"(?s)Parameters: ([\d,]+),.*weights ([\d,]+)", printed)
    parameters, megabytes = (int(number.replace(",", "")) for number in found.groups())
    assert parameters == pytest.approx(28 * 2**32, rel=1e-3)
    assert megabytes == pytest.approx(4 * parameters / 8 / 1e6, rel=1e-3)
    assert re.search(r"(?s)data 1, fsdp 8, tensor 1.*Steps: 12 .*FLOPs: \d", printed)
    assert list(tmp_path.iterdir()) == []


def test_the_manuals_pmap_example_trains_as_one_device_does():
    [code] = re.findall(r"(?s)```python\n(.*?)```", (runs.ROOT / "docs/devices.md").read_text())
    made = {}
    exec(code, made)
    config, losses = made["config"], made["losses"]
    joint = {name: x.reshape(-1, 8) for name, x in made["batch"].items()}
    first = transformer.init(config, jax.random.key(0))
    total, weight = jax.jit(transformer.loss)(first, config, joint)
    assert losses[0] == pytest.approx(float(total / weight), rel=1e-5)
    assert losses == sorted(set(losses), reverse=True)
