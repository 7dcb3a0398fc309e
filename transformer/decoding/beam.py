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


class Rules(NamedTuple):
    """The options of `beam_search` that its compiled code depends on."""

    start_id: int
    end_id: int
    beams: int = 5
    n_best: int = 1
    early_stopping: bool = False
    banned_ids: tuple[int, ...] = ()
    blank_ids: tuple[int, ...] = ()


class Search(NamedTuple):
    """A search under way, with a row for each sentence. A row of zeros holds none."""

    open: Array
    number: Array
    """The caller's own, to tell the sentences apart."""
    time: Array
    limits: Array
    state: Any
    last: Array
    tokens: Array
    log_probabilities: Array
    finished: Hypotheses
    endings: Array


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
    ids = tuple(banned_ids), tuple(blank_ids)
    rules = Rules(start_id, end_id, beams, n_best, early_stopping, *ids)
    return finish(step, reorder, begin(state, limits, length, rules), rules, length_penalty)


def begin(state: Any, limits: Int[ArrayLike, " batch"], length: int, rules: Rules) -> Search:
    """A search before its first step."""
    beams, n_best = rules.beams, rules.n_best
    if not 1 <= n_best <= beams:
        raise ValueError(f"n_best must be from 1 to the beam width, {beams}, not {n_best}.")
    limits = jnp.minimum(jnp.asarray(limits), length)
    batch = len(limits)
    return Search(
        open=limits > 0,
        number=jnp.zeros(batch, jnp.int32),
        time=jnp.zeros(batch, jnp.int32),
        limits=limits,
        state=state,
        last=jnp.full((batch, beams), rules.start_id, jnp.int32),
        tokens=jnp.zeros((batch, beams, length), jnp.int32),
        log_probabilities=jnp.full((batch, beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
        finished=Hypotheses(
            jnp.zeros((batch, n_best, length), jnp.int32),
            jnp.zeros((batch, n_best), jnp.int32),
            jnp.full((batch, n_best), -jnp.inf, jnp.float32),
        ),
        endings=jnp.zeros(batch, jnp.int32),
    )


def finish(
    step: Step, reorder: Reorder, search: Search, rules: Rules, length_penalty: float | Array
) -> Hypotheses:
    """Advances until no sentence is open."""
    return jax.lax.while_loop(
        lambda search: search.open.any(),
        lambda search: advance(step, reorder, search, rules, length_penalty),
        search,
    ).finished


def advance(
    step: Step, reorder: Reorder, search: Search, rules: Rules, length_penalty: float | Array
) -> Search:
    """One more token for each beam. The outputs of a sentence that is not open stay as they are."""
    beams, end_id, time = rules.beams, rules.end_id, search.time[:, None]
    logits, state = step(search.state, search.last)
    # Twice the beam, so that enough go on even if every beam's best token is the end.
    totals, parents, tokens, if_ended = _best_extensions(logits, search, rules, 2 * beams)

    # An end token counts if it made the beam. At the limit, every beam ends.
    at_limit = time + 1 >= search.limits[:, None]
    ends = jnp.where(at_limit, if_ended, jnp.where(tokens == end_id, totals, -jnp.inf)[:, :beams])
    ended = jnp.where(at_limit, jnp.arange(beams)[None], parents[:, :beams])
    candidates = Hypotheses(
        _select(search.tokens, ended),
        jnp.broadcast_to(time, ends.shape),
        jnp.where(search.open[:, None], ends / (time + 1.0) ** length_penalty, -jnp.inf),
    )
    pool = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, candidates)
    ranking = jax.lax.top_k(pool.scores, rules.n_best)[1]
    finished = Hypotheses(*(_select(x, ranking) for x in pool))

    totals, kept = jax.lax.top_k(jnp.where(tokens == end_id, -jnp.inf, totals), beams)
    parents, tokens = _select(parents, kept), _select(tokens, kept)
    is_now = jnp.arange(search.tokens.shape[2])[None] == time
    history = jnp.where(is_now[:, None], tokens[:, :, None], _select(search.tokens, parents))
    # Log-probabilities only fall, so a beam does best if its next tokens cost nothing. Looking
    # all the way to the limit would find loops, whose mean score beats any real sentence's.
    horizon = jnp.clip(search.limits, 1, search.time + 1 + max(LOOK_AHEAD, 2 * beams))
    reachable = totals[:, 0] / horizon.astype(jnp.float32) ** length_penalty
    endings = search.endings + (ends > -jnp.inf).sum(1)
    done = (finished.scores[:, -1] >= reachable) | at_limit[:, 0]
    if rules.early_stopping or beams == 1:
        done |= endings >= beams
    return search._replace(
        open=search.open & ~done,
        time=search.time + 1,
        state=reorder(state, parents),
        last=tokens,
        tokens=history,
        log_probabilities=totals,
        finished=finished,
        endings=endings,
    )


def greedy_search(step: Step, state: Any, limits: ArrayLike, **options: Any) -> Hypotheses:
    """Takes the likeliest token at each step. The options are `beam_search`'s."""
    return beam_search(step, lambda state, _: state, state, limits, beams=1, **options)


def in_blocks(logits: Array) -> Array:
    """`[..., vocab]` as `[..., blocks, BLOCK]`, with -inf past the last token."""
    *rows, vocab = logits.shape
    ends = [(0, 0)] * len(rows) + [(0, -vocab % BLOCK)]
    return jnp.pad(logits, ends, constant_values=-jnp.inf).reshape(*rows, -1, BLOCK)


def _best_extensions(
    logits: Array, search: Search, rules: Rules, count: int
) -> tuple[Array, Array, Array, Array]:
    """The `count` likeliest allowed extensions (totals, beams, tokens), and each total if it ends.

    They all lie in the `count` blocks with the highest maxima, and finding those is far cheaper
    than a top-k over the whole vocabulary. Bans, too, touch only the blocks that they concern.
    """
    batch, beams, vocab = logits.shape
    blocks = in_blocks(logits.astype(jnp.float32))
    each, maxima = blocks.shape[2], blocks.max(-1)
    highest = maxima.max(-1)
    normaliser = highest + jnp.log(jnp.exp(blocks - highest[:, :, None, None]).sum((2, 3)))
    offsets = search.log_probabilities - normaliser

    ids = np.arange(each * BLOCK).reshape(each, BLOCK)
    never = np.isin(ids, [token for token in rules.banned_ids if token != rules.end_id])
    blank = np.isin(ids, [rules.end_id, *rules.blank_ids])
    is_empty = (search.time == 1)[:, None] & jnp.asarray(blank.ravel())[search.last]

    def allowed(beam: Array, block: Array) -> Array:
        """The logits of a `[batch, n]` choice of blocks, with -inf for banned tokens."""
        is_first = (search.time == 0)[:, None, None]
        banned = jnp.asarray(never)[block] | (is_first & (jnp.asarray(ids)[block] == rules.end_id))
        banned |= _select(is_empty, beam)[:, :, None] & jnp.asarray(blank)[block]
        return jnp.where(banned, -jnp.inf, blocks[jnp.arange(batch)[:, None], beam, block])

    touched = np.flatnonzero((never | blank).any(1))
    pairs = np.repeat(np.arange(beams), len(touched)), np.tile(touched, beams)
    checked = allowed(*(jnp.broadcast_to(x, (batch, len(x))) for x in pairs))
    checked = checked.reshape(batch, beams, len(touched), BLOCK)
    maxima = maxima.at[:, :, touched].set(checked.max(-1))
    end_block, end_place = divmod(rules.end_id, BLOCK)
    if_ended = offsets + checked[:, :, touched.tolist().index(end_block), end_place]

    ranked = (maxima + offsets[:, :, None]).reshape(batch, -1)
    beam, block = jnp.divmod(jax.lax.top_k(ranked, min(count, beams * each))[1], each)
    shortlist = allowed(beam, block) + _select(offsets, beam)[:, :, None]
    totals, index = jax.lax.top_k(shortlist.reshape(batch, -1), count)
    tokens = _select(block, index // BLOCK) * BLOCK + index % BLOCK
    return totals, _select(beam, index // BLOCK), jnp.minimum(tokens, vocab - 1), if_ended


def _select(x: Array, index: Array) -> Array:
    """`x[row, index[row]]` for each row."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, index)
