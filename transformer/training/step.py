"""The one training step, for one device, a mesh or `pmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from transformer import sharding
from transformer.config import ModelConfig
from transformer.models import losses
from transformer.models.losses import Batch
from transformer.ops.lookup import check_range
from transformer.ops.precision import check_trainable
from transformer.params import Params

Loss = Callable[[Params, ModelConfig, Batch, Any, float], tuple[jax.Array, jax.Array]]
"""Takes parameters, config, batch, dropout key and smoothing; returns a sum and its weight."""


class TrainState(struct.PyTreeNode):
    """All that a step reads and writes. Make one with `train_state`."""

    step: jax.Array
    params: Params
    optimizer_state: optax.OptState
    average: Params | None
    """A moving average of `params`, if `average_steps` is set."""
    seed: jax.Array
    """Raw key data. Each step's dropout key is derived from it and from `step`."""
    config: ModelConfig = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    loss: Loss = struct.field(pytree_node=False)
    label_smoothing: float = struct.field(pytree_node=False)
    consistency: float = struct.field(pytree_node=False)
    microbatches: int = struct.field(pytree_node=False)
    average_steps: float = struct.field(pytree_node=False)


def train_state(
    params: Params,
    config: ModelConfig,
    optimizer: optax.GradientTransformation,
    key: jax.Array | None = None,
    *,
    label_smoothing: float = 0.0,
    consistency: float = 0.0,
    microbatches: int = 1,
    average_steps: float = 0,
    loss: Loss = losses.loss,
) -> TrainState:
    """The state before the first step, with any Optax optimiser. `key` seeds dropout."""
    check_trainable(config.precision)
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        optimizer_state=optimizer.init(params),
        average=jax.tree.map(jnp.copy, params) if average_steps else None,
        seed=jax.random.key_data(jax.random.key(0) if key is None else key),
        config=config,
        optimizer=optimizer,
        loss=loss,
        label_smoothing=label_smoothing,
        consistency=consistency,
        microbatches=microbatches,
        average_steps=average_steps,
    )


def train_step(
    state: TrainState, batch: Batch, axis_name: str | None = None
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One update. It compiles itself, and donates nothing: `state` stays usable.

    The metrics are `loss`, the mean over the batch's labels; `tokens`, their number; and
    `gradient_norm`. Under `pmap`, pass its `axis_name`.
    """
    for name, ids in batch.items():
        if name.endswith("tokens") or (name == "labels" and state.config.head != "classifier"):
            check_range(ids, state.config.vocab_size, "Token id")
    return _compiled(state, batch, axis_name)


def update(
    state: TrainState, batch: Batch, axis_name: str | None = None
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`train_step` before compilation, for the trainer to compile with donation."""
    key = jax.random.fold_in(jax.random.wrap_key_data(state.seed), state.step)
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
    sums = _summed_gradients(state, batch, key)
    (total, weight), gradients = sums if axis_name is None else jax.lax.psum(sums, axis_name)
    share = 1 / jnp.where(weight > 0, weight, 1)
    gradients = jax.tree.map(lambda gradient: gradient * share, gradients)

    updates, optimizer_state = state.optimizer.update(
        gradients, state.optimizer_state, state.params
    )
    params = optax.apply_updates(state.params, updates)
    step, average = state.step + 1, None
    if state.average is not None:
        # The window grows with the run at first, so that the untrained weights fade at once.
        window = jnp.clip(step / 10, 1, max(state.average_steps, 1))
        average = optax.incremental_update(params, state.average, 1 / window)
    metrics = {"loss": total * share, "tokens": weight, "gradient_norm": optax.tree.norm(gradients)}
    changed = {"params": params, "optimizer_state": optimizer_state, "average": average}
    return state.replace(step=step, **changed), metrics


_compiled = jax.jit(update, static_argnames="axis_name")


def _summed_gradients(state: TrainState, batch: Batch, key: jax.Array) -> Any:
    """`((loss, weight), gradients)`, each summed over the batch."""

    def of_part(part: Batch, key: jax.Array) -> Any:
        part = jax.tree.map(lambda x: sharding.constrain(x, "batch"), part)
        options = {"consistency": state.consistency} if state.consistency else {}
        differentiate = jax.value_and_grad(state.loss, has_aux=True)
        return differentiate(
            state.params, state.config, part, key, state.label_smoothing, **options
        )

    count = state.microbatches
    if count == 1:
        return of_part(batch, key)
    rows = len(jax.tree.leaves(batch)[0])
    if rows % count:
        raise ValueError(f"{count} microbatches do not divide a batch of {rows} rows.")

    def add_part(so_far: Any, part: tuple[Batch, jax.Array]) -> Any:
        return jax.tree.map(jnp.add, so_far, of_part(*part)), None

    # A microbatch takes every count-th row, so each device works on rows that it already holds.
    parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
    nothing = (jnp.float32(0), jnp.float32(0)), jax.tree.map(jnp.zeros_like, state.params)
    return jax.lax.scan(add_part, nothing, (parts, jax.random.split(key, count)))[0]
