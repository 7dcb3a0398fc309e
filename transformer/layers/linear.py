"""The one product with a weight."""

import jax
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.ops.precision import matmul
from transformer.params import Normal, Params, Spec, Specs


def spec(
    inputs: int, outputs: int, axes: tuple[str | None, str | None], bias: bool, gain: float = 1.0
) -> Specs:
    """A weight of `[inputs, outputs]` that starts by scaling its input's variance by `gain`²."""
    weight = Spec((inputs, outputs), axes, Normal(gain * inputs**-0.5))
    return {"weight": weight, "bias": Spec((outputs,))} if bias else {"weight": weight}


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "*batch inputs"],
    transposed: bool = False,
    wide: bool = False,
) -> Float[Array, "*batch outputs"]:
    """`x @ weight + bias`, in the model's precision. A `wide` result is not rounded to it."""
    y = matmul(x, params["weight"], config.precision, transposed, wide)
    if "bias" in params:
        y += jax.lax.broadcast_to_rank(params["bias"].astype(y.dtype), y.ndim)
    return y
