"""Safetensors files, and the links between their tensors and our parameters."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from transformer import sharding
from transformer.errors import UserError
from transformer.params import Params, Specs

WEIGHTS = "model.safetensors"
_FLOATS = ("F32", "BF16", "F16", "F64")


def _same(array: np.ndarray) -> np.ndarray:
    return array


@dataclass(frozen=True)
class Layout:
    """How a file arranges an array, as the way there and the way back."""

    stored: Callable[[np.ndarray], np.ndarray] = _same
    ours: Callable[[np.ndarray], np.ndarray] = _same


@dataclass(frozen=True)
class Link:
    """The parameters that one tensor holds. Several lie side by side along our last axis."""

    paths: tuple[str, ...]
    layout: Layout = Layout()


@dataclass(frozen=True)
class Tensor:
    """One tensor of an open file, not yet read."""

    file: Any
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    def read(self) -> np.ndarray:
        kind = self.file.get_slice(self.name).get_dtype()
        if kind not in _FLOATS:
            raise UserError(f"{self.name} is quantised to {kind}. Use the unquantised model.")
        return self.file.get_tensor(self.name)


def flatten(tree: Params | Specs) -> dict[str, Any]:
    """The leaves by their paths, such as `decoder/layers/0/mlp/up/weight`."""
    return flatten_dict(tree, sep="/")


def own_links(specs: Specs) -> dict[str, Link]:
    """Our own format, in which each parameter is stored as it is, under its path."""
    return {path: Link((path,)) for path in flatten(specs)}


@contextlib.contextmanager
def open_tensors(paths: Iterable[Path]) -> Iterator[dict[str, Tensor]]:
    """The tensors of all the files, by name."""
    with contextlib.ExitStack() as stack:
        tensors: dict[str, Tensor] = {}
        for path in paths:
            try:
                # Pages of a mapped file would stay resident, beside the arrays copied from them.
                file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise UserError(
                    f"{path} is missing or damaged ({error}). Copy or download it again."
                ) from error
            names = file.keys()
            if twice := tensors.keys() & names:
                raise UserError(f"{path} repeats tensors of another file: {listed(twice)}.")
            tensors |= {name: Tensor(file, name) for name in names}
        yield tensors


def read_params(
    tensors: Mapping[str, Tensor], links: Mapping[str, Link], specs: Specs, mesh: Mesh | None
) -> Params:
    """Float32 parameters in their shards, or on the host. Names and shapes are checked first."""
    leaves = flatten(specs)
    _check(tensors, links, leaves)
    placed: dict[str, Any] = {}
    sent: list[Any] = []
    # The largest go first, so that their passing copies are gone before memory is at its fullest.
    for name in sorted(links, key=lambda name: -math.prod(tensors[name].shape)):
        link = links[name]
        # It stays a view: XLA transposes several times faster than NumPy, while the next is read.
        whole = link.layout.ours(tensors[name].read().astype(np.float32, copy=False))
        parts = zip(link.paths, np.split(whole, len(link.paths), axis=-1), strict=True)
        jax.block_until_ready(sent)
        sent = [sharding.place(x, mesh, *leaves[path].axes) if mesh else x for path, x in parts]
        placed.update(zip(link.paths, sent, strict=True))
        del whole, parts
    return unflatten_dict(placed, sep="/")


def write_params(
    path: Path, params: Params, links: Mapping[str, Link], metadata: dict[str, str]
) -> None:
    """Writes host arrays as float32."""
    leaves = flatten(params)
    tensors = {}
    for name, link in links.items():
        parts = [leaves[part] for part in link.paths]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        stored = link.layout.stored(whole)
        # XLA transposes several times faster than NumPy.
        is_slow = not stored.flags.c_contiguous and sharding.platform() == "cpu"
        tensors[name] = jax.device_put(stored, jax.local_devices()[0]) if is_slow else stored
    tensors = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
    save_file(tensors, path, metadata)


def listed(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _check(tensors: Mapping[str, Tensor], links: Mapping[str, Link], leaves: Specs) -> None:
    faults = []
    if missing := links.keys() - tensors.keys():
        faults.append(f"lack {listed(missing)}")
    if extra := tensors.keys() - links.keys():
        faults.append(f"hold {listed(extra)}, for which the model has no place")
    for name in sorted(links.keys() & tensors.keys()):
        wanted = _stored_shape(links[name], leaves[links[name].paths[0]].shape)
        if tensors[name].shape != wanted:
            faults.append(f"give {name} the shape {tensors[name].shape} and not {wanted}")
            break
    if faults:
        raise UserError(
            f"The weights do not fit the model's config: they {'; they '.join(faults)}. "
            "Use the config that was saved with these weights."
        )


def _stored_shape(link: Link, shape: Sequence[int]) -> tuple[int, ...]:
    hollow = np.broadcast_to(False, (*shape[:-1], shape[-1] * len(link.paths)))
    return link.layout.stored(hollow).shape
