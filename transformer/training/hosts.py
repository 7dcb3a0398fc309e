"""Joining the other hosts of a job, and stopping together with them."""

import contextlib
import itertools
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.experimental import multihost_utils

from transformer import sharding
from transformer.errors import RunError, UserError
from transformer.report import log

_polls = itertools.count(1)
"""JAX stops the hosts at the latest poll plus one, so polls are not numbered by resumed steps."""


def launch_options(environment: Mapping[str, str], detect: bool = False) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None for a job of one process."""
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "JAX_PROCESS_ID" not in environment:
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus(environment)}
    if detect:
        return {}
    if "JAX_COORDINATOR_ADDRESS" not in environment:
        return None
    try:
        count, index = int(environment["JAX_NUM_PROCESSES"]), int(environment["JAX_PROCESS_ID"])
    except (KeyError, ValueError):
        raise UserError(
            "With JAX_COORDINATOR_ADDRESS, set JAX_NUM_PROCESSES and JAX_PROCESS_ID to numbers too."
        ) from None
    address = environment["JAX_COORDINATOR_ADDRESS"]
    # Left to itself, the coordinator listens on every interface, even for a job on one machine.
    local = address if address.startswith(("127.", "localhost:", "[::1]:")) else None
    return {
        "coordinator_address": address,
        "coordinator_bind_address": environment.get("JAX_COORDINATOR_BIND_ADDRESS", local),
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of its node's GPUs. JAX's own detection would give it exactly one."""
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    listed = environment.get("CUDA_VISIBLE_DEVICES", "")
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    visible = len(listed.split(",")) if listed else on_node
    if not visible:
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    per_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    tasks, rank = per_node[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])
    if "SLURM_GPUS_PER_TASK" in environment or visible < max(tasks, on_node):
        return list(range(visible))  # Slurm has already shared them out.
    return list(range(rank * visible // tasks, (rank + 1) * visible // tasks))


def join(detect: bool = False) -> None:
    """Connects to the job's other hosts, if it has any. It must come before any use of a device."""
    options = None if jax.distributed.is_initialized() else launch_options(os.environ, detect)
    if options is not None:
        jax.distributed.initialize(**options)
        if jax.process_count() > 1 and sharding.platform() == "cpu":
            _keep_standard_output_for_python()
    if not is_first():
        log.setLevel(logging.ERROR)


def _keep_standard_output_for_python() -> None:
    """Gloo announces each connection on standard output, where it would mix with the results."""
    if sys.__stdout__ is not None and sys.stdout is sys.__stdout__:
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
        os.dup2(2, 1)


def is_first() -> bool:
    """Whether this is the host that writes logs and prints results."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def is_alone() -> bool:
    """Whether this is the job's only host."""
    return not jax.distributed.is_initialized() or jax.process_count() == 1


def wait_for_all(name: str) -> None:
    """Returns once every host has called it."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on any host it fails on all, so that they go on to do the same."""
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        everywhere = jax.process_count() == 1 or multihost_utils.process_allgather(succeeded).all()
    if not everywhere:
        raise RunError("it failed on another host")


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int | None]]:
    """Yields a function to call at each step, which gives the signal that asks us to stop, if any.

    All hosts get it at the same step. A second Ctrl-C interrupts at once.
    """
    received: list[int] = []
    together = jax.process_count() > 1

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)
        if together:
            signal.raise_signal(signal.SIGTERM)

    def requested() -> int | None:
        if together and not multihost_utils.reached_preemption_sync_point(next(_polls)):
            return None
        return received[0] if received else signal.SIGTERM if together else None

    # With several hosts, SIGTERM belongs to JAX, which agrees on a step with the others.
    numbers = [signal.SIGINT] if together else [signal.SIGINT, signal.SIGTERM]
    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                handlers.callback(signal.signal, number, signal.signal(number, note))
        yield requested
