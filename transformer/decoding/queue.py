"""Beam search over a queue: when a sentence ends, the next one takes its row."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from transformer.decoding.beam import Search
from transformer.ops.cache import fitted


def work_through(
    advance: Callable[[Search], Search],
    can_go_on: Callable[[Search], Array],
    active: Search,
    waiting: Search,
) -> tuple[Search, Search]:
    """Advances `active` while it can go on, and fills its closed rows with the open `waiting` ones.

    A waiting row takes the number and the outputs of the sentence that it replaces, so none is
    lost. Its arrays may be smaller than the active ones, if zeros can make up the difference.
    """

    def swap(pair: tuple[Search, Search]) -> tuple[Search, Search]:
        active, waiting = pair
        free, due = active.open.argmin(), waiting.open.argmax()

        def copy(target: Any, row: Array, source: Any, source_row: Array) -> Any:
            def one(old: Array, new: Array) -> Array:
                new = fitted(jax.lax.dynamic_index_in_dim(new, source_row), (1, *old.shape[1:]))
                return jax.lax.dynamic_update_index_in_dim(old, new, row, 0)

            return jax.tree.map(one, target, source)

        theirs, ours = ((x.number, x.finished, x.open) for x in (waiting, active))
        number, finished, is_open = copy(theirs, due, ours, free)
        left = waiting._replace(number=number, finished=finished, open=is_open)
        return copy(active, free, waiting, due), left

    def refill(active: Search, waiting: Search) -> tuple[Search, Search]:
        pair = active, waiting
        return jax.lax.while_loop(lambda x: ~x[0].open.all() & x[1].open.any(), swap, pair)

    return jax.lax.while_loop(
        lambda pair: can_go_on(pair[0]),
        lambda pair: refill(advance(pair[0]), pair[1]),
        refill(active, waiting),
    )
