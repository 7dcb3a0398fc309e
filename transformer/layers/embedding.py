"""From token ids to vectors, and from vectors back to logits."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.layers import linear
from transformer.ops.lookup import take_rows
from transformer.params import Normal, Params, Spec, Specs


def spec(config: ModelConfig, output: bool = True) -> Specs:
    """The `embedding` table, and beside it an `output` layer if that is wanted and not tied."""
    if not config.vocab_size:
        raise UserError("This model needs a vocabulary: set vocab_size in its ModelConfig.")
    specs = {"embedding": table_spec(config, config.vocab_size, "vocab")}
    if output and not config.tie_embeddings:
        specs["output"] = linear.spec(config.width, config.vocab_size, ("width", "vocab"), False)
    return specs


def table_spec(config: ModelConfig, rows: int, axis: str | None = None) -> Specs:
    """A table of `rows` vectors."""
    deviation = config.width**-0.5 if config.scale_embeddings else 0.02
    return {"weight": Spec((rows, config.width), (axis, "width"), Normal(deviation))}


def apply(
    params: Params, config: ModelConfig, tokens: Int[ArrayLike, "*shape"]
) -> Float[Array, "*shape width"]:
    """Each token's float32 vector."""
    vectors = take_rows(params["embedding"]["weight"], tokens, "Token id").astype(jnp.float32)
    return vectors * config.width**0.5 if config.scale_embeddings else vectors


def output_params(params: Params) -> Params:
    """The part of a model's parameters that `logits` reads."""
    tied = "weight" not in params.get("output", {})
    return {name: params[name] for name in ["output"] + ["embedding"] * tied if name in params}


def logits(
    params: Params, config: ModelConfig, hidden: Float[Array, "*shape width"], wide: bool = False
) -> Float[Array, "*shape vocab"]:
    """A score for each token of the vocabulary. `wide` ones are float32 in any precision."""
    if config.scale_outputs:
        hidden *= config.width**-0.5
    if not config.tie_embeddings:
        return linear.apply(params["output"], config, hidden, wide=wide)
    return linear.apply(params["embedding"] | params.get("output", {}), config, hidden, True, wide)
