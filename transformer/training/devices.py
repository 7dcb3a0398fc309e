"""Running the one training step on all devices, over a mesh or under `pmap`."""

import collections
import functools
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import jax_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer import models, sharding
from transformer.config import RunConfig
from transformer.data.order import batch_indices, row_seeds
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.tasks.base import Split
from transformer.training.step import TrainState, update

PREFETCH = 2
COMPILER_OPTIONS = {
    # cuBLAS runs our products faster than XLA's Triton kernels, with no search for tile sizes, and
    # adds each bias itself so long as the products are not merged.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
}


def make_layout(config: RunConfig) -> Mesh:
    """The run's mesh. A layout that does not divide the work is refused, with those that would."""
    parallel, model, train = config.parallel, config.model, config.train
    if parallel.strategy == "pmap" and parallel.fsdp * parallel.tensor > 1:
        raise UserError(
            "pmap is data parallel only. For fsdp or tensor, set parallel.strategy=mesh."
        )
    mesh = sharding.make_mesh(parallel.fsdp, parallel.tensor)
    for key, ways, sizes in (
        ("fsdp", parallel.fsdp, {"width": model.width}),
        ("tensor", parallel.tensor, {"heads": model.groups, "MLP width": model.hidden_width}),
    ):
        fitting = [
            n for n in sharding.divisors(mesh.size) if not any(s % n for s in sizes.values())
        ]
        if ways not in fitting:
            raise UserError(
                f"parallel.{key}={ways} does not divide the model's "
                f"{' and '.join(f'{name} ({size})' for name, size in sizes.items())}. "
                f"These would: {', '.join(map(str, fitting))}."
            )
    shares = sharding.batch_shares(mesh)
    unit = shares * train.microbatches
    if train.batch_size % unit:
        below = train.batch_size - train.batch_size % unit
        raise UserError(
            f"train.batch_size={train.batch_size} does not divide between {shares} devices and "
            f"{train.microbatches} microbatches. Use a multiple of {unit}, such as "
            f"{' or '.join(str(size) for size in (below, below + unit) if size)}."
        )
    return mesh


def state_shardings(state: TrainState, mesh: Mesh) -> Any:
    """Splits each leaf that belongs to a parameter as that one is, and replicates the rest."""
    specs = dict(jax.tree.leaves_with_path(models.spec(state.config)))

    def of(path: Any, leaf: Any) -> NamedSharding:
        spec = next((specs[path[n:]] for n in range(len(path)) if path[n:] in specs), None)
        axes = spec.axes if spec and spec.shape == leaf.shape else ()
        return NamedSharding(mesh, sharding.partition(mesh, leaf.shape, axes))

    return jax.tree.map_with_path(of, state)


class MeshStep:
    """The step under `jit`, which spreads it over the mesh. The state is donated."""

    def __init__(self, mesh: Mesh, placements: Any) -> None:
        self.mesh = mesh
        self.rows = NamedSharding(mesh, PartitionSpec(sharding.RULES["batch"]))
        whole = NamedSharding(mesh, PartitionSpec())
        self.compiled: Any = jax.jit(
            update,
            out_shardings=(placements, whole),
            donate_argnums=0,
            compiler_options=_compiler_options(mesh),
        )

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
        with jax.set_mesh(self.mesh):
            return self.compiled(state, batch)

    def spread(self, state: TrainState) -> TrainState:
        """A state on the mesh, in the form that the step takes."""
        return state

    def collect(self, state: TrainState) -> TrainState:
        """The reverse of `spread`."""
        return state

    def place(self, share: Batch, rows: int) -> Batch:
        """Puts this host's rows of a batch onto its devices."""
        return {
            name: jax.make_array_from_process_local_data(self.rows, x, (rows, *x.shape[1:]))
            for name, x in share.items()
        }

    def feed(self, split: Split, config: RunConfig, steps: range) -> Generator[Batch]:
        """The batch of each step, made and sent ahead in a thread. A host reads only its rows."""
        size, seed = config.train.batch_size, config.train.seed
        slices = self.rows.addressable_devices_indices_map((size,)).values()
        mine = np.unique([np.arange(size)[index] for index in slices])

        def batch(step: int) -> Batch:
            indices = batch_indices(split.rows, size, seed, step)
            return self.place(split.take(indices[mine], row_seeds(size, seed, step)[mine]), size)

        return _ahead(batch, steps)


class PmapStep(MeshStep):
    """The same step under `pmap`: each device has a copy of the state, on a leading axis."""

    def __init__(self, mesh: Mesh, placements: Any) -> None:
        super().__init__(mesh, placements)
        step = functools.partial(update, axis_name="devices")
        self.mapped = jax.pmap(step, "devices", devices=list(mesh.devices.flat), donate_argnums=0)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
        state, metrics = self.mapped(state, batch)
        return state, jax.tree.map(_first_copy, metrics)

    def spread(self, state: TrainState) -> TrainState:
        return jax_utils.replicate(sharding.fetch(state), self.mesh.local_devices)

    def collect(self, state: TrainState) -> TrainState:
        return sharding.place(jax.tree.map(lambda x: np.asarray(_first_copy(x)), state), self.mesh)

    def place(self, share: Batch, rows: int) -> Batch:
        devices = len(self.mesh.local_devices)
        return {name: x.reshape(devices, -1, *x.shape[1:]) for name, x in share.items()}


STRATEGIES = {"mesh": MeshStep, "pmap": PmapStep}


def _compiler_options(mesh: Mesh) -> dict[str, Any]:
    """Ours for the platform, but for any that the user has set."""
    options = COMPILER_OPTIONS.get(mesh.devices.flat[0].platform, {})
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def _first_copy(x: jax.Array) -> jax.Array:
    return x.addressable_data(0).reshape(x.shape[1:])


def _ahead(make: Callable[[int], Batch], steps: range) -> Generator[Batch]:
    with ThreadPoolExecutor(1) as pool:
        coming = collections.deque(pool.submit(make, step) for step in steps[:PREFETCH])
        for step in steps:
            if step + PREFETCH in steps:
                coming.append(pool.submit(make, step + PREFETCH))
            yield coming.popleft().result()
