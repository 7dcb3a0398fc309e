"""Keeps the devices busy while a model works through many batches.

XLA shares each operation between a CPU's cores, and they idle between small ones. It runs the calls
of one thread in turn and those of two threads at once, so a second thread fills the gaps.
"""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from transformer import sharding
from transformer.bundle import Bundle

THREADS = 2
"""Each has its own working memory, and on two cores a third is slower."""
AHEAD = 4
"""Batches that are started before the first is fetched."""

Item = TypeVar("Item")


def can_overlap(bundle: Bundle) -> bool:
    """Whether calls may come from several threads. Several devices need them in one order."""
    # As contexts, these hold for the caller's thread alone.
    settings: Any = jax.config
    is_debugging = settings.jax_disable_jit or settings.jax_debug_nans or settings.jax_debug_infs
    return sharding.platform() == "cpu" and bundle.mesh.size == 1 and not is_debugging


def are_busy() -> bool:
    """Whether a call still runs, such as one that an interruption has left behind."""
    return any(thread.name.startswith(__name__) for thread in threading.enumerate())


def run_each(
    bundle: Bundle,
    function: Any,
    batches: Iterable[tuple[Item, Any]],
    *arguments: Any,
    **options: Any,
) -> Iterator[tuple[Item, Any]]:
    """For each `(label, batch)` in order, the label and the fetched result of `bundle.run`."""
    batches = iter(batches)
    opening = list(itertools.islice(batches, 2))
    in_threads = len(opening) > 1 and can_overlap(bundle)

    def run(batch: Any) -> Any:
        return bundle.run(function, batch, *arguments, **options)

    with _pool(bundle) as pool:

        def start(batch: Any) -> Callable[[], Any]:
            if in_threads:
                return pool.submit(lambda: sharding.fetch(run(batch))).result
            return functools.partial(sharding.fetch, run(batch))

        starting = ((label, start(batch)) for label, batch in itertools.chain(opening, batches))
        started = collections.deque(itertools.islice(starting, AHEAD))
        while started:
            started.extend(itertools.islice(starting, 1))
            label, fetch = started.popleft()
            yield label, fetch()


def side_by_side(bundle: Bundle, jobs: Sequence[Iterator[Item]]) -> list[Item]:
    """All that the jobs yield. After an error or an interruption, each stops at its next item."""
    stopped = threading.Event()

    def work(job: Iterator[Item]) -> list[Item]:
        try:
            return list(itertools.takewhile(lambda _: not stopped.is_set(), job))
        except BaseException:
            stopped.set()
            raise

    with _pool(bundle) as pool:
        try:
            return list(itertools.chain.from_iterable(pool.map(work, jobs)))
        finally:
            stopped.set()


@contextlib.contextmanager
def _pool(bundle: Bundle) -> Iterator[ThreadPoolExecutor]:
    _ = bundle.running  # Or else each thread would place and round the weights.
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix=__name__)
    try:
        yield pool
    finally:
        # An interruption does not wait for a compilation, nor a collected generator for a lock.
        pool.shutdown(wait=False, cancel_futures=True)
