"""Keeps the devices busy while a model works through many batches.

XLA shares each operation between a CPU's cores, and they idle between small ones. It runs the calls
of one thread in turn and those of two threads at once, so a second thread fills the gaps.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from transformer import sharding
from transformer.bundle import Bundle

THREADS = 2
"""Each has its own working memory, and on two cores a third is slower."""
AHEAD = 4
"""Batches that are started before the first is fetched."""

Item = TypeVar("Item")


def can_overlap(bundle: Bundle) -> bool:
    """Whether calls may come from several threads. Several devices need them in one order."""
    return sharding.platform() == "cpu" and bundle.mesh.size == 1


def run_each(
    bundle: Bundle,
    function: Any,
    batches: Iterable[tuple[Item, Any]],
    *arguments: Any,
    **options: Any,
) -> Iterator[tuple[Item, Any]]:
    """For each `(label, batch)` in order, the label and the fetched result of `bundle.run`."""

    def run(batch: Any) -> Any:
        return bundle.run(function, batch, *arguments, **options)

    def start(batch: Any) -> Callable[[], Any]:
        if len(opening) > 1 and can_overlap(bundle):
            return pool.submit(lambda: sharding.fetch(run(batch))).result
        return functools.partial(sharding.fetch, run(batch))

    batches = iter(batches)
    opening, pool = list(itertools.islice(batches, 2)), _pool(bundle)
    starting = ((label, start(batch)) for label, batch in itertools.chain(opening, batches))
    try:
        started = collections.deque(itertools.islice(starting, AHEAD))
        while started:
            started.extend(itertools.islice(starting, 1))
            label, fetch = started.popleft()
            yield label, fetch()
    finally:
        pool.shutdown(cancel_futures=True)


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


def _pool(bundle: Bundle) -> ThreadPoolExecutor:
    _ = bundle.running  # Or else each thread would place and round the weights.
    return ThreadPoolExecutor(THREADS)
