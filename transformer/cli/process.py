"""Settings of the whole process, which a command may make and a library must not."""

import ctypes
import functools
import os
import platform
import threading
import time

from transformer.data.locations import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GROWTH_BYTES = 2**26


def prepare() -> None:
    """Call before JAX is imported. What the user has set in the environment stands."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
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
    """A heap that grows has found no use for its free blocks, so those are returned after all."""
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    top = libc.sbrk(0)
    while True:
        time.sleep(0.05)
        if libc.sbrk(0) > top + _GROWTH_BYTES:
            libc.malloc_trim(0)
            top = libc.sbrk(0)
