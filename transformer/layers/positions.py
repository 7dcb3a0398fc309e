"""Position encodings. One acts on the embeddings, on queries and keys, or on the scores."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from transformer.config import ModelConfig
from transformer.errors import UserError, look_up
from transformer.layers import embedding
from transformer.ops.lookup import take_rows
from transformer.ops.positions import relative_buckets, rotary_positions, sinusoidal_positions
from transformer.params import Normal, Params, Spec, Specs


@dataclass(frozen=True)
class PositionEncoding:
    """Encodes nothing. Subclass it, and override the places where yours acts."""

    def spec(self, config: ModelConfig) -> Specs:
        """Parameters, of which each stack has its own set."""
        return {}

    def embed(self, params: Params, config: ModelConfig, x: Array, positions: Array) -> Array:
        """Changes a stack's input, `[batch, length, width]`."""
        return x

    def rotate(self, config: ModelConfig, x: Array, positions: Array) -> Array:
        """Changes self-attention's queries or keys, `[batch, length, heads, size]`."""
        return x

    def bias(
        self, params: Params, config: ModelConfig, distances: Array, causal: bool
    ) -> Array | None:
        """Scores to add, `[batch, heads, queries, keys]`, given key-minus-query distances."""
        return None


class Sinusoidal(PositionEncoding):
    """Adds fixed waves to the embeddings."""

    def embed(self, params: Params, config: ModelConfig, x: Array, positions: Array) -> Array:
        return x + sinusoidal_positions(positions, config.width)


class Learned(PositionEncoding):
    """Adds a learned vector for each of `max_length` positions."""

    def spec(self, config: ModelConfig) -> Specs:
        return embedding.table_spec(config, config.max_length)

    def embed(self, params: Params, config: ModelConfig, x: Array, positions: Array) -> Array:
        return x + take_rows(params["weight"], positions, "Position")


class Rotary(PositionEncoding):
    """Turns queries and keys, so that their product depends on their distance."""

    def rotate(self, config: ModelConfig, x: Array, positions: Array) -> Array:
        return rotary_positions(x, positions, config.rotary_base, config.rotary_scaling)


class Relative(PositionEncoding):
    """T5's learned bias for each head and bucket of distance, shared by a stack's layers."""

    def spec(self, config: ModelConfig) -> Specs:
        return {"weight": Spec((config.relative_buckets, config.heads), (), Normal(0.02))}

    def bias(self, params: Params, config: ModelConfig, distances: Array, causal: bool) -> Array:
        buckets = relative_buckets(
            distances, config.relative_buckets, config.relative_max_distance, causal
        )
        return jnp.moveaxis(jnp.asarray(params["weight"])[buckets], -1, -3)


POSITIONS: dict[str, PositionEncoding] = {
    "none": PositionEncoding(),
    "sinusoidal": Sinusoidal(),
    "learned": Learned(),
    "rotary": Rotary(),
    "relative": Relative(),
}


def encoding(config: ModelConfig) -> PositionEncoding:
    """The encoding that `config.positions` names or holds."""
    try:
        return look_up(POSITIONS, config.positions, "model.positions")
    except UserError as error:
        raise UserError(f"{error} Enter one of your own in transformer.POSITIONS first.") from None
