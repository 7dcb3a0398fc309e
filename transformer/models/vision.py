"""The Vision Transformer: an image's patches are the encoder's tokens."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.layers import embedding, linear, stack
from transformer.models import heads
from transformer.models.output import Output
from transformer.ops.dropout import split
from transformer.params import Params, Specs


def spec(config: ModelConfig) -> Specs:
    """The projection of `patches`, the `class_token`, the `encoder` and its head."""
    pixels = config.patch_size**2 * config.channels
    return heads.spec(config) | {
        "patches": linear.spec(pixels, config.width, (None, "width"), bias=True),
        "class_token": embedding.table_spec(config, 1),
        "encoder": stack.spec(config, "encoder"),
    }


def patches(
    images: Float[ArrayLike, "batch height width channels"], size: int
) -> Float[Array, "batch patches pixels"]:
    """Square patches in reading order, each flattened by row, then column, then channel."""
    images = jnp.asarray(images)
    batch, height, width, channels = images.shape
    grid = images.reshape(batch, height // size, size, width // size, size * channels)
    return grid.swapaxes(2, 3).reshape(batch, -1, size * size * channels)


def apply(
    params: Params,
    config: ModelConfig,
    images: Float[ArrayLike, "batch side side channels"],
    *,
    return_maps: bool = False,
    key: Array | None = None,
) -> Output:
    """Logits of normalised images. Token 0 is the class token, and the patches follow."""
    encoder_key, head_key = split(key, 2)
    x = linear.apply(params["patches"], config, patches(images, config.patch_size))
    first = jnp.broadcast_to(params["class_token"]["weight"], (len(x), 1, config.width))
    x = jnp.concatenate([first, x], axis=1, dtype=jnp.float32)
    encoded = stack.apply(
        params["encoder"], config, x, role="encoder", return_maps=return_maps, key=encoder_key
    )
    return heads.apply(params, config, encoded, key=head_key)
