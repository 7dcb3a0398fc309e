"""The encoder alone: BERT."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from transformer.config import ModelConfig
from transformer.layers import embedding, stack
from transformer.models import heads
from transformer.models.output import Output
from transformer.ops.dropout import split
from transformer.ops.lookup import take_rows
from transformer.params import Params, Specs


def spec(config: ModelConfig) -> Specs:
    """The embedding table, `token_types` if any, the `encoder` and its head."""
    specs = embedding.spec(config, output=False) | {"encoder": stack.spec(config, "encoder")}
    if config.token_types:
        specs["token_types"] = embedding.table_spec(config, config.token_types)
    return specs | heads.spec(config)


def encode(
    params: Params,
    config: ModelConfig,
    tokens: Int[ArrayLike, "batch length"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    token_types: Int[ArrayLike, "batch length"] | None = None,
    *,
    return_maps: bool = False,
    key: Array | None = None,
) -> stack.Stacked:
    """Embeds tokens and runs the encoder stack."""
    x = embedding.apply(params, config, tokens)
    if "token_types" in params:
        types = jnp.zeros(x.shape[:2], jnp.int32) if token_types is None else token_types
        x += take_rows(params["token_types"]["weight"], types, "Token type")
    return stack.apply(
        params["encoder"], config, x, segment_ids, role="encoder", return_maps=return_maps, key=key
    )


def apply(
    params: Params,
    config: ModelConfig,
    tokens: Int[ArrayLike, "batch length"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    token_types: Int[ArrayLike, "batch length"] | None = None,
    *,
    places: Int[ArrayLike, "batch places"] | None = None,
    return_maps: bool = False,
    key: Array | None = None,
) -> Output:
    """Vectors for each token and each row, and the logits of `config.head`.

    With `places`, the head answers for these columns only: for the masked word at each, or for
    the packed sequence that starts there.
    """
    encoder_key, head_key = split(key, 2)
    encoded = encode(
        params, config, tokens, segment_ids, token_types, return_maps=return_maps, key=encoder_key
    )
    return heads.apply(params, config, encoded, segment_ids, head_key, places)
