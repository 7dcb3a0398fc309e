"""Two attentions as a user would write them: outside the package, from its public names."""

from dataclasses import dataclass

import jax.numpy as jnp

import transformer

WINDOW = 2


def sliding_window(queries, keys, values, mask, **options):
    """Each query sees only the keys within `WINDOW` positions of its own."""
    near = jnp.abs(mask.distances()) <= WINDOW
    return transformer.attention(queries, keys, values, mask & near, **options)


@dataclass(frozen=True)
class LearnedBias:
    """Adds to each score a learned number for its head and distance."""

    reach: int = 3

    def spec(self, config):
        return {"table": transformer.Spec((2 * self.reach + 1, config.heads))}

    def apply(self, params, config, queries, keys, values, mask, bias=0, **options):
        index = jnp.clip(mask.distances(), -self.reach, self.reach) + self.reach
        learned = jnp.moveaxis(jnp.asarray(params["table"])[index], -1, -3)
        return transformer.attention(queries, keys, values, mask, bias=bias + learned, **options)


def everywhere(own):
    """The config keys that put `own` in the encoder, the decoder and cross-attention."""
    return dict.fromkeys(["encoder_attention", "decoder_attention", "cross_attention"], own)
