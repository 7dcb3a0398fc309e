"""AdamW and Muon from Optax, and the learning-rate schedules."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from transformer import models, sharding
from transformer.config import ModelConfig, OptimizerConfig

MUON_MOMENTUM = 0.95


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The share of the peak learning rate at each update, counted from 0. It is never zero."""
    warmup = max(1, min(config.warmup_steps, steps // 5))

    def share(count: Any) -> jax.Array:
        done = jnp.asarray(count, jnp.float32)
        left = jnp.clip((steps - done) / (steps + 1 - warmup), 0, 1)
        after: Any = {
            "constant": 1.0,
            "inverse_sqrt": jnp.sqrt(warmup / (done + 1)),
            # As a squared sine, because 1 + cos rounds to zero at the end of a long run.
            "cosine": jnp.sin(jnp.pi / 2 * left) ** 2,
            "linear": jnp.clip((steps - done) / max(1, steps * config.decay_fraction), 0, 1),
        }
        return jnp.minimum((done + 1) / warmup, after[config.schedule])

    return share


def make_optimizer(
    config: OptimizerConfig, model: ModelConfig, steps: int
) -> optax.GradientTransformation:
    """The trainer's optimiser for a run of `steps` updates."""
    specs, share = models.spec(model), schedule(config, steps)
    optimizer = optax.adamw(
        lambda count: config.learning_rate * share(count),
        config.beta1,
        config.beta2,
        config.epsilon,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    if config.name == "muon":
        muon = optax.chain(
            optax.trace(MUON_MOMENTUM, nesterov=True),
            optax.stateless(lambda updates, _: _orthogonalize(updates, model.precision)),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(lambda count: config.muon_learning_rate * share(count)),
        )
        groups = jax.tree.map(lambda spec: "muon" if spec.is_hidden_matrix else "adamw", specs)
        optimizer = optax.partition({"muon": muon, "adamw": optimizer}, groups)
    # The chain has two links either way, so that a checkpoint has one structure.
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, optimizer)


def _orthogonalize(updates: Any, precision: str) -> Any:
    """Muon's Newton-Schulz step, on all matrices of one shape at once.

    One call for each shape compiles and runs far faster than one for each matrix, and lets the
    devices share the matrices out.
    """
    matrices, structure = jax.tree.flatten(updates)
    shapes = defaultdict(list)
    for index, matrix in enumerate(matrices):
        shapes[tuple(sorted(matrix.shape))].append(index)
    newton_schulz = optax.contrib.scale_by_muon(
        beta=0, nesterov=False, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2)
    )
    algorithm = "BF16_BF16_F32" if precision == "bfloat16" else "highest"
    mesh = sharding.current_mesh()
    for shape, indices in shapes.items():
        wide = [x if x.shape == shape else x.T for x in (matrices[index] for index in indices)]
        # Zeros make the count up, or else every device would get the whole stack.
        spare = [jnp.zeros(shape)] * (-len(wide) % mesh.size if mesh else 0)
        stack = sharding.constrain(jnp.stack(wide + spare), "stack")
        with jax.default_matmul_precision(algorithm):
            stack, _ = newton_schulz.update(stack, newton_schulz.init(stack))
        for index, matrix in zip(indices, sharding.constrain(stack, "stack"), strict=False):
            inputs, outputs = matrices[index].shape
            matrix = matrix if inputs <= outputs else matrix.T
            matrices[index] = matrix * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, matrices)
