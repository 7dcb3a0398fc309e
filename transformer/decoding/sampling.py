"""Sampling, token by token. A temperature of 0 is greedy decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.beam import BLOCK, Step, in_blocks

NO_TOKEN = -1
"""What is chosen from logits that are not finite. It ends its row."""


class Sampling(NamedTuple):
    """How a token is chosen. These are traced values, so changing one compiles nothing."""

    temperature: ArrayLike = 1.0
    """Divides the logits. 0 takes the likeliest token."""
    top_k: ArrayLike = 0
    """Keeps the likeliest `top_k` tokens, and any that tie with them. 0 keeps all."""
    top_p: ArrayLike = 1.0
    """Of those, keeps the fewest whose probabilities add up to this."""
    repetition_penalty: ArrayLike = 1.0
    """For tokens that the row holds, divides a positive logit and multiplies a negative one."""


class Sequences(NamedTuple):
    """Rows being written. Each holds at least one token, and has room after its last."""

    tokens: Int[ArrayLike, "batch room"]
    lengths: Int[ArrayLike, " batch"]
    ended: Bool[ArrayLike, " batch"]
    """The row's last token is a stop id. A row that is short of its limit and not ended is open."""


def sample(
    step: Step,
    state: Any,
    sequences: Sequences,
    limits: Int[ArrayLike, " batch"],
    keys: Array,
    sampling: Sampling = Sampling(),  # noqa: B008 (it is immutable)
    *,
    stop_ids: Sequence[int] = (),
    steps: ArrayLike | None = None,
) -> tuple[Sequences, Any]:
    """Extends each row until it ends, or until its length reaches its limit or its room.

    `state` has read all of each row but its last token, and `step` takes `[batch, 1]` tokens. A
    draw depends on the row's own key and place, and never on the other rows. With `steps`, the
    loop pauses after that many, and a call with its results goes on exactly as if it had not. The
    state of a row that is no longer open is good up to that row's length only.
    """
    tokens, lengths, ended = map(jnp.asarray, sequences)
    batch, room = tokens.shape
    limits = jnp.minimum(jnp.asarray(limits), room)
    rows, stops = jnp.arange(batch), jnp.array([NO_TOKEN, *stop_ids])

    def is_open(rows: Sequences) -> Array:
        return ~jnp.asarray(rows.ended) & (rows.lengths < limits)

    def advance(carried: Any) -> Any:
        count, so_far, state = carried
        tokens, lengths, ended = so_far
        logits, state = step(state, tokens[rows, jnp.maximum(lengths - 1, 0)][:, None])
        logits = logits[:, 0].astype(jnp.float32)
        logits = _penalise(logits, tokens, lengths, sampling.repetition_penalty)
        chosen = choose(logits, jax.vmap(jax.random.fold_in)(keys, lengths), sampling)
        grows = is_open(so_far)
        tokens = tokens.at[rows, jnp.where(grows, lengths, room)].set(chosen, mode="drop")
        ended |= grows & (chosen[:, None] == stops[None]).any(1)
        return count + 1, Sequences(tokens, lengths + grows, ended), state

    def unfinished(carried: Any) -> Array:
        return (carried[0] < (room if steps is None else steps)) & is_open(carried[1]).any()

    first = jnp.int32(0), Sequences(tokens, lengths, ended), state
    return jax.lax.while_loop(unfinished, advance, first)[1:]


def choose(
    logits: Float[Array, "batch vocab"], keys: Array, sampling: Sampling
) -> Int[Array, " batch"]:
    """A token for each row: temperature, then top-k, then top-p, then a draw with the row's key."""
    temperature, top_k, top_p = map(jnp.asarray, sampling[:3])
    highest = logits.max(1, keepdims=True)

    def draw() -> Array:
        scaled = (logits - highest) / temperature
        scaled = jax.lax.cond(
            top_k > 0, lambda x: _keep_top(x, jnp.ones_like(x), top_k), lambda x: x, scaled
        )
        scaled = jax.lax.cond(
            top_p < 1, lambda x: _keep_top(x, jax.nn.softmax(x), top_p), lambda x: x, scaled
        )
        noise = jax.vmap(lambda key: jax.random.gumbel(key, scaled.shape[1:], scaled.dtype))(keys)
        return _argmax(scaled + noise)

    chosen = jax.lax.cond(temperature > 0, draw, lambda: _argmax(logits))
    broken = ~jnp.isfinite(highest[:, 0]) | jnp.isnan(logits).any(1)
    return jnp.where(broken, NO_TOKEN, chosen)


def _argmax(x: Array) -> Array:
    """`x.argmax(1)`, by way of the best block, since a CPU's `max` is far faster."""
    blocks = in_blocks(x)
    best = blocks.max(2).argmax(1)
    return best * BLOCK + blocks[jnp.arange(len(x)), best].argmax(1)


def _penalise(logits: Array, tokens: Array, lengths: Array, penalty: ArrayLike) -> Array:
    def lowered() -> Array:
        rows = jnp.arange(len(tokens))[:, None]
        held = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
        seen = jnp.zeros(logits.shape, bool).at[rows, tokens].max(held, mode="drop")
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    return jax.lax.cond(jnp.asarray(penalty) != 1, lowered, lambda: logits)


def _keep_top(logits: Array, weights: Array, total: Array) -> Array:
    """Hides all but the fewest highest logits whose weights reach `total`. The highest is 0.

    The cut is found one bit at a time, which costs 31 sums where a sort would cost far more. It
    works because floats of one sign are in the order of their bits.
    """
    depths = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(done: Array, cut: Array) -> Array:
        deeper = cut | (1 << (30 - done))
        above = jnp.where(depths < deeper, weights, 0).sum(1, keepdims=True)
        return jnp.where(above < total, deeper, cut)

    cut = jax.lax.fori_loop(0, 31, refine, jnp.zeros((len(logits), 1), jnp.int32))
    return jnp.where(depths <= cut, logits, -jnp.inf)
