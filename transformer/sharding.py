"""The device mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from transformer.errors import UserError
from transformer.params import Specs

AXES = ("data", "fsdp", "tensor")
RULES = {
    "batch": ("data", "fsdp"),
    "stack": AXES,
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def platform() -> str:
    """`cpu`, `gpu` or `tpu`: what the code being traced will run on."""
    return jax.default_backend()


def processor_features() -> list[str]:
    """The CPU's instruction sets, where Linux lists them."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((x for x in lines if x.startswith(("flags", "Features"))), "").split()
    except OSError:
        return []


def divisors(number: int) -> list[int]:
    """All whole numbers that divide `number`."""
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def make_mesh(fsdp: int = 1, tensor: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over `devices`, all of them by default. What is left over is data parallel."""
    devices = devices or jax.devices()
    if len(devices) % (fsdp * tensor):
        raise UserError(
            f"parallel.fsdp={fsdp} times parallel.tensor={tensor} does not divide the number of "
            f"devices, {len(devices)}. Their product can be: "
            f"{', '.join(map(str, divisors(len(devices))))}."
        )
    sizes = (len(devices) // (fsdp * tensor), fsdp, tensor)
    if devices[0].platform == "tpu":
        return jax.make_mesh(sizes, AXES, (AxisType.Auto,) * 3, devices=devices)
    # In host order, so that the chattiest axes, which come last, stay inside a host.
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    return Mesh(np.reshape(ordered, sizes), AXES, axis_types=(AxisType.Auto,) * 3)


def batch_shares(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts the mesh cuts a batch."""
    return math.prod(mesh.shape.get(name, 1) for name in RULES["batch"])


def partition(
    mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[str | None]
) -> PartitionSpec:
    """How to split an array with these logical axes. A size that does not divide stays whole."""
    parts = []
    for size, axis in zip(shape, axes, strict=False):
        names = tuple(name for name in RULES.get(axis or "", ()) if mesh.shape.get(name, 1) > 1)
        fits = names and size % math.prod(mesh.shape[name] for name in names) == 0
        parts.append(names if fits else None)
    return PartitionSpec(*parts)


def shardings(mesh: Mesh, specs: Specs) -> Any:
    """A sharding for each parameter."""
    return jax.tree.map(
        lambda spec: NamedSharding(mesh, partition(mesh, spec.shape, spec.axes)), specs
    )


def current_mesh() -> AbstractMesh | None:
    """The mesh from `jax.set_mesh`, if it has several devices and the compiler shards over it."""
    mesh = jax.sharding.get_abstract_mesh()
    automatic = all(kind == AxisType.Auto for kind in mesh.axis_types)
    return mesh if automatic and mesh.size > 1 and set(AXES) & set(mesh.axis_names) else None


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the compiler how to split an intermediate value. Without a mesh it does nothing."""
    mesh = current_mesh()
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, partition(mesh, x.shape, axes))


def place(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    """Puts host arrays, the same on every host, onto the mesh. Each host sends only its share."""
    return jax.tree.map(lambda x: put(x, NamedSharding(mesh, partition(mesh, x.shape, axes))), tree)


def put(x: Any, sharding: Any) -> jax.Array:
    """Like `jax.device_put`, but several hosts do not gather and compare their copies of `x`."""
    if sharding is None or not isinstance(x, np.ndarray):
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def fetch(tree: Any) -> Any:
    """Whole NumPy arrays on every host. With several hosts, all must call it together."""

    def get(x: Any) -> np.ndarray:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(get, tree)
