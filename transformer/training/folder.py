"""The run folder: who may write to it, and the record of what it was started with."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import msgspec
from etils import epath

from transformer.bundle import FORMAT, Bundle, describe, read_description, write_whole
from transformer.config import RunConfig, loading
from transformer.errors import UserError
from transformer.training import hosts

RECORD = "run.json"
CONFIG = "config.yaml"
SCORES = "scores.json"
LOCK = ".lock"


@dataclass(frozen=True)
class Record:
    """What resuming needs to know, so that it depends on neither hardware nor a parent model."""

    config: dict[str, Any]
    """Every setting, resolved."""
    defaults: dict[str, Any]
    """The settings that were chosen to suit the data."""
    inherited: dict[str, Any]
    """The settings that came with `init_from`."""
    facts: dict[str, Any]
    """The settings that the data dictated."""
    rows: int
    data_fingerprint: str
    data_summary: str
    format: int = FORMAT


def locate(name: str | os.PathLike[str]) -> epath.Path:
    """An absolute path, or a bucket's address."""
    name = os.fspath(name)
    return epath.Path(name if "://" in name else Path(name).expanduser().resolve())


def is_run(folder: epath.Path) -> bool:
    """Whether a training run was started in this folder."""
    return (folder / RECORD).exists()


@contextlib.contextmanager
def claimed(folder: epath.Path) -> Iterator[None]:
    """Holds the folder for this job. The operating system frees the lock when its owner dies."""
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            _refuse_strangers(folder)
            if "://" not in str(folder):
                _lock(folder, stack)
        hosts.wait_for_all("run folder claimed")
        yield


def _refuse_strangers(folder: epath.Path) -> None:
    if not folder.exists() or is_run(folder):
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a new folder.")
    others = sorted({path.name for path in folder.iterdir()} - {LOCK, f"{RECORD}.partial"})
    if others:
        raise UserError(
            f"{folder} is not a run folder, and holds other files, such as {others[0]}. "
            "Give --out a new folder."
        )


def _lock(folder: epath.Path, stack: contextlib.ExitStack) -> None:
    new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(filelock.FileLock(folder / LOCK, blocking=False))
    except filelock.Timeout:
        raise UserError(
            f"Another job is training in {folder}. Give this one its own --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None

    @stack.callback
    def leave_no_empty_folder() -> None:
        if new and [path.name for path in folder.iterdir()] == [LOCK]:
            folder.rmtree()


def write(folder: epath.Path, record: Record, bundle: Bundle, resuming: bool) -> None:
    """Stores the record, the resolved config and the model's description."""
    hosts.wait_for_all("run folder read")
    if hosts.is_first():
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        (folder / SCORES).unlink(missing_ok=True)
        write_whole(folder / CONFIG, loading.dump_yaml(record.config).encode())
        # The tokenizer is written in place, which is safe only before there are weights to lose.
        describe(folder, bundle.config, bundle.tokenizer, bundle.usage, keep_tokenizer=resuming)


def read(folder: epath.Path) -> tuple[Record, Bundle]:
    """The record, and the model without its weights."""
    config, tokenizer, usage = read_description(folder)
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
    except msgspec.DecodeError as error:
        raise UserError(f"{folder / RECORD} is damaged: {error}") from error
    return record, Bundle({}, config, tokenizer, usage)


def read_config(folder: epath.Path) -> RunConfig:
    """The config that the run was last trained with."""
    return loading.build(read(folder)[0].config)
