"""The model of "Attention Is All You Need"."""

from typing import NamedTuple

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer.config import ModelConfig
from transformer.layers import embedding, stack
from transformer.models.decoder import decode
from transformer.models.encoder import encode
from transformer.models.output import Output
from transformer.ops.cache import Cache
from transformer.ops.dropout import split
from transformer.params import Params, Specs


def spec(config: ModelConfig) -> Specs:
    """One embedding table for both languages, the `encoder` and the `decoder`."""
    return embedding.spec(config) | {
        "encoder": stack.spec(config, "encoder"),
        "decoder": stack.spec(config, "decoder", cross=True),
    }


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
    """Logits for the token after each of `target_tokens`, which begin with the start token."""
    encoder_key, decoder_key = split(key, 2)
    encoded = encode(
        params, config, source_tokens, source_segments, return_maps=return_maps, key=encoder_key
    )
    memory = stack.Memory(encoded.output, source_segments)
    decoded = decode(
        params,
        config,
        target_tokens,
        target_segments,
        memory=memory,
        return_maps=return_maps,
        key=decoder_key,
    )
    logits = embedding.logits(params, config, decoded.output)
    return Output(logits, decoded.output, encoded.maps | decoded.maps)


class State(NamedTuple):
    """Decoding state: the source once for each sentence, and the target so far for each beam."""

    memory: stack.Memory
    cache: Cache


def start(
    params: Params,
    config: ModelConfig,
    source_tokens: Int[ArrayLike, "batch source"],
    source_segments: Int[ArrayLike, "batch source"] | None,
    length: int,
    beams: int = 1,
) -> State:
    """Encodes one source in each row, and makes room for `length` steps."""
    encoded = encode(params, config, source_tokens, source_segments).output
    memory = stack.remember(params["decoder"], config, stack.Memory(encoded, source_segments))
    return State(memory, stack.empty_cache(config, len(encoded), length, beams))


def step(
    params: Params, config: ModelConfig, state: State, tokens: Int[ArrayLike, "batch beams"]
) -> tuple[Float[Array, "batch beams vocab"], State]:
    """Feeds each beam one token, and returns the logits of the next."""
    hidden, cache, _ = decode(params, config, tokens, memory=state.memory, cache=state.cache)
    assert cache is not None
    return embedding.logits(params, config, hidden), State(state.memory, cache)


def reorder(state: State, parents: Int[Array, "batch beams"]) -> State:
    """Gives each beam the past of its parent."""
    return state._replace(cache=state.cache.reorder(parents))


def length_needed(state: State) -> Int[Array, " batch"]:
    """The least `length` of `start` that would hold each row, with room for one more step."""
    return state.cache.length_needed()
