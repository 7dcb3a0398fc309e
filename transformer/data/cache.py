"""Results kept on disk under a key that says all they depend on."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from transformer.data.locations import cache_dir
from transformer.errors import UserError
from transformer.report import log

FORMAT = 1
"""Raise it when the same key would give other files, as after a change to packing."""


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for this key, which is anything that JSON can hold.

    It is built once, however many processes ask, and it appears whole or not at all. Its name
    can stand for it in other keys.
    """
    name = hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:32]
    folder = cache_dir() / "prepared" / f"{kind}-{name}"
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquire(folder.with_suffix(".lock"))
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache at {folder.parent}: {error.strerror}."
            " Set TRANSFORMER_CACHE to another folder."
        ) from error
    try:
        if not folder.exists():
            _build_whole(folder, build)
    finally:
        lock.release()
    return folder


def _acquire(path: Path) -> FileLock:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        log.info("Waiting for another process, which is preparing the same data.")
        lock.acquire()
    return lock


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was killed.
    partial.mkdir()
    try:
        build(partial)
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def append_array(path: Path, values: object, dtype: DTypeLike) -> None:
    """Adds values to the end of a flat file, so that an array need never be whole in memory."""
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values, dtype).data)


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """What `append_array` wrote, mapped read-only."""
    if path.stat().st_size == 0:
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))
