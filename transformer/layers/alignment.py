"""A recurrent decoder's one head of attention: additive (Bahdanau's), or a scaled dot product."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.config import ModelConfig
from transformer.layers import linear
from transformer.layers.attention import Maps
from transformer.ops.attention import masked_softmax
from transformer.ops.dropout import dropout
from transformer.ops.precision import einsum
from transformer.params import Normal, Params, Spec, Specs

QUERIES_AT_ONCE = 16


def spec(config: ModelConfig) -> Specs:
    """The `query` and `key` projections, and the vector that gives an additive `score`."""
    square = linear.spec(config.width, config.width, ("width", "hidden"), bias=False)
    specs: Specs = {"query": square, "key": square}
    if config.recurrent_attention == "additive":
        specs["score"] = Spec((config.width,), initializer=Normal(config.width**-0.5))
    return specs


def remember(params: Params, config: ModelConfig, values: Array) -> Array:
    """The keys, which decoding needs only once for each sentence."""
    return linear.apply(params["key"], config, values)


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "batch target width"],
    keys: Float[Array, "batch source width"],
    values: Float[Array, "batch source width"],
    visible: Bool[Array, "batch #target source"],
    key: Array | None = None,
) -> tuple[Float[Array, "batch target width"], Maps]:
    """The weighted mean of the values for each of `x`, and the maps of a layer with one head."""
    queries = linear.apply(params["query"], config, x)
    additive = config.recurrent_attention == "additive"
    if additive:
        scores = _additive_scores(params["score"], queries, keys)
    else:
        scores = einsum("btd,bsd->bts", queries, keys, jnp.float32) * config.width**-0.5
    weights = masked_softmax(scores, visible)
    context = einsum("bts,bsd->btd", dropout(weights, config.attention_dropout, key), values)
    maps = Maps(weights[:, None], visible, values=values[:, :, None], scores=scores[:, None])
    if not additive:
        maps = maps.replace(queries=queries[:, :, None], keys=keys[:, :, None])
    return context, maps


def _additive_scores(vector: Array, queries: Array, keys: Array) -> Array:
    """`vector · tanh(query + key)`, without ever holding a vector for every pair."""

    @jax.checkpoint
    def of_query(query: Array) -> Array:
        return (jnp.tanh(query[:, None].astype(jnp.float32) + keys) * vector[None, None]).sum(-1)

    return jax.lax.map(of_query, queries.swapaxes(0, 1), batch_size=QUERIES_AT_ONCE).swapaxes(0, 1)
