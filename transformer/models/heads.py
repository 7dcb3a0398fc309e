"""What sits on an encoder: pooling, a classifier, or the masked-word predictor."""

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
) -> Float[Array, "batch width"]:
    """One vector for each row, from its real tokens. A row of padding gives a finite one."""
    real = (
        jnp.ones(hidden.shape[:2], bool) if segment_ids is None else jnp.not_equal(segment_ids, 0)
    )
    real = real[:, :, None]
    if config.pooling == "first":
        return hidden[:, 0]
    if config.pooling == "max":
        return jnp.where(real.any(1), jnp.where(real, hidden, -jnp.inf).max(1), 0)
    return jnp.where(real, hidden, 0).sum(1) / jnp.maximum(real.sum(1), 1)


def apply(
    params: Params,
    config: ModelConfig,
    encoded: stack.Stacked,
    segment_ids: ArrayLike | None = None,
    key: Array | None = None,
) -> Output:
    """The model's output, given its encoder's."""
    hidden, logits = encoded.output, None
    pooled = pool(config, hidden, segment_ids)
    if config.head == "classifier":
        features = pooled
        if config.pooler:
            features = jnp.tanh(linear.apply(params["pooler"], config, features))
        features = dropout(features, config.dropout, key)
        logits = linear.apply(params["classifier"], config, features).astype(jnp.float32)
    if config.head == "masked_words":
        hidden = linear.apply(params["transform"], config, hidden)
        hidden = mlp.ACTIVATIONS[config.activation](hidden)
        hidden = norm.apply(params["transform_norm"], config, hidden)
        logits = embedding.logits(params, config, hidden)
    if config.unit_vectors:
        pooled /= jnp.sqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))
    return Output(logits, hidden, encoded.maps, pooled)
