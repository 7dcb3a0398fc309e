"""Cross-entropy. Losses return a sum and a weight, which are divided once, at the very end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from transformer import sharding
from transformer.ops.lookup import check_range

CHUNK_LOGITS = {"cpu": 2**21, "gpu": 2**29, "tpu": 2**27}
"""Logits that one device holds at a time: what fits the caches, or keeps the matrix units busy."""


def cross_entropy(
    logits: Float[ArrayLike, "*shape classes"],
    labels: Int[ArrayLike, "*shape"],
    weights: Shaped[ArrayLike, "*shape"] | None = None,
    smoothing: float = 0.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The weighted sum of the losses, in float32 nats, and the sum of the weights.

    `smoothing` moves that much of each label's probability evenly onto all classes.
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    weights = jnp.ones(labels.shape) if weights is None else jnp.asarray(weights, jnp.float32)
    labels = jnp.where(weights != 0, labels, 0)
    check_range(labels, logits.shape[-1], "Label")
    return (_token_losses(smoothing, logits, labels) * weights).sum(), weights.sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _token_losses(smoothing: float, logits: Array, labels: Array) -> Array:
    return _losses_and_normaliser(smoothing, logits, labels)[0]


def _losses_and_normaliser(smoothing: float, logits: Array, labels: Array) -> tuple[Array, Array]:
    chosen = jnp.take_along_axis(
        logits, labels[..., None], axis=-1, mode="fill", wrap_negative_indices=False
    )[..., 0].astype(jnp.float32)
    logits = logits.astype(jnp.float32)
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    expected = (1 - smoothing) * chosen + smoothing * logits.mean(-1) if smoothing else chosen
    return normaliser - expected, normaliser


@_token_losses.defjvp
def _token_losses_derivative(smoothing: float, primals: Any, tangents: Any) -> Any:
    """Softmax minus the target, in one pass and with no scatter."""
    logits, labels = primals
    losses, normaliser = _losses_and_normaliser(smoothing, logits, labels)
    is_label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, labels.ndim) == labels[..., None]
    target = jnp.where(is_label, 1 - smoothing, 0) + smoothing / logits.shape[-1]
    slope = jnp.exp(logits.astype(jnp.float32) - normaliser[..., None]) - target
    return losses, (slope * tangents[0].astype(jnp.float32)).sum(-1)


@jax.custom_jvp
def _disagreement(logits: Array) -> Array:
    """The sum of the two Kullback-Leibler divergences within each pair of rows, for each token."""
    return _disagreement_and_slope(logits)[0]


def _disagreement_and_slope(logits: Array) -> tuple[Array, Array]:
    def partners(x: Array) -> Array:
        return _in_pairs(x)[:, ::-1].reshape(x.shape)

    logits = logits.astype(jnp.float32)
    probabilities = jnp.exp(logits - jax.nn.logsumexp(logits, axis=-1)[..., None])
    # A pair's normalisers cancel in the sum, so the logits can stand for log-probabilities.
    gaps = logits - partners(logits)
    expected = (probabilities * gaps).sum(-1)
    slope = probabilities * (1 + gaps - expected[..., None]) - partners(probabilities)
    return _in_pairs(expected).sum(1), slope


@_disagreement.defjvp
def _disagreement_derivative(primals: Any, tangents: Any) -> Any:
    value, slope = _disagreement_and_slope(*primals)
    return value, _in_pairs((slope * tangents[0].astype(jnp.float32)).sum(-1)).sum(1)


def _in_pairs(x: Array) -> Array:
    return x.reshape(-1, 2, *x.shape[1:])


def chunked_cross_entropy(
    project: Callable[[Any, Array], Array],
    params: Any,
    hidden: Float[Array, "batch length width"],
    labels: Int[ArrayLike, "batch length"],
    weights: Shaped[ArrayLike, "batch length"],
    smoothing: float = 0.0,
    consistency: float | Array | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """`cross_entropy(project(params, hidden), ...)`, without the whole batch's logits at once.

    Under `grad`, each chunk's gradient is taken while its logits exist, so none is recomputed.
    With `consistency`, rows come in equal pairs, and each pays that much of their divergence.
    """
    batch, length = hidden.shape[:2]
    classes = jax.eval_shape(project, params, hidden).shape[-1]
    weights = jnp.asarray(weights, jnp.float32)
    labels = jnp.where(weights != 0, labels, 0)
    check_range(labels, classes, "Label")
    mesh = sharding.current_mesh()
    budget = CHUNK_LOGITS[sharding.platform()] * (mesh.size if mesh else 1)
    chunks = min(length, max(2, -(-batch * length * classes // budget)))
    chunks = next((n for n in range(chunks, 2 * chunks) if length % n == 0), chunks)

    def split(x: Array) -> Array:
        # Along the length, because the batch is what devices share out.
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    def chunk_loss(params: Any, chunk: tuple[Array, Array, Array]) -> Array:
        hidden, labels, weights = chunk
        logits = project(params, hidden)
        total = cross_entropy(logits, labels, weights, smoothing)[0]
        if consistency is None:
            return total
        return total + consistency * (_disagreement(logits) * weights[::2]).sum()

    def share_loss(*rows: Array) -> Array:
        return _sum_over_chunks(chunk_loss, params, *map(split, rows))

    shares = sharding.batch_shares(mesh) if mesh else 1
    if shares == 1 or batch % (shares * (1 if consistency is None else 2)):
        return share_loss(hidden, labels, weights), weights.sum()
    # Each device sums its own chunks' gradients, so they are exchanged once and not for each chunk.
    by_share = (x.reshape(shares, -1, *x.shape[1:]) for x in (hidden, labels, weights))
    totals = jax.vmap(share_loss)(*(sharding.constrain(x, "batch") for x in by_share))
    return totals.sum(), weights.sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_over_chunks(loss: Any, params: Any, hidden: Array, labels: Array, weights: Array) -> Array:
    return jax.lax.map(functools.partial(loss, params), (hidden, labels, weights)).sum()


def _sum_forward(loss: Any, params: Any, hidden: Array, labels: Array, weights: Array) -> Any:
    def add_chunk(so_far: Any, chunk: tuple[Array, Array, Array]) -> Any:
        value, (by_params, by_hidden) = jax.value_and_grad(
            lambda params, hidden: loss(params, (hidden, *chunk[1:])), (0, 1)
        )(params, chunk[0])
        return jax.tree.map(jnp.add, so_far, by_params), (value, by_hidden)

    nothing = jax.tree.map(jnp.zeros_like, params)
    by_params, (values, by_hidden) = jax.lax.scan(add_chunk, nothing, (hidden, labels, weights))
    return values.sum(), (by_params, by_hidden)


def _sum_backward(_: Any, gradients: Any, cotangent: Array) -> Any:
    return *jax.tree.map(lambda x: (x * cotangent).astype(x.dtype), gradients), None, None


_sum_over_chunks.defvjp(_sum_forward, _sum_backward)
