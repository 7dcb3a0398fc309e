"""What sits on an encoder: pooling, a classifier, or the masked-word predictor."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer.config import ModelConfig
from transformer.layers import embedding, linear, mlp, norm, stack
from transformer.models.output import Output
from transformer.ops.dropout import dropout
from transformer.params import Params, Spec, Specs


def spec(config: ModelConfig) -> Specs:
    """The parameters of `config.head`, and the `pooler` if there is one."""
    square = linear.spec(config.width, config.width, ("width", "hidden"), bias=True)
    specs = {"pooler": square} if config.pooler else {}
    if config.head == "classifier":
        specs["classifier"] = linear.spec(config.width, config.classes, ("width", None), True, 0.2)
    if config.head == "masked_words":
        specs["transform"] = square
        specs["transform_norm"] = norm.spec(config)
        untied = embedding.spec(config).get("output", {})
        specs["output"] = untied | {"bias": Spec((config.vocab_size,))}
    return specs


def pool(
    config: ModelConfig,
    hidden: Float[Array, "batch length width"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    places: Int[ArrayLike, "batch places"] | None = None,
) -> Float[Array, "batch ... width"]:
    """One vector for each row, from its real tokens. A row of padding gives a finite one.

    With `places`, there is one for each packed sequence that starts at one of them.
    """
    if config.pooling == "first":
        return hidden[:, 0] if places is None else _at(hidden, places)
    ids = jnp.ones(hidden.shape[:2], int) if segment_ids is None else jnp.asarray(segment_ids)
    members = ids[:, None, :] != 0
    if places is not None:
        members &= ids[:, None, :] == _at(ids[:, :, None], places)
    sizes = members.sum(2, keepdims=True)
    if config.pooling == "max":
        pooled = jnp.where(members[..., None], hidden[:, None], -jnp.inf).max(2)
    else:
        sums = jnp.matmul(members.astype(hidden.dtype), hidden, precision=jax.lax.Precision.HIGHEST)
        pooled = sums / jnp.maximum(sizes, 1)
    pooled = jnp.where(sizes > 0, pooled, 0)
    return pooled[:, 0] if places is None else pooled


def apply(
    params: Params,
    config: ModelConfig,
    encoded: stack.Stacked,
    segment_ids: ArrayLike | None = None,
    key: Array | None = None,
    places: ArrayLike | None = None,
) -> Output:
    """The model's output, given its encoder's."""
    hidden, logits = encoded.output.astype(jnp.float32), None
    pooled = pool(config, hidden, segment_ids, None if config.head == "masked_words" else places)
    if config.head == "classifier":
        features = pooled
        if config.pooler:
            features = jnp.tanh(linear.apply(params["pooler"], config, features))
        features = dropout(features, config.dropout, key)
        logits = linear.apply(params["classifier"], config, features).astype(jnp.float32)
    if config.head == "masked_words":
        hidden = hidden if places is None else _at(hidden, places)
        hidden = linear.apply(params["transform"], config, hidden)
        hidden = mlp.ACTIVATIONS[config.activation](hidden)
        hidden = norm.apply(params["transform_norm"], config, hidden)
        logits = embedding.logits(params, config, hidden)
    if config.unit_vectors:
        pooled /= jnp.sqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))
    return Output(logits, hidden, encoded.maps, pooled)


def _at(x: Array, places: ArrayLike) -> Array:
    return jnp.take_along_axis(x, jnp.asarray(places)[:, :, None], axis=1)
