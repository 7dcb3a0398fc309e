"""Real processes: killed ones, and pairs that work together on 127.0.0.1."""

import contextlib
import ipaddress
import json
import shutil
import signal
import socket

import psutil
import pytest

from tests import runs
from tests.training.kills import kill_repeatedly, last_logged, starts, wait_until

pytestmark = pytest.mark.slow
STEPS = 160


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    assert kill_repeatedly(tmp_path, kills=4) >= 1


@contextlib.contextmanager
def two_hosts(arguments, folder, devices=1):
    """Two processes of one job, whose standard error goes to `log0` and `log1`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in "01":
            log, module = folder / f"log{index}", "tests.training.loopback"
            host = runs.start(arguments, log, devices, module, JAX_PROCESS_ID=index, **job)
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        yield hosts


def together(arguments, folder, devices=1):
    """What each host of a job that succeeds prints as its results."""
    with two_hosts(arguments, folder, devices) as hosts:
        printed = [host.communicate(timeout=300)[0] for host in hosts]
        assert [host.returncode for host in hosts] == [0, 0], (folder / "log0").read_text()
    return printed


def assert_same_scores(text, alone):
    expected = json.loads((alone.folder / "scores.json").read_text())
    assert json.loads(text) == expected | {"loss": pytest.approx(expected["loss"], rel=1e-5)}


@pytest.fixture(scope="module")
def settings(data):
    """26 rows to train on and 11 pairs to score, which the hosts cannot share evenly."""
    every = {"train.steps": STEPS, "train.validate_every": 40, "train.log_every": 5}
    gentle = {"model.dropout": 0, "optimizer.learning_rate": 1e-3, "model.activation": "silu"}
    return data | every | gentle | {"data.test": data["data.valid"]}


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("alone") / "run", settings)


def test_two_hosts_outlive_a_signal_and_a_kill_and_give_one_hosts_results(
    settings, alone, tmp_path
):
    out, log = tmp_path / "run", tmp_path / "log0"
    command = runs.arguments(out, settings | {"parallel.fsdp": 2})

    with two_hosts(command, tmp_path) as hosts:
        wait_until(lambda: last_logged(out) >= 5, *hosts)
        links = [link for host in hosts for link in psutil.Process(host.pid).net_connections()]
        hosts[1].terminate()
        assert [host.wait(120) for host in hosts] == [128 + signal.SIGTERM] * 2
    assert sum(link.status == psutil.CONN_LISTEN for link in links) >= 3  # Coordinator and gloo.
    for end in (end for link in links for end in (link.laddr, link.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback
    stopped = runs.saved(out)[-1]
    assert f"Saved step {stopped}." in log.read_text()

    # A signal that comes while a resumed job is starting.
    with two_hosts(command, tmp_path) as hosts:
        wait_until(lambda: "Steps:" in log.read_text(), *hosts)
        hosts[0].terminate()
        assert [host.wait(120) for host in hosts] == [128 + signal.SIGTERM] * 2
    assert stopped < runs.saved(out)[-1] < STEPS

    with two_hosts(command, tmp_path) as hosts:
        wait_until(lambda: starts(out) == 3 and last_logged(out) > 80, *hosts)
        hosts[1].kill()
        assert hosts[0].wait(60) != 0

    # Of a split checkpoint, only one host reads the part that is damaged.
    latest = runs.saved(out)[-1]
    shutil.rmtree(out / f"checkpoints/{latest}/training/ocdbt.process_1")
    together(command, tmp_path)
    assert f"step {latest} is damaged" in log.read_text()
    assert "validation" not in (tmp_path / "log1").read_text()
    runs.assert_close_losses(out, alone.folder)
    assert_same_scores((out / "scores.json").read_text(), alone)


def test_two_hosts_evaluate_and_translate_as_one_and_print_once(alone, tmp_path):
    first, second = together(["evaluate", alone.folder, "--json"], tmp_path)
    assert_same_scores(first, alone)
    assert second == ""
    sources = [source for source, _ in runs.pairs()[:3]]
    (tmp_path / "in").write_text("\n".join(sources))
    first, second = together(["translate", alone.folder, "--input", tmp_path / "in"], tmp_path)
    assert (first.splitlines(), second) == (alone.translate(sources), "")


def test_a_run_moves_from_one_host_to_two_under_pmap_and_back(settings, alone, tmp_path):
    out = tmp_path / "run"
    with runs.after_step(41, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        runs.train(out, settings)
    command = runs.arguments(out, settings | {"parallel.strategy": "pmap"})
    with two_hosts(command, tmp_path, devices=2) as hosts:
        wait_until(lambda: last_logged(out) >= 80, *hosts)
        hosts[1].send_signal(signal.SIGINT)
        assert [host.wait(120) for host in hosts] == [128 + signal.SIGTERM, 128 + signal.SIGINT]
    assert 80 <= runs.saved(out)[-1] < STEPS
    runs.train(out, settings)
    runs.assert_close_losses(out, alone.folder)


def test_a_real_process_stops_on_sigterm_and_keeps_its_device_count(data, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    command = runs.arguments(out, data | {"train.steps": 10**9, "train.validate_every": 10**6})
    flags = "--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=2"
    with runs.start(command, log, devices=-1, XLA_FLAGS=flags) as process:
        try:
            wait_until(lambda: last_logged(out), process)
        finally:
            process.terminate()
        assert process.communicate()[0] == ""
    assert process.returncode == 128 + signal.SIGTERM
    [step] = runs.saved(out)
    assert log.read_text().endswith(f"Saved step {step:,}. Run the command again to resume.\n")
    assert "Devices: 2 ×" in log.read_text()
    assert "\x1b" not in log.read_text()
