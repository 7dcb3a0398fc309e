"""Matrix products in float32, bfloat16 or int8. Sums are float32, or exact."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from transformer import sharding
from transformer.config.model import NARROW, Precision
from transformer.errors import UserError
from transformer.ops import narrow

FEW_ROWS = 16


def resolve(precision: Precision, training: bool) -> Precision:
    """What `auto` means on this hardware. On a CPU, only training trades precision for speed."""
    if precision != "auto":
        return precision
    return (
        "bfloat16" if has_bfloat16() and (training or sharding.platform() != "cpu") else "float32"
    )


def check_trainable(precision: Precision) -> None:
    """Refuses int8, whose rounding has no gradient."""
    if precision == "int8":
        raise UserError("int8 is for inference. Train in auto, bfloat16 or float32.")


def has_bfloat16() -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if sharding.platform() == "cpu":
        return "avx512_bf16" in sharding.processor_features()
    # NVIDIA's GPUs have it from Ampere on, whose compute capability is 8.0.
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not capability.replace(".", "").isdigit() or float(capability) >= 8


def activation_type(precision: str) -> Any:
    """The type of values between products. CPUs have bfloat16 products, but little else."""
    is_narrow = precision in NARROW and sharding.platform() != "cpu"
    return jnp.bfloat16 if is_narrow else jnp.float32


def einsum(equation: str, left: jax.Array, right: jax.Array, result: Any = None) -> jax.Array:
    """An einsum in which float32 means float32: accelerators would otherwise round the inputs."""
    exact = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(equation, left, right, precision=exact, preferred_element_type=result)


def dot_rows(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right.mT`, in float32."""
    if sharding.platform() == "cpu" and 1 < left.shape[-2] <= FEW_ROWS < right.shape[-2]:
        # A CPU repacks the right operand of each product, which must not be a whole cache or table.
        turned = einsum("...kd,...qd->...kq", right, left, jnp.float32)
        return jax.lax.optimization_barrier(turned).swapaxes(-2, -1)
    return einsum("...qd,...kd->...qk", left, right, jnp.float32)


def matmul(
    x: jax.Array, weight: Any, precision: str, transposed: bool = False, wide: bool = False
) -> jax.Array:
    """`x @ weight`, or `x @ weight.T`, over the last axis of `x`. `wide` sums stay float32.

    int8 applies to a weight that is `Narrow` already. Any other is then multiplied in float32.
    """
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32 if wide else activation_type(precision))
    axes = "oi" if transposed else "io"
    if isinstance(weight, narrow.Narrow):
        product = narrow.product(rows, weight)
    elif precision == "bfloat16":
        product = _rounded_product(axes, weight.dtype, rows, weight)
    elif transposed:
        product = dot_rows(rows, weight.astype(jnp.float32))
    else:
        product = einsum("ni,io->no", rows, weight.astype(jnp.float32))
    return product.reshape(*x.shape[:-1], product.shape[-1])


# Automatic differentiation would multiply a float32 cotangent at float32 speed, and would round
# the weight's gradient to bfloat16.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounded_product(axes: str, weight_type: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _rounded_forward(axes, weight_type, x, weight)[0]


def _rounded_forward(axes: str, _: Any, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    rounded = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
    return einsum(f"ni,{axes}->no", *rounded, x.dtype), rounded


def _rounded_backward(axes: str, weight_type: Any, saved: Any, cotangent: jax.Array) -> Any:
    x, weight = saved
    rounded = cotangent.astype(jnp.bfloat16)
    by_input = einsum(f"no,{axes}->ni", rounded, weight, cotangent.dtype)
    left, right = (rounded, x) if axes == "oi" else (x, rounded)
    return by_input, _over_rows(left, right, weight_type)


def _over_rows(left: jax.Array, right: jax.Array, result: Any) -> jax.Array:
    """`left.T @ right`."""
    if sharding.platform() != "cpu":
        return einsum("na,nb->ab", left, right, result)
    if left.shape[1] > right.shape[1]:
        # Folded into the product, this transpose would give one that XLA cannot run in bfloat16.
        return jax.lax.optimization_barrier(_over_rows(right, left, result)).T
    # XLA's fast CPU product takes no transposed left side, and falls back to float32 for one. A
    # flat array behind a barrier makes it transpose the narrower operand in memory instead.
    turned = jax.lax.optimization_barrier(left.T.ravel()).reshape(left.shape[::-1])
    return einsum("an,nb->ab", turned, right, result)


_rounded_product.defvjp(_rounded_forward, _rounded_backward)
