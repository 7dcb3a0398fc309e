"""Recurrent sequence-to-sequence models: what the Transformer replaced.

The encoder reads in both directions, and its final states start the decoder. The decoder's first
layer asks for a context, which the layers above it and the output read. With attention that is a
weighted mean of the source; without, it is the summary of the final states, the same at every step.
No layer waits on its own context, so attention stays out of the loop over tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer import sharding
from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.layers import alignment, embedding, linear, norm, recurrence
from transformer.layers.attention import Maps
from transformer.models.output import Output
from transformer.ops.dropout import dropout, split
from transformer.ops.masks import segment_mask
from transformer.ops.precision import einsum
from transformer.params import Params, Specs


class Memory(NamedTuple):
    """What the decoder knows of the source. Without attention, that is the summary alone."""

    summary: Float[Array, "batch #target width"]
    keys: Array | None = None
    values: Array | None = None
    visible: Array | None = None


class State(NamedTuple):
    """Decoding state: the source once for each sentence, and each layer's carry for each beam."""

    memory: Memory
    carries: tuple[recurrence.Carry, ...]


def spec(config: ModelConfig) -> Specs:
    """One embedding table for both languages, the `encoder` and the `decoder`."""
    if not (config.encoder_layers and config.decoder_layers):
        raise UserError("A recurrent model needs at least one encoder and one decoder layer.")
    if config.encoder_attention or config.decoder_attention or config.cross_attention:
        raise UserError("A recurrent model takes no attention but model.recurrent_attention.")
    width, scale = config.width, norm.spec(config)
    one, two = (linear.spec(n * width, width, ("width", "hidden"), bias=True) for n in (1, 2))
    cell, wide_cell = recurrence.spec(config, width), recurrence.spec(config, 2 * width)
    both_ways = {"norm": scale, "forward": cell, "backward": cell}
    encoder = {"layers": {str(n): both_ways for n in range(config.encoder_layers)}}
    decoder = {
        "summary": two,
        "layers": {
            str(n): {"norm": scale, "initial": one, "forward": wide_cell if n else cell}
            for n in range(config.decoder_layers)
        },
        "readout": two,
        "output_norm": scale,
    }
    if config.recurrent_attention != "none":
        encoder["output_norm"] = scale
        decoder["cross"] = alignment.spec(config)
    return embedding.spec(config) | {"encoder": encoder, "decoder": decoder}


def apply(
    params: Params,
    config: ModelConfig,
    source_tokens: Int[ArrayLike, "batch source"],
    target_tokens: Int[ArrayLike, "batch target"],
    source_segments: Int[ArrayLike, "batch source"] | None = None,
    target_segments: Int[ArrayLike, "batch target"] | None = None,
    *,
    return_maps: bool = False,
    key: Array | None = None,
) -> Output:
    """Logits for the token after each of `target_tokens`, which begin with the start token.

    The decoder reads the true tokens and not its own guesses, which is teacher forcing.
    """
    encoder_key, decoder_key = split(key, 2)
    targets = _segments(target_tokens, target_segments)
    paired = None if target_segments is None else targets
    memory = _encode(params, config, source_tokens, source_segments, paired, encoder_key)

    def recur(_: int, layer: Params, x: Array) -> Array:
        initial = _initial(layer, config, memory, x.shape[1])
        return _recur(config)(layer["forward"], config, x, _edges(targets), initial)

    hidden, maps = _decode(params, config, target_tokens, memory, recur, decoder_key)
    shown = {"cross": jax.tree.map(lambda x: x[None], maps)} if return_maps and maps else {}
    return Output(embedding.logits(params, config, hidden), hidden, shown)


def start(
    params: Params,
    config: ModelConfig,
    source_tokens: Int[ArrayLike, "batch source"],
    source_segments: Int[ArrayLike, "batch source"] | None,
    length: int,
    beams: int = 1,
) -> State:
    """Encodes one source in each row. The state has one size, whatever the `length`."""
    memory = _encode(params, config, source_tokens, source_segments)
    layers = (params["decoder"]["layers"][str(n)] for n in range(config.decoder_layers))
    hidden = (_initial(layer, config, memory, beams) for layer in layers)
    return State(memory, tuple(recurrence.carry_of(config, x) for x in hidden))


def step(
    params: Params, config: ModelConfig, state: State, tokens: Int[ArrayLike, "batch beams"]
) -> tuple[Float[Array, "batch beams vocab"], State]:
    """Feeds each beam one token, and returns the logits of the next."""
    carries = list(state.carries)

    def recur(n: int, layer: Params, x: Array) -> Array:
        carries[n], output = recurrence.step(layer["forward"], config, carries[n], x)
        return output

    hidden, _ = _decode(params, config, tokens, state.memory, recur)
    return embedding.logits(params, config, hidden), State(state.memory, tuple(carries))


def reorder(state: State, parents: Int[Array, "batch beams"]) -> State:
    """Gives each beam the past of its parent."""
    inherit = functools.partial(jnp.take_along_axis, indices=parents[:, :, None], axis=1)
    return state._replace(carries=jax.tree.map(inherit, state.carries))


def length_needed(state: State) -> Int[Array, " batch"]:
    """Zeros, because the state does not grow."""
    return jnp.zeros(len(state.memory.summary), jnp.int32)


def _encode(
    params: Params,
    config: ModelConfig,
    tokens: ArrayLike,
    segment_ids: ArrayLike | None,
    targets: Array | None = None,
    key: Array | None = None,
) -> Memory:
    """The memory for each of the `targets`, or without them for the one source in each row."""
    encoder, sources = params["encoder"], _segments(tokens, segment_ids)
    firsts, lasts = _edges(sources), _edges(sources[:, ::-1])[:, ::-1]
    key, *keys = split(key, 1 + config.encoder_layers)
    x = dropout(embedding.apply(params, config, tokens), config.dropout, key)
    for n, key in enumerate(keys):
        layer = encoder["layers"][str(n)]
        read = sharding.constrain(norm.apply(layer["norm"], config, x), "batch")
        forward = _recur(config)(layer["forward"], config, read, firsts)
        backward = _recur(config, reverse=True)(layer["backward"], config, read, lasts)
        x += dropout(forward + backward, config.dropout, key)

    if targets is None or segment_ids is None:
        visible = sources[:, None] != 0
    else:
        visible = segment_mask(targets, sources).dense(targets.shape[1], sources.shape[1])
    finals = [
        einsum("bts,bsd->btd", (visible & ends[:, None]).astype(jnp.float32), states)
        for states, ends in ((forward, lasts), (backward, firsts))
    ]
    decoder = params["decoder"]
    summary = linear.apply(decoder["summary"], config, jnp.concatenate(finals, axis=-1))
    if config.recurrent_attention == "none":
        return Memory(summary)
    values = norm.apply(encoder["output_norm"], config, x)
    return Memory(summary, alignment.remember(decoder["cross"], config, values), values, visible)


def _decode(
    params: Params,
    config: ModelConfig,
    tokens: ArrayLike,
    memory: Memory,
    recur: Callable[[int, Params, Array], Array],
    key: Array | None = None,
) -> tuple[Array, Maps | None]:
    """The decoder around its cells, which `recur` runs along a row or for one step of each beam."""
    decoder, keys = params["decoder"], split(key, 4 + config.decoder_layers)

    def drop(x: Array) -> Array:
        return sharding.constrain(dropout(x, config.dropout, keys.pop()), "batch")

    x, maps = drop(embedding.apply(params, config, tokens)), None
    context: list[Array] = []
    for n in range(config.decoder_layers):
        layer = decoder["layers"][str(n)]
        read = norm.apply(layer["norm"], config, x)
        x += drop(recur(n, layer, jnp.concatenate([read, *context], axis=-1)))
        if n == 0:
            found, maps = _context(decoder, config, x, memory, keys.pop())
            context = [drop(found)]
    x = jnp.tanh(linear.apply(decoder["readout"], config, jnp.concatenate([x, *context], axis=-1)))
    return norm.apply(decoder["output_norm"], config, drop(x)), maps


def _context(
    decoder: Params, config: ModelConfig, x: Array, memory: Memory, key: Array | None
) -> tuple[Array, Maps | None]:
    summary, keys, values, visible = memory
    if keys is None or values is None or visible is None:
        return jnp.broadcast_to(summary, x.shape), None
    visible = jnp.broadcast_to(visible, (*x.shape[:2], keys.shape[1]))
    return alignment.apply(decoder["cross"], config, x, keys, values, visible, key)


def _initial(layer: Params, config: ModelConfig, memory: Memory, count: int) -> Array:
    """A decoder layer's first hidden state, for each of `count` tokens or beams."""
    hidden = jnp.tanh(linear.apply(layer["initial"], config, memory.summary).astype(jnp.float32))
    return jnp.broadcast_to(hidden, (len(hidden), count, config.width))


def _recur(config: ModelConfig, reverse: bool = False) -> Any:
    run = functools.partial(recurrence.apply, reverse=reverse)
    return jax.checkpoint(run) if config.remat else run


def _segments(tokens: ArrayLike, segment_ids: ArrayLike | None) -> Array:
    return jnp.ones_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)


def _edges(segments: Array) -> Array:
    """True at the first token of each segment."""
    return jnp.diff(segments, axis=1, prepend=-1) != 0
