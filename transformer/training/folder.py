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
CURVE = "loss.png"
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
    if not in_bucket(name):
        return epath.Path(Path(name).expanduser().resolve())
    import fsspec

    # gcsfs would keep its listings for ever, and miss what Orbax and the other hosts write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(name)


def in_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether it is an address, where nothing can be locked, appended to or renamed at once."""
    return "://" in os.fspath(path)


def is_run(folder: epath.Path) -> bool:
    """Whether a training run was started in this folder."""
    return (folder / RECORD).exists()


@contextlib.contextmanager
def claimed(folder: epath.Path) -> Iterator[None]:
    """Holds the folder for this job. The operating system frees the lock when its owner dies."""
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            _refuse_strangers(folder)
            if not in_bucket(folder):
                _lock(folder, stack)
        hosts.wait_for_all("run folder claimed")
        yield


def _refuse_strangers(folder: epath.Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a new folder.")
    if is_run(folder):
        read_record(folder)  # Other tools write a run.json too.
        return
    names = {path.name for path in folder.iterdir() if path != folder}
    others = sorted(names - {LOCK, f"{RECORD}.partial"})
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
    """Stores the record, the resolved config and the model's description.

    The test scores and the loss curve go first, because they belong to the record before it.
    """
    hosts.wait_for_all("run folder read")
    if hosts.is_first():
        folder.mkdir(parents=True, exist_ok=True)
        for name in (SCORES, CURVE):
            if (folder / name).exists():
                (folder / name).unlink()
        write_whole(folder / RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        write_whole(folder / CONFIG, loading.dump_yaml(record.config).encode())
        # The tokenizer is written in place, which is safe only before there are weights to lose.
        describe(folder, bundle.config, bundle.tokenizer, bundle.usage, keep_tokenizer=resuming)
    hosts.wait_for_all("run folder written")


def read(folder: epath.Path) -> tuple[Record, Bundle]:
    """The record, and the model without its weights."""
    config, tokenizer, usage = read_description(folder)
    return read_record(folder), Bundle({}, config, tokenizer, usage)


def read_config(folder: epath.Path) -> RunConfig:
    """The config that the run was last trained with."""
    return loading.build(read_record(folder).config)


def read_record(folder: epath.Path) -> Record:
    """What `write` stored."""
    try:
        stored = msgspec.json.decode((folder / RECORD).read_bytes(), type=dict)
        if msgspec.convert(stored.get("format", FORMAT), int) > FORMAT:
            raise UserError(
                f"{folder} has format {stored['format']}, and this release reads formats up to "
                f"{FORMAT}. Upgrade the package."
            )
        return msgspec.convert(stored, Record)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{folder / RECORD} is damaged, or is another program's: {error}. "
            "Restore it, or give --out a new folder."
        ) from error
