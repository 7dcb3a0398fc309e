"""A model's weights in the type that its precision multiplies them in."""

from typing import Any

import jax

from transformer import models, sharding
from transformer.config import ModelConfig
from transformer.config.model import NARROW
from transformer.errors import UserError
from transformer.ops.narrow import narrow
from transformer.params import Params, Spec

_READ_AS_ARRAYS = {"own", "positions"}
"""Parameters under these names may be read by a user's code, which expects plain arrays."""


def narrow_weights(params: Params, config: ModelConfig, shardings: Any = None) -> Params:
    """The parameters for inference in `config.precision`, which `apply` and `step` also take.

    In `bfloat16` and `int8`, the layers' matrices and the embedding table become `Narrow`. Norms,
    biases and classifiers stay float32. The result cannot be trained or saved. With `shardings`,
    each weight goes to its devices in turn, so that they never hold all of them in float32.
    """
    specs = models.spec(config)
    is_ours = getattr(models.family(config), "__package__", None) == __package__
    if config.precision == "int8" and not is_ours:
        raise UserError("int8 is for the built-in families, and this model's is your own.")
    if config.precision not in NARROW or not is_ours:
        return jax.device_put(params, shardings)

    def convert(path: Any, spec: Spec, weight: Any, placement: Any) -> Any:
        weight, vocabulary = sharding.put(weight, placement), set(spec.axes) == {"vocab", "width"}
        is_foreign = any(jax.tree_util.keystr((x,), simple=True) in _READ_AS_ARRAYS for x in path)
        if is_foreign or not (spec.is_hidden_matrix or vocabulary):
            return weight
        return narrow(weight, config.precision, spec.axes[0] == "vocab", vocabulary)

    shardings = shardings or jax.tree.map(lambda _: None, specs)
    return jax.tree.map_with_path(convert, specs, params, shardings)
