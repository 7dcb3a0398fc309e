"""Whole models. A family is a module, or any object, with `spec` and `apply`.

One that translates also has `start`, `step` and `reorder`, which are all that search knows of it.
"""

from typing import Any

import jax

from transformer.config import ModelConfig
from transformer.errors import look_up
from transformer.models import decoder, encoder, encoder_decoder, recurrent, vision
from transformer.models.output import Output
from transformer.params import Params, Specs, initialize

FAMILIES: dict[str, Any] = {
    "encoder_decoder": encoder_decoder,
    "decoder": decoder,
    "encoder": encoder,
    "vision": vision,
    "recurrent": recurrent,
}


def family(config: ModelConfig) -> Any:
    """The family that `config.family` names or holds."""
    return look_up(FAMILIES, config.family, "model.family")


def spec(config: ModelConfig) -> Specs:
    """The shape, axes and initialiser of each parameter."""
    return family(config).spec(config)


@jax.jit
def init(config: ModelConfig, key: jax.Array) -> Params:
    """Fresh float32 parameters, as a nested dict."""
    return initialize(spec(config), key)


def apply(params: Params, config: ModelConfig, *inputs: Any, **options: Any) -> Output:
    """The forward pass. Its inputs are those of the family's own `apply`.

    Pass `key=` for dropout, and `return_maps=True` for the attention weights.
    """
    return family(config).apply(params, config, *inputs, **options)
