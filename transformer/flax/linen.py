"""Linen modules. Their `params` collection is the pure functions' tree, with logical axes.

Dropout applies when the call has a `dropout` stream. Other keywords go to the pure function.
"""

import functools
from typing import Any

import jax
from flax import linen as nn

from transformer import models
from transformer.config import ModelConfig
from transformer.layers import attention, block, stack
from transformer.models.output import Output
from transformer.params import Specs, initialize


class _Wrapper(nn.Module):
    config: ModelConfig

    @nn.compact
    def _run(self, specs: Specs, apply: Any, *inputs: Any, **options: Any) -> Any:
        params = {
            name: self.param(name, functools.partial(_initialize_with_axes, part))
            for name, part in specs.items()
        }
        key = self.make_rng("dropout") if self.has_rng("dropout") else None
        return apply(params, self.config, *inputs, key=key, **options)


class MultiHeadAttention(_Wrapper):
    """Attends from `x` to itself, or to `memory=`. `own` is your own attention."""

    own: Any = None

    def __call__(self, x: jax.Array, mask: Any = None, **options: Any) -> jax.Array:
        specs = attention.spec(self.config, self.own)
        return self._run(specs, attention.apply, x, mask, own=self.own, **options).output


class Block(_Wrapper):
    """Self-attention and an MLP. With `cross`, it also attends to `memory=`."""

    role: block.Role = "encoder"
    cross: bool = False

    def __call__(self, x: jax.Array, mask: Any = None, **options: Any) -> jax.Array:
        specs = block.spec(self.config, self.role, self.cross)
        return self._run(specs, block.apply, x, mask, role=self.role, **options).output


class Encoder(_Wrapper):
    """The encoder stack, positions included, on vectors."""

    def __call__(self, x: jax.Array, segment_ids: Any = None) -> jax.Array:
        specs = stack.spec(self.config, "encoder")
        return self._run(specs, stack.apply, x, segment_ids, role="encoder").output


class Decoder(_Wrapper):
    """The causal stack, positions included, on vectors. With `cross`, it needs a `memory`."""

    cross: bool = False

    def __call__(
        self, x: jax.Array, segment_ids: Any = None, *, memory: stack.Memory | None = None
    ) -> jax.Array:
        specs = stack.spec(self.config, "decoder", self.cross)
        return self._run(specs, stack.apply, x, segment_ids, role="decoder", memory=memory).output


class Transformer(_Wrapper):
    """The whole model of `config.family`. It takes and returns what `transformer.apply` does."""

    def __call__(self, *inputs: Any, **options: Any) -> Output:
        return self._run(models.spec(self.config), models.apply, *inputs, **options)


def _initialize_with_axes(specs: Specs, key: jax.Array) -> Any:
    return jax.tree.map(
        lambda spec, x: nn.LogicallyPartitioned(x, spec.axes) if spec.axes else x,
        specs,
        initialize(specs, key),
    )
