"""How a job's hosts find each other. Nothing here connects to anything."""

import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

from tests import runs
from transformer import UserError, sharding
from transformer.cli import items
from transformer.config import RunConfig, TrainConfig
from transformer.data import lines
from transformer.data.order import batch_indices
from transformer.tasks.base import Split
from transformer.training import hosts
from transformer.training.devices import MeshStep


def joined(environment, detect=False):
    """The arguments that `jax.distributed.initialize` would get, or None."""
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(jax.distributed, "initialize", autospec=True) as initialize,
    ):
        hosts.join(detect)
    return initialize.call_args.kwargs if initialize.called else None


def slurm(per_node, node=0, rank=0, gpus="0,1,2,3", **more):
    variables = {"STEP_NUM_TASKS": 8, "STEP_TASKS_PER_NODE": per_node, "NODEID": node}
    variables |= {"LOCALID": rank, "GPUS_ON_NODE": 4} | more
    return {f"SLURM_{k}": str(x) for k, x in variables.items()} | {"CUDA_VISIBLE_DEVICES": gpus}


@pytest.mark.parametrize(
    ("per_node", "node", "shares"),
    [
        ("1(x8)", 5, [[0, 1, 2, 3]]),
        ("4(x2)", 1, [[0], [1], [2], [3]]),
        ("2(x4)", 3, [[0, 1], [2, 3]]),
        ("4,1(x2),2", 3, [[0, 1], [2, 3]]),
    ],
)
def test_the_tasks_of_a_slurm_node_use_each_gpu_once(per_node, node, shares):
    for rank, share in enumerate(shares):
        options = joined(slurm(per_node, node, rank))
        assert options == {"cluster_detection_method": "slurm", "local_device_ids": share}


def test_gpus_that_slurm_has_shared_out_are_all_the_tasks_own():
    assert joined(slurm("4(x2)", rank=3, gpus="3"))["local_device_ids"] == [0]
    assert joined(slurm("2(x4)", rank=1, gpus="0,1", GPUS_PER_TASK=2))["local_device_ids"] == [0, 1]


def test_one_process_joins_nothing_unless_asked():
    assert joined({}) is None
    assert joined({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}) is None  # A script without srun.
    assert joined(slurm("1", STEP_NUM_TASKS=1)) is None
    assert joined({}, detect=True) == {}


def test_a_job_on_loopback_probes_no_cluster_and_listens_on_loopback_only():
    address = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:9911"}
    assert joined(address | {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}) == {
        "coordinator_address": "127.0.0.1:9911",
        "coordinator_bind_address": "127.0.0.1:9911",
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }
    with pytest.raises(UserError, match="JAX_NUM_PROCESSES"):
        joined(address)


def test_a_host_reads_only_its_own_rows():
    step = MeshStep(sharding.make_mesh(), None)
    own = {"first": (slice(8, 12),), "its tensor twin": (slice(8, 12),), "next": (slice(12, 16),)}
    step.rows = SimpleNamespace(addressable_devices_indices_map=lambda _: own)
    step.place = lambda share, _: share
    split = Split(100, 1, lambda indices, _: indices)
    [read] = step.feed(split, RunConfig(train=TrainConfig(batch_size=16)), range(7, 8))
    np.testing.assert_array_equal(read, batch_indices(100, 16, 0, 7)[8:])


@pytest.mark.parametrize(("status", "requeued"), [(143, "requeue 7\n"), (0, ""), (1, ""), (2, "")])
def test_the_sbatch_example_requeues_only_a_stopped_run(tmp_path, status, requeued):
    for name, body in {"srun": f'echo "$@"; exit {status}', "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = subprocess.run(
        ["/bin/bash", runs.ROOT / "examples/train.sbatch", "demo", "--out", "run"],
        env={"PATH": str(tmp_path), "SLURM_JOB_ID": "7"},
        capture_output=True,
        text=True,
    )
    assert (job.returncode, job.stdout) == (status, f"transformer train demo --out run\n{requeued}")


def test_hosts_cut_a_pipe_into_the_same_batches_whenever_its_lines_arrive(monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(lines, "_has_more", lambda _: False)
    for arrivals in [b"a\nb\nc\n"], [b"a\n", b"b\nc\n"]:
        pipe = mock.Mock(**{"buffer.read1.side_effect": [*arrivals, b""]})
        monkeypatch.setattr("sys.stdin", pipe)
        assert list(items.read_texts(None, "utf-8", 2, source=None)) == [["a", "b"], ["c"]]
