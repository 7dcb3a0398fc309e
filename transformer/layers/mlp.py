"""The position-wise feed-forward network, plain or gated."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.layers import linear
from transformer.params import Params, Specs

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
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
    hidden = linear.apply(params["up"], config, x)
    if config.gated_mlp:
        hidden *= activation(linear.apply(params["gate"], config, x))
    else:
        hidden = activation(hidden)
    return linear.apply(params["down"], config, hidden)
