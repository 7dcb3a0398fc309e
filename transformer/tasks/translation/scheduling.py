"""Which sentences are searched together, and in what shapes.

A batch runs until its last sentence ends, with a cache for the worst case. That takes one
compilation for each length, and suits accelerators and small jobs. A CPU pays for every idle row
and empty slot, so there a large job goes through queues, whose shapes follow what their rows need.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer import models
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.data.packing import Side, pad
from transformer.decoding import beam, queue
from transformer.decoding.beam import Hypotheses, Rules, Search
from transformer.ops.cache import fitted
from transformer.params import Params, count
from transformer.tasks import workers
from transformer.tasks.base import tokens_at_once
from transformer.tasks.buckets import by_length, padded_length, round_up

QUEUE_FLOPS = 1e11
"""A smaller job takes about a second, which is less than the queue's compilations."""
QUEUE_BEAMS = 128
"""Beams in one step: enough for a CPU's matrix products to reach their full speed."""

Sources = Sequence[Sequence[int]]
Found = Iterator[tuple[int, Hypotheses]]


class _Shape(NamedTuple):
    rows: int
    source: int
    length: int
    """The room in the decoding state, as `start` takes it."""


def longest_output(config: ModelConfig, source_tokens: Any) -> Any:
    """The most tokens in the translation of a source, end tokens included."""
    minimum = jnp.minimum if isinstance(source_tokens, jax.Array) else min
    return minimum(2 * source_tokens + 12, config.max_length)


def search_each(bundle: Bundle, sources: Sources, rules: Rules, length_penalty: float) -> Found:
    """Each source's index and its outputs, in any order."""
    flops = 2 * count(bundle.params) * rules.beams * sum(map(len, sources))
    can_queue = hasattr(models.family(bundle.config), "length_needed") and len(sources) > 1
    if not (can_queue and flops >= QUEUE_FLOPS and workers.can_overlap(bundle)):
        return _in_batches(bundle, sources, rules, length_penalty)
    # Longest first, so that the rows which run on alone at the end are short ones. The queues get
    # like shares, so they end together and need the same programs.
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    shares = [order[first :: workers.THREADS] for first in range(workers.THREADS)]
    queues = [_in_a_queue(bundle, sources, share, rules, length_penalty) for share in shares]
    return itertools.chain.from_iterable(workers.side_by_side(bundle, queues))


def _in_batches(bundle: Bundle, sources: Sources, rules: Rules, length_penalty: float) -> Found:
    buckets = by_length(bundle, sources, cost=rules.beams / 2.5)
    for indices, found in workers.run_each(bundle, _search, buckets, length_penalty, rules=rules):
        for row, index in enumerate(indices):
            yield index, Hypotheses(*(x[row] for x in found))


def _in_a_queue(
    bundle: Bundle, sources: Sources, order: list[int], rules: Rules, length_penalty: float
) -> Iterator[list[tuple[int, Hypotheses]]]:
    """Searches the sources that `order` lists, and yields those that each call has ended."""
    lengths = [padded_length(bundle, len(sources[index]), finely=True) for index in order]
    # A sentence's number is its place in `order`, counted from 1.
    left, first, read, needed = set(range(1, len(order) + 1)), 1, 0, 0
    active, waiting = _Rows(bundle, rules), _Rows(bundle, rules)
    # With too few sentences for each row, the last ones would run on in a mostly empty step.
    beams = QUEUE_BEAMS if len(order) * rules.beams > 2 * QUEUE_BEAMS else QUEUE_BEAMS // 2
    beams = min(beams, round_up(len(order), 4) * rules.beams)
    while left:
        while first not in left:
            first += 1
        source = lengths[first - 1]
        most = max(1, min(beams, 4 * tokens_at_once(bundle) // source) // rules.beams)
        few = math.ceil(most / 4)
        if read < len(order) and not len(waiting.open_rows()):
            chosen = [sources[index] for index in order[read : read + most]]
            waiting.admit(pad([*chosen, *[()] * (most - len(chosen))], lengths[read]), read + 1)
            read += len(chosen)
        waiting.reshape(_Shape(most, source, 1))
        room = _room(source, rules.beams, needed)
        active.reshape(_Shape(few if len(left) <= few else most, source, room), like=waiting)

        fewest = most if read < len(order) else min(few + 1, most) if len(left) > few else 1
        last = bisect.bisect(lengths, -source, key=operator.neg)
        bounds, searches = np.array([fewest, room, last], np.int32), (active.search, waiting.search)
        active.search, waiting.search, needed = bundle.run(
            _work, bounds, *searches, length_penalty, rules=rules
        )
        ended = {n: found for n, found in (*active.results(), *waiting.results()) if n in left}
        left -= ended.keys()
        yield [(order[number - 1], found) for number, found in ended.items()]


def _room(source: int, beams: int, needed: Any) -> int:
    """Enough for nearly all sources of this length, since each other size is a compilation.

    Beams share most of their past: one takes its own slots, and the others a few dozen each.
    """
    slots = 3 * source // 2 + (beams - 1) * min(28, source)
    return round_up(int(needed) + 1, math.ceil(slots / beams))


class _Rows:
    """A search that the host looks at between calls, and its shape."""

    def __init__(self, bundle: Bundle, rules: Rules) -> None:
        self._run = functools.partial(bundle.run, rules=rules)
        self._shape: _Shape | None = None
        self.search: Any = None

    def admit(self, source: Side, first: int) -> None:
        """Starts anew with these sources, numbered from `first`."""
        rows, length = source.tokens.shape
        self.search = None
        self.search = self._run(_admit, (source, np.arange(first, first + rows, dtype=np.int32)))
        self._shape = _Shape(rows, length, 1)

    def reshape(self, shape: _Shape, like: "_Rows | None" = None) -> None:
        """Keeps the open rows. Rows that never held a search take their types from `like`."""
        if shape != self._shape:
            rows = self.open_rows()
            kept = np.pad(rows, (0, shape.rows - len(rows)), constant_values=-1).astype(np.int32)
            search = like.search if like and self.search is None else self.search
            self.search, self._shape = self._run(_reshaped, kept, search, shape=shape), shape

    def open_rows(self) -> np.ndarray:
        """Where the sentences are that have not ended."""
        return np.flatnonzero([] if self.search is None else np.array(self.search.open))

    def results(self) -> Iterator[tuple[int, Hypotheses]]:
        """The number and the outputs of each row that is not open."""
        # Copies, because a view would keep the next call from reusing the arrays.
        is_open, numbers, found = jax.tree.map(
            np.array, (self.search.open, self.search.number, self.search.finished)
        )
        for row in np.flatnonzero(~is_open):
            yield int(numbers[row]), Hypotheses(*(x[row] for x in found))


def _begin(
    params: Params, config: ModelConfig, source: Side, rules: Rules, room: int | None = None
) -> Search:
    length = longest_output(config, source.tokens.shape[1])
    sizes = jnp.sum(source.segment_ids, 1)
    state = models.family(config).start(params, config, *source, room or length, rules.beams)
    return beam.begin(state, jnp.where(sizes > 0, longest_output(config, sizes), 0), length, rules)


@functools.partial(jax.jit, static_argnames="rules")
def _search(
    params: Params, config: ModelConfig, source: Side, length_penalty: jax.Array, rules: Rules
) -> Hypotheses:
    family = models.family(config)
    step, search = (
        functools.partial(family.step, params, config),
        _begin(params, config, source, rules),
    )
    return beam.finish(step, family.reorder, search, rules, length_penalty)


@functools.partial(jax.jit, static_argnames="rules")
def _admit(params: Params, config: ModelConfig, batch: Any, rules: Rules) -> Search:
    source, numbers = batch
    search = _begin(params, config, source, rules, room=1)
    return search._replace(number=jnp.where(search.open, numbers, 0))


@functools.partial(jax.jit, static_argnames=("shape", "rules"))
def _reshaped(
    params: Params,
    config: ModelConfig,
    rows: jax.Array,
    search: Search,
    shape: _Shape,
    rules: Rules,
) -> Search:
    """These rows of a search in another shape, which must hold them. Row -1 is an empty one."""
    tokens: Any = jax.ShapeDtypeStruct((shape.rows, shape.source), jnp.int32)
    begin = functools.partial(_begin, rules=rules, room=shape.length)

    def moved(x: jax.Array, like: Any) -> jax.Array:
        chosen = x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return fitted(chosen, like.shape)

    return jax.tree.map(moved, search, jax.eval_shape(begin, params, config, Side(tokens, tokens)))


@functools.partial(jax.jit, static_argnames="rules", donate_argnames=("active", "waiting"))
def _work(
    params: Params,
    config: ModelConfig,
    bounds: jax.Array,
    active: Search,
    waiting: Search,
    length_penalty: jax.Array,
    rules: Rules,
) -> tuple[Search, Search, jax.Array]:
    """Works until another shape or more sentences are due, and says how much room the rows need.

    `bounds` holds the fewest open rows, the room, and the last number that needs so long a source.
    """
    family, (fewest, room, last) = models.family(config), bounds
    step = functools.partial(family.step, params, config)

    def needed(search: Search) -> jax.Array:
        return jnp.where(search.open, family.length_needed(search.state), 0).max()

    def can_go_on(search: Search) -> jax.Array:
        has_long = (search.open & (search.number <= last)).any()
        return has_long & (search.open.sum() >= fewest) & (needed(search) <= room)

    def advance(search: Search) -> Search:
        return beam.advance(step, family.reorder, search, rules, length_penalty)

    active, waiting = queue.work_through(advance, can_go_on, active, waiting)
    return active, waiting, needed(active)
