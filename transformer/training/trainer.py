"""A plan, set up on the devices: its state, its compiled step and its costs."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

from transformer import models, sharding, tasks
from transformer.bundle import Bundle
from transformer.config import ModelConfig, OptimizerConfig
from transformer.data.order import batch_indices, row_seeds
from transformer.models.losses import Batch
from transformer.ops.precision import resolve
from transformer.params import Params, count
from transformer.report import log
from transformer.training import costs, devices
from transformer.training.optimizers import make_optimizer, schedule
from transformer.training.plan import Plan
from transformer.training.step import Loss, TrainState, train_state

RATES_AT_ONCE = 4096
"""Asking a device for the learning rate waits for its queue, so many are asked for together."""

# An optimiser is a static part of the state. The same one again means no compilation again.
_optimizer = functools.lru_cache(maxsize=16)(make_optimizer)


class Trainer:
    """Making one allocates nothing."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.task = tasks.of_run(self.config)
        self.mesh = devices.make_layout(self.config)
        precision = resolve(self.config.model.precision, training=True)
        self.model = dataclasses.replace(self.config.model, precision=precision)
        self.optimizer = _optimizer(self.config.optimizer, self.model, plan.steps)
        train = self.config.train
        window = train.average_fraction * plan.steps
        options = (
            self.task.loss,
            train.label_smoothing,
            train.consistency,
            train.microbatches,
            window,
        )
        self._beginning = _Beginning(self.model, self.optimizer, *options), np.uint32(train.seed)
        shapes = jax.jit(_fresh_state, static_argnums=0).eval_shape(*self._beginning, {})
        self.placements = devices.state_shardings(shapes, self.mesh)
        self._create = jax.jit(_fresh_state, static_argnums=0, out_shardings=self.placements)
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
            return self._create(*self._beginning, kept)

    def bundle(self, params: Params) -> Bundle:
        """The model with these weights."""
        prepared = self.plan.prepared
        return Bundle(params, self.config.model, prepared.tokenizer, prepared.usage)

    def learning_rate(self, step: int) -> float:
        """AdamW's rate in the update that leads to `step`."""
        block, index = divmod(step - 1, RATES_AT_ONCE)
        shares = _shares(self.config.optimizer, self.plan.steps, block)
        return self.config.optimizer.learning_rate * float(shares[index])

    @functools.cached_property
    def first_batch(self) -> Batch:
        """The whole batch of the first step, on the host."""
        split, train = self.plan.prepared.train, self.config.train
        size, seed = train.batch_size, train.seed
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

    def compile_creation(self) -> Any:
        """What makes the state of step 0, compiled and not run."""
        with jax.set_mesh(self.mesh):
            return self._create.lower(*self._beginning, {}).compile()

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


@dataclasses.dataclass(frozen=True)
class _Beginning:
    """All that the state of step 0 depends on. Equal ones share a compilation."""

    model: ModelConfig
    optimizer: optax.GradientTransformation
    loss: Loss
    label_smoothing: float
    consistency: float
    microbatches: int
    average_steps: float


def _fresh_state(beginning: _Beginning, seed: np.uint32, kept: Params) -> TrainState:
    weights_key, dropout_key = jax.random.split(jax.random.key(seed))
    options = dict(vars(beginning))
    model = options.pop("model")
    return train_state(models.init(model, weights_key) | kept, model, key=dropout_key, **options)


@functools.lru_cache(maxsize=4)
def _shares(config: OptimizerConfig, steps: int, block: int) -> np.ndarray:
    counts = np.arange(RATES_AT_ONCE, dtype=np.float32) + block * RATES_AT_ONCE
    return np.asarray(jax.jit(schedule(config, steps))(counts))


def _placed(x: Any, placement: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement)
