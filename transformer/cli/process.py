"""Settings of the whole process, which a command may make and a library must not."""

import atexit
import ctypes
import functools
import gc
import os
import platform
import threading
import time
from pathlib import Path

from transformer.data.locations import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GROWTH_BYTES = 2**27
_REFILL_SECONDS = 1.0
"""After a release, memory that is in use comes back. That does not count as growth."""


def prepare() -> None:
    """Call before JAX is imported. What the user has set in the environment stands."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Imports and tracing make many objects and little garbage. At the exit, none is worth finding.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    # On a GPU, XLA would otherwise time dozens of its own kernels for each product of each shape.
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_enable_triton_gemm" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_enable_triton_gemm=false".strip()


@functools.cache
def keep_freed_memory() -> None:
    """Stops glibc from returning each step's memory to the system, only to fault it in again.

    Call it before JAX starts its threads, each of which would keep a heap of its own.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_ARENA_MAX, 1)
        threading.Thread(target=_release_outgrown_memory, args=[libc], daemon=True).start()


def _release_outgrown_memory(libc: ctypes.CDLL) -> None:
    """Returns the free blocks after all, whenever the process passes over them and grows."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    top, needed, released = libc.sbrk(0), 0, time.monotonic()
    while True:
        time.sleep(0.05)
        if time.monotonic() < released + _REFILL_SECONDS:
            needed = resident()
        if libc.sbrk(0) > top + _GROWTH_BYTES or resident() > needed + _GROWTH_BYTES:
            libc.malloc_trim(0)
            top, released = libc.sbrk(0), time.monotonic()
