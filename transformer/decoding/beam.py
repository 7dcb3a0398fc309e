"""Beam search. A beam of one is greedy decoding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

Step = Callable[[Any, Array], tuple[Array, Any]]
"""Takes a state and `[batch, beams]` tokens; returns `[batch, beams, vocab]` logits and a state."""
Reorder = Callable[[Any, Array], Any]
"""Takes a state and `[batch, beams]` parents; returns the state of the beams that go on."""

BLOCK = 64
LOOK_AHEAD = 8


class Hypotheses(NamedTuple):
    """Each sentence's best outputs, best first. A score of -inf marks a place with none."""

    tokens: Int[Array, "batch n_best length"]
    lengths: Int[Array, "batch n_best"]
    """Tokens before the end token."""
    scores: Float[Array, "batch n_best"]
    """Log-probability, divided by the length with the end token to the power `length_penalty`."""


class _Search(NamedTuple):
    time: Array
    state: Any
    last: Array
    tokens: Array
    log_probabilities: Array
    finished: Hypotheses
    endings: Array
    done: Array


def beam_search(
    step: Step,
    reorder: Reorder,
    state: Any,
    limits: Int[ArrayLike, " batch"],
    *,
    length: int,
    start_id: int,
    end_id: int,
    beams: int = 5,
    length_penalty: float | Array = 1.0,
    n_best: int = 1,
    early_stopping: bool = False,
    banned_ids: Sequence[int] = (),
    blank_ids: Sequence[int] = (),
) -> Hypotheses:
    """The best outputs of at least one token, for each sentence of a batch.

    A sentence is ended after its own limit of tokens, which counts the end token and is at most
    `length`; a limit of 0 skips it. It stops sooner when no open beam could win even if its next
    `max(8, 2 * beams)` tokens were certain. With `early_stopping`, it stops once `beams` outputs
    have ended. Other sentences never affect it. `banned_ids` are never chosen, and an output that
    opens with one of `blank_ids`, the tokens that spell only spaces, goes on with something else.
    """
    if not 1 <= n_best <= beams:
        raise ValueError(f"n_best must be from 1 to the beam width, {beams}, not {n_best}.")
    limits = jnp.minimum(jnp.asarray(limits), length)
    batch = len(limits)

    def advance(search: _Search) -> _Search:
        time = search.time
        logits, state = step(search.state, search.last)
        logits = logits.astype(jnp.float32)
        vocab = np.arange(logits.shape[-1])
        never = np.isin(vocab, [token for token in banned_ids if token != end_id])
        blank = jnp.asarray(np.isin(vocab, [end_id, *blank_ids]))
        empty = ((time == 1) & blank[search.last])[:, :, None]
        banned = (never | ((time == 0) & (vocab == end_id)))[None, None] | (
            empty & blank[None, None]
        )
        offsets = search.log_probabilities - jax.nn.logsumexp(logits, axis=-1)
        allowed = jnp.where(banned, -jnp.inf, logits)
        # Twice the beam, so that enough go on even if every beam's best token is the end.
        totals, parents, tokens = _best_extensions(allowed, offsets, 2 * beams)

        # An end token counts if it made the beam. At the limit, every beam ends.
        at_limit = (time + 1 >= limits)[:, None]
        ends = jnp.where(tokens == end_id, totals, -jnp.inf)[:, :beams]
        ends = jnp.where(at_limit, offsets + allowed[:, :, end_id], ends)
        ended = jnp.where(at_limit, jnp.arange(beams)[None], parents[:, :beams])
        candidates = Hypotheses(
            _select(search.tokens, ended),
            jnp.full((batch, beams), time),
            jnp.where(search.done[:, None], -jnp.inf, ends / (time + 1.0) ** length_penalty),
        )
        pool = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, candidates)
        ranking = jax.lax.top_k(pool.scores, n_best)[1]
        finished = Hypotheses(*(_select(x, ranking) for x in pool))

        totals, kept = jax.lax.top_k(jnp.where(tokens == end_id, -jnp.inf, totals), beams)
        parents, tokens = _select(parents, kept), _select(tokens, kept)
        history = _select(search.tokens, parents).at[:, :, time].set(tokens)
        # Log-probabilities only fall, so a beam does best if its next tokens cost nothing. Looking
        # all the way to the limit would find loops, whose mean score beats any real sentence's.
        horizon = jnp.clip(limits, 1, time + 1 + max(LOOK_AHEAD, 2 * beams))
        reachable = totals[:, 0] / horizon.astype(jnp.float32) ** length_penalty
        worst = finished.scores[:, -1]
        endings = search.endings + (ends > -jnp.inf).sum(1)
        done = search.done | (worst >= reachable) | at_limit[:, 0]
        if early_stopping or beams == 1:
            done |= endings >= beams
        state = reorder(state, parents)
        return _Search(time + 1, state, tokens, history, totals, finished, endings, done)

    first = _Search(
        time=jnp.int32(0),
        state=state,
        last=jnp.full((batch, beams), start_id, jnp.int32),
        tokens=jnp.zeros((batch, beams, length), jnp.int32),
        log_probabilities=jnp.full((batch, beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
        finished=Hypotheses(
            jnp.zeros((batch, n_best, length), jnp.int32),
            jnp.zeros((batch, n_best), jnp.int32),
            jnp.full((batch, n_best), -jnp.inf, jnp.float32),
        ),
        endings=jnp.zeros(batch, jnp.int32),
        done=limits <= 0,
    )
    return jax.lax.while_loop(lambda search: ~search.done.all(), advance, first).finished


def greedy_search(step: Step, state: Any, limits: ArrayLike, **options: Any) -> Hypotheses:
    """Takes the likeliest token at each step. The options are `beam_search`'s."""
    return beam_search(step, lambda state, _: state, state, limits, beams=1, **options)


def _best_extensions(logits: Array, offsets: Array, count: int) -> tuple[Array, Array, Array]:
    """The `count` highest of `logits + offsets` over beams and tokens: totals, beams, tokens.

    They all lie in the `count` blocks with the highest maxima, and finding those is far cheaper
    than a top-k over the whole vocabulary.
    """
    batch, beams, vocab = logits.shape
    logits = jnp.pad(logits, [(0, 0), (0, 0), (0, -vocab % BLOCK)], constant_values=-jnp.inf)
    blocks = logits.reshape(batch, -1, BLOCK)
    each = blocks.shape[1] // beams
    offsets = jnp.repeat(offsets, each, axis=1)
    chosen = jax.lax.top_k(blocks.max(-1) + offsets, min(count, beams * each))[1]
    shortlist = _select(blocks, chosen) + _select(offsets, chosen)[:, :, None]
    totals, index = jax.lax.top_k(shortlist.reshape(batch, -1), count)
    block = _select(chosen, index // BLOCK)
    return totals, block // each, jnp.minimum(block % each * BLOCK + index % BLOCK, vocab - 1)


def _select(x: Array, index: Array) -> Array:
    """`x[row, index[row]]` for each row."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, index)
