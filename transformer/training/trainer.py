"""A plan, set up on the devices: its state, its compiled step and its costs."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from transformer import models, sharding, tasks
from transformer.bundle import Bundle
from transformer.data.order import batch_indices, row_seeds
from transformer.models.losses import Batch
from transformer.ops.precision import resolve
from transformer.params import Params, count
from transformer.report import log
from transformer.training import costs, devices
from transformer.training.optimizers import make_optimizer, schedule
from transformer.training.plan import Plan
from transformer.training.step import TrainState, train_state


class Trainer:
    """Making one allocates nothing."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.task = tasks.of_run(self.config)
        self.mesh = devices.make_layout(self.config)
        precision = resolve(self.config.model.precision, training=True)
        self.model = dataclasses.replace(self.config.model, precision=precision)
        self.optimizer = make_optimizer(self.config.optimizer, self.model, plan.steps)
        shapes = jax.eval_shape(self._fresh_state, {})
        self.placements = devices.state_shardings(shapes, self.mesh)
        self.abstract: TrainState = jax.tree.map(_placed, shapes, self.placements)
        self.step = devices.STRATEGIES[self.config.parallel.strategy](self.mesh, self.placements)

    def initial_state(self, parent: Bundle | None = None) -> TrainState:
        """The state of step 0, made directly in its shards. Weights that fit come from `parent`."""
        kept = {}
        if parent is not None:
            shapes = jax.tree.map(lambda x: x.shape, self.abstract.params)
            kept = {
                name: jax.device_put(part, self.placements.params[name])
                for name, part in parent.params.items()
                if jax.tree.map(lambda x: x.shape, part) == shapes.get(name)
                and (name != "classifier" or parent.usage.labels == self.plan.prepared.usage.labels)
            }
            if new := sorted(set(shapes) - set(kept)):
                log.info(f"These parts start afresh: {', '.join(new)}.")
        with jax.set_mesh(self.mesh):
            return jax.jit(self._fresh_state, out_shardings=self.placements)(kept)

    def bundle(self, params: Params) -> Bundle:
        """The model with these weights."""
        prepared = self.plan.prepared
        return Bundle(params, self.config.model, prepared.tokenizer, prepared.usage)

    def learning_rate(self, step: int) -> float:
        """AdamW's rate in the update that leads to `step`."""
        return self.config.optimizer.learning_rate * float(self._shares[step - 1])

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        share = schedule(self.config.optimizer, self.plan.steps)
        return np.asarray(jax.jit(share)(np.arange(self.plan.steps, dtype=np.int32)))

    @functools.cached_property
    def first_batch(self) -> Batch:
        """The whole batch of the first step, on the host."""
        split, size, seed = (
            self.plan.prepared.train,
            self.config.train.batch_size,
            self.config.train.seed,
        )
        return split.take(batch_indices(split.rows, size, seed, 0), row_seeds(size, seed, 0))

    @functools.cached_property
    def flops(self) -> float:
        """The arithmetic of one update, as measured on the first batch."""
        return costs.step_flops(self.model, self.first_batch)

    def compile(self) -> Any:
        """The step, compiled from shapes alone."""
        batch = {name: _placed(x, self.step.rows) for name, x in self.first_batch.items()}
        with jax.set_mesh(self.mesh):
            return self.step.compiled.lower(self.abstract, batch).compile()

    def describe(self) -> str:
        """Parameters, layout and steps."""
        train, split = self.config.train, self.plan.prepared.train
        layout = ", ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())
        kernel = self.model.kernel
        if kernel == "auto" and sharding.platform() == "cpu":
            kernel = "xla, in blocks on long rows (a CPU has no fused kernel)"
        return (
            f"Parameters: {count(self.abstract.params):,}, computed in {self.model.precision}\n"
            f"Devices: {self.mesh.size} × {self.mesh.devices.flat[0].device_kind}, "
            f"hosts: {jax.process_count()}, {self.config.parallel.strategy} layout: {layout}\n"
            f"Attention: {kernel}\n"
            f"Steps: {self.plan.steps:,} of {train.batch_size:,} rows of {split.length:,} tokens "
            f"({self.plan.steps * train.batch_size / split.rows:.3g} epochs)"
        )

    def estimate(self) -> str:
        """`describe`, with the arithmetic, and the compiler's estimate of the memory."""
        weights = costs.bytes_on_a_device(self.abstract.params)
        rest = costs.bytes_on_a_device(self.abstract) - weights
        working = self.compile().memory_analysis().temp_size_in_bytes
        return (
            f"{self.describe()}\n"
            f"FLOPs: {self.flops:.3g} a step, {self.flops * self.plan.steps:.3g} in all\n"
            f"Memory on each device: {(weights + rest + working) / 1e6:,.1f} MB "
            f"(weights {weights / 1e6:,.1f}, optimiser {rest / 1e6:,.1f}, "
            f"gradients and activations about {working / 1e6:,.1f})"
        )

    def _fresh_state(self, kept: Params) -> TrainState:
        train = self.config.train
        weights_key, dropout_key = jax.random.split(jax.random.key(np.uint32(train.seed)))
        window = train.average_fraction * self.plan.steps
        return train_state(
            models.init(self.model, weights_key) | kept,
            self.model,
            self.optimizer,
            dropout_key,
            label_smoothing=train.label_smoothing,
            microbatches=train.microbatches,
            average_steps=window,
            loss=self.task.loss,
        )


def _placed(x: Any, placement: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement)
