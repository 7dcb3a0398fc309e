"""NNX modules. Each keeps the pure functions' tree as `params`, with logical axes.

Dropout draws from the `dropout` stream of `rngs`, until `module.eval()`. Other keywords of a call
go to the pure function.
"""

from typing import Any

import jax
from flax import nnx

from transformer import models
from transformer.config import ModelConfig
from transformer.layers import attention, block, stack
from transformer.models.output import Output
from transformer.params import Params, Spec, Specs, initialize


class _Wrapper(nnx.Module):
    def __init__(self, config: ModelConfig, specs: Specs, rngs: nnx.Rngs) -> None:
        self.config = config
        self.params = nnx.data(jax.tree.map(_with_axes, specs, initialize(specs, rngs.params())))
        self.deterministic = False
        drops = config.dropout or config.attention_dropout
        self.rngs = rngs["dropout"].fork() if drops else None

    def pure_params(self) -> Params:
        """The parameters as the pure functions take them."""
        return jax.tree.map(
            lambda param: param[...], self.params, is_leaf=lambda x: isinstance(x, nnx.Variable)
        )

    def _run(self, apply: Any, *inputs: Any, **options: Any) -> Any:
        key = None if self.deterministic or self.rngs is None else self.rngs()
        return apply(self.pure_params(), self.config, *inputs, key=key, **options)


class MultiHeadAttention(_Wrapper):
    """Attends from `x` to itself, or to `memory=`. `own` is your own attention."""

    def __init__(self, config: ModelConfig, own: Any = None, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, attention.spec(config, own), rngs)
        self.own = own

    def __call__(self, x: jax.Array, mask: Any = None, **options: Any) -> jax.Array:
        return self._run(attention.apply, x, mask, own=self.own, **options).output


class Block(_Wrapper):
    """Self-attention and an MLP. With `cross`, it also attends to `memory=`."""

    def __init__(
        self,
        config: ModelConfig,
        role: block.Role = "encoder",
        cross: bool = False,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, block.spec(config, role, cross), rngs)
        self.role = role

    def __call__(self, x: jax.Array, mask: Any = None, **options: Any) -> jax.Array:
        return self._run(block.apply, x, mask, role=self.role, **options).output


class Encoder(_Wrapper):
    """The encoder stack, positions included, on vectors."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, stack.spec(config, "encoder"), rngs)

    def __call__(self, x: jax.Array, segment_ids: Any = None) -> jax.Array:
        return self._run(stack.apply, x, segment_ids, role="encoder").output


class Decoder(_Wrapper):
    """The causal stack, positions included, on vectors. With `cross`, it needs a `memory`."""

    def __init__(self, config: ModelConfig, cross: bool = False, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, stack.spec(config, "decoder", cross), rngs)

    def __call__(
        self, x: jax.Array, segment_ids: Any = None, *, memory: stack.Memory | None = None
    ) -> jax.Array:
        return self._run(stack.apply, x, segment_ids, role="decoder", memory=memory).output


class Transformer(_Wrapper):
    """The whole model of `config.family`. It takes and returns what `transformer.apply` does."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, models.spec(config), rngs)

    def __call__(self, *inputs: Any, **options: Any) -> Output:
        return self._run(models.apply, *inputs, **options)


def _with_axes(spec: Spec, value: jax.Array) -> nnx.Param:
    # Eager sharding would demand a mesh and rules from everyone who builds a module.
    return nnx.Param(value, out_sharding=spec.axes, eager_sharding=False)
