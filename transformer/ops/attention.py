"""Scaled dot-product attention: softmax(Q Kᵀ / √d) V."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from transformer.ops import kernels
from transformer.ops.dropout import dropout
from transformer.ops.masks import Mask, as_mask
from transformer.ops.precision import dot_rows, einsum


def attention(
    queries: Float[ArrayLike, "*batch queries heads size"],
    keys: Float[ArrayLike, "*batch keys groups size"],
    values: Float[ArrayLike, "*batch keys groups value_size"],
    mask: Mask | ArrayLike | None = None,
    *,
    bias: Float[ArrayLike, "... #queries #keys"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    return_weights: bool = False,
    kernel: str = "auto",
) -> Any:
    """For each query and head, the mean of the values, weighted by how well their keys match.

    Returns `[*batch, queries, heads, value_size]`, and with `return_weights` a pair of that and
    the float32 weights, `[*batch, heads, queries, keys]`. A query that may see no key gives zeros.
    With fewer key groups than heads, consecutive heads share a group. `bias` is added to the
    scores, and `scale` replaces 1/√size. `kernel` forces an entry of `kernels.KERNELS`.
    """
    queries, keys, values = map(jnp.asarray, (queries, keys, values))
    request = kernels.Request(
        queries=queries,
        keys=keys,
        values=values,
        mask=as_mask(mask),
        bias=None if bias is None else jax.lax.broadcast_to_rank(jnp.asarray(bias), queries.ndim),
        scale=queries.shape[-1] ** -0.5 if scale is None else scale,
        dropout_rate=0.0 if key is None else dropout_rate,
        key=key,
        return_weights=return_weights,
    )
    return kernels.run(kernel, request, _equation)


def scores(
    queries: Float[Array, "*batch queries heads size"],
    keys: Float[Array, "*batch keys groups size"],
    scale: float,
) -> Float[Array, "*batch heads queries keys"]:
    """Q Kᵀ times `scale`, in float32."""
    rows, columns = _by_group(queries.swapaxes(-3, -2), keys.shape[-2]), keys.swapaxes(-3, -2)
    products = dot_rows(rows, columns)
    *batch, length, heads, _ = queries.shape
    return products.reshape(*batch, heads, length, keys.shape[-3]) * scale


def _equation(request: kernels.Request) -> Any:
    """Attention as written, which every other kernel is tested against."""
    logits = scores(request.queries, request.keys, request.scale)
    if request.bias is not None:
        logits += request.bias
    visible = request.mask.dense(*logits.shape[-2:])
    if visible.ndim > logits.ndim - 1:
        raise ValueError(f"A mask has no axis for heads, but this one is {visible.shape}.")
    weights = masked_softmax(logits, visible[..., None, :, :])
    kept = dropout(weights, request.dropout_rate, request.key).astype(request.values.dtype)
    values = request.values.swapaxes(-3, -2)
    mixed = einsum("...gqk,...gkd->...gqd", _by_group(kept, values.shape[-3]), values)
    output = mixed.reshape(*weights.shape[:-1], values.shape[-1]).swapaxes(-3, -2)
    return (output, weights) if request.return_weights else output


@jax.custom_jvp
def masked_softmax(logits: Array, visible: Array) -> Array:
    """Softmax over the visible entries of the last axis, and zeros where none is."""
    lowest = jnp.finfo(logits.dtype).min
    logits = jnp.where(jax.lax.broadcast_to_rank(visible, logits.ndim), logits, -jnp.inf)
    powers = jnp.exp(logits - logits.max(-1, keepdims=True, initial=lowest))
    # The largest visible entry contributes exactly 1, so only an empty row is changed here.
    return powers * (1 / jnp.maximum(powers.sum(-1, keepdims=True), 1))


@masked_softmax.defjvp
def _masked_softmax_derivative(primals: Any, tangents: Any) -> Any:
    """Needs the weights alone, so the backward pass keeps one matrix and not three."""
    weights = masked_softmax(*primals)
    return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))


def _by_group(x: Array, groups: int) -> Array:
    """`[..., heads, queries, n]` to `[..., groups, heads/groups * queries, n]`."""
    return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups * x.shape[-2], x.shape[-1])
