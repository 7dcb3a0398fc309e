"""The position-wise feed-forward network, plain or gated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.layers import linear
from transformer.params import Params, Specs


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# With the slope read from the output, the input is not kept, and a GPU applies the function
# inside the product that comes before it.
_relu.defjvps(lambda change, y, _: jnp.where(y > 0, change, 0))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def spec(config: ModelConfig) -> Specs:
    """`up` and `down`, and `gate` if the MLP is gated."""
    up = linear.spec(config.width, config.hidden_width, ("width", "mlp"), config.bias)
    down = linear.spec(config.hidden_width, config.width, ("mlp", "width"), config.bias, gain=0.5)
    return {"up": up, "down": down} | ({"gate": up} if config.gated_mlp else {})


def apply(
    params: Params, config: ModelConfig, x: Float[Array, "*batch width"]
) -> Float[Array, "*batch width"]:
    """`down(activation(up(x)))`, or when gated `down(activation(gate(x)) * up(x))`."""
    activation = ACTIVATIONS[config.activation]
    if config.activation != "relu":
        activation = jax.checkpoint(activation)  # Keeps its input, not each value on the way.
    rows = x.reshape(-1, x.shape[-1])
    hidden = linear.apply(params["up"], config, rows)
    if config.gated_mlp:
        hidden *= activation(linear.apply(params["gate"], config, rows))
    else:
        hidden = activation(hidden)
    return linear.apply(params["down"], config, hidden).reshape(x.shape)
