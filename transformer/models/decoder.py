"""The decoder alone: GPT and Llama."""

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer.config import ModelConfig
from transformer.layers import embedding, stack
from transformer.models.output import Output
from transformer.ops.cache import Cache
from transformer.params import Params, Specs


def spec(config: ModelConfig) -> Specs:
    """The embedding table and the `decoder`."""
    return embedding.spec(config) | {"decoder": stack.spec(config, "decoder")}


def decode(
    params: Params,
    config: ModelConfig,
    tokens: Int[ArrayLike, "batch length"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    *,
    memory: stack.Memory | None = None,
    cache: Cache | None = None,
    return_maps: bool = False,
    key: Array | None = None,
) -> stack.Stacked:
    """Embeds tokens and runs the decoder stack. With a `cache`, they continue what it holds."""
    return stack.apply(
        params["decoder"],
        config,
        embedding.apply(params, config, tokens),
        segment_ids,
        role="decoder",
        memory=memory,
        cache=cache,
        return_maps=return_maps,
        key=key,
    )


def apply(
    params: Params,
    config: ModelConfig,
    tokens: Int[ArrayLike, "batch length"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    *,
    return_maps: bool = False,
    key: Array | None = None,
) -> Output:
    """Logits for the token after each of `tokens`."""
    hidden, _, maps = decode(params, config, tokens, segment_ids, return_maps=return_maps, key=key)
    return Output(embedding.logits(params, config, hidden), hidden, maps)


def step(
    params: Params, config: ModelConfig, state: Cache, tokens: Int[ArrayLike, "batch length"]
) -> tuple[Float[Array, "batch length vocab"], Cache]:
    """Feeds tokens to a cache from `stack.empty_cache`, and returns the logits of the next."""
    hidden, cache, _ = decode(params, config, tokens, cache=state)
    assert cache is not None
    # GPT-2's logits lie near -100, where bfloat16 moves in steps of a half.
    return embedding.logits(params, config, hidden, wide=True), cache
