"""Weights kept in int8 or bfloat16 for inference, and products with them."""

import functools
from dataclasses import dataclass
from typing import Any, no_type_check

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from transformer import sharding


@no_type_check  # As a pytree, it is rebuilt with other leaves.
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Narrow:
    """A matrix with one row for each output, which is the layout that a CPU reads fastest.

    In int8, a row stands for its `values` times its entry of `scales`, which add up to its entry
    of `sums`. A vocabulary's rows are then multiplied by `spread`, and added to `center`.
    """

    values: jax.Array
    scales: jax.Array | None = None
    sums: jax.Array | None = None
    center: jax.Array | None = None
    spread: jax.Array | None = None

    def rows(self, indices: jax.Array) -> jax.Array:
        """What these rows stand for, in float32."""
        rows = self.values[indices].astype(jnp.float32)
        if self.scales is not None:
            rows *= self.scales[indices][..., None]
        if self.center is not None and self.spread is not None:
            shape = (1,) * indices.ndim + (-1,)
            rows = rows * self.spread.reshape(shape) + self.center.reshape(shape)
        return rows


@functools.partial(jax.jit, static_argnames=("precision", "transposed", "vocabulary"))
def narrow(
    weight: jax.Array, precision: str, transposed: bool = False, vocabulary: bool = False
) -> Narrow:
    """Rounds an `[inputs, outputs]` weight, or a `transposed` one such as an embedding table."""
    weight, across = weight.astype(jnp.float32), int(transposed)
    if precision == "bfloat16":
        return Narrow((weight if transposed else weight.T).astype(jnp.bfloat16))
    center = spread = None
    if vocabulary:
        # A few of a model's last features are hundreds of times the rest, and meet columns that
        # hardly vary. Rounded as they are, they would drown the other features.
        center, spread = (
            weight.mean(1 - across, keepdims=True),
            weight.std(1 - across, keepdims=True),
        )
        weight = (weight - center) * _reciprocal(spread)
        center, spread = center.ravel(), spread.ravel()
    scales = jnp.abs(weight).max(across, keepdims=True) / 127
    levels = jnp.round(weight * _reciprocal(scales))
    values, scales = levels.astype(jnp.int8), scales.ravel()
    sums = levels.sum(across) * scales
    return Narrow(values if transposed else values.T, scales, sums, center, spread)


def product(x: jax.Array, weight: Narrow) -> jax.Array:
    """`[rows, inputs]` to `[rows, outputs]`, in the type of `x`."""
    on_cpu = sharding.platform() == "cpu"
    if on_cpu and len(x) == 1:
        # XLA gives a single row to a plain loop, which takes ten times as long as two rows do.
        return jax.lax.optimization_barrier(product(jnp.pad(x, [(0, 1), (0, 0)]), weight))[:1]
    if weight.center is not None and weight.spread is not None:
        plain = Narrow(weight.values, weight.scales, weight.sums)
        shared = jnp.matmul(x, weight.center, precision="highest")[:, None]
        return (product((x * weight.spread[None]).astype(x.dtype), plain) + shared).astype(x.dtype)
    if on_cpu and weight.scales is not None:
        return _in_integers(x, weight)
    operands = x.astype(jnp.bfloat16), weight.values.astype(jnp.bfloat16)
    y = jnp.einsum("ni,oi->no", *operands, preferred_element_type=x.dtype)
    return y if weight.scales is None else (y * weight.scales[None]).astype(x.dtype)


def _reciprocal(x: jax.Array) -> jax.Array:
    return 1 / jnp.where(x > 0, x, 1)


def _in_integers(x: jax.Array, weight: Narrow) -> jax.Array:
    """Rounds each row to 256 levels of its own, so that no row depends on its neighbours."""
    assert weight.scales is not None and weight.sums is not None
    lowest = x.min(1, keepdims=True)
    step = (x.max(1, keepdims=True) - lowest) / 255
    levels = (x - lowest) * _reciprocal(step) + 0.5
    counts = _mixed_dot.bind(levels.astype(jnp.uint8), weight.values)
    return counts * step * weight.scales[None] + lowest * weight.sums[None]


# Processors multiply unsigned bytes by signed ones (VNNI) twice as fast as two signed ones. XLA
# can do that, but `lax.dot_general` widens operands of different types to int32 first.
_mixed_dot = Primitive("uint8_by_int8")
_mixed_dot.def_impl(lambda *operands: jax.jit(_mixed_dot.bind)(*operands))
_mixed_dot.def_abstract_eval(
    lambda x, weight: x.update(shape=(x.shape[0], weight.shape[0]), dtype=jnp.dtype("int32"))
)


def _lower(context: Any, x: Any, weight: Any) -> list[Any]:
    result = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    over_inputs = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    return [stablehlo.dot_general(result, x, weight, over_inputs)]


def _batched(operands: Any, axes: Any) -> tuple[jax.Array, int]:
    signed = functools.partial(jnp.einsum, "ni,oi->no")
    return jax.vmap(signed, tuple(axes))(*(x.astype(jnp.int32) for x in operands)), 0


mlir.register_lowering(_mixed_dot, _lower)
batching.primitive_batchers[_mixed_dot] = _batched
