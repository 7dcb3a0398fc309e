"""Finds a run's checkpoints that are whole, and reads them. Using a model needs no more."""

import contextlib
import dataclasses
import functools
import json
import logging
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import tensorstore
from etils import epath
from jax.sharding import Mesh

from transformer import models, sharding
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.config.model import NARROW
from transformer.errors import UserError, is_out_of_memory
from transformer.params import Params
from transformer.report import log
from transformer.training import folder as folders
from transformer.training import hosts

Loaded = TypeVar("Loaded")
Parts = dict[str, Any]
COMMITTED = "commit_success.txt"
"""A file system renames a finished checkpoint into place. In a bucket, this file marks it."""


@dataclass
class Progress:
    """What the loop knows beyond the train state. A checkpoint holds both, so they agree."""

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    stale: int = 0
    """Validations since the best one."""
    loss_sum: float = 0.0
    """Over the steps since the last line of metrics."""
    loss_weight: float = 0.0
    validated_step: int | None = None


class Saved:
    """The checkpoints of one run, for reading. A damaged one is skipped, with a warning."""

    def __init__(self, run: epath.Path) -> None:
        self.folder = run / "checkpoints"
        self._damaged: set[int] = set()
        # Orbax warns on the root logger about defaults that a user of ours cannot change.
        logging.getLogger("absl").setLevel(logging.ERROR)

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, latest first."""
        paths = self.folder.iterdir() if self.folder.exists() else []
        numbered = (path for path in paths if path.name.isdecimal())
        complete = (x for x in numbered if not folders.in_bucket(x) or (x / COMMITTED).exists())
        return sorted((int(path.name) for path in complete), reverse=True)

    def progress(self) -> Progress:
        """That of the latest checkpoint not known to be damaged. No weights are read."""
        return self._first_whole(self.steps(), self._metadata)[0]

    def weights(self, config: ModelConfig, mesh: Mesh, best: bool) -> tuple[Params, Progress]:
        """The best weights that are whole, or the latest, and the progress at their step."""
        specs = models.spec(config)
        abstract = jax.tree.map(
            lambda spec, placed: jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=placed),
            specs,
            sharding.shardings(mesh, specs),
        )
        steps = self._best_first() if best else self.steps()
        parts, progress = self._first_whole(steps, self._read, {"weights": abstract})
        return parts["weights"], progress

    def _metadata(self, step: int) -> tuple[Progress, dict[str, int]]:
        content = (self.folder / str(step) / "_CHECKPOINT_METADATA").read_bytes()
        stored = json.loads(content)["custom_metadata"]
        progress, checksums = msgspec.convert(stored["progress"], Progress), stored["checksums"]
        if checksum(stored["progress"]) != checksums["progress"] or progress.step != step:
            raise ValueError("its metadata is not what was saved")
        return progress, checksums

    def _read(self, step: int, abstract: Parts) -> tuple[Parts, Progress]:
        progress, checksums = self._metadata(step)
        path = self.folder / str(step)
        if list(abstract) == ["weights"] and hosts.is_alone() and not folders.in_bucket(path):
            # Only a short cut: if it fails, it is for Orbax to say that the checkpoint is damaged.
            with contextlib.suppress(ValueError):
                weights = _read_directly(
                    path / "weights", abstract["weights"], checksums["weights"]
                )
                return {"weights": weights}, progress
        parts = _read_with_orbax(path, abstract)
        sums = sharding.fetch(digest(parts))[1]
        if any(checksums[name] != sums[name] for name in abstract):
            raise ValueError("its numbers are not those that were saved")
        return parts, progress

    def _best_first(self) -> Iterator[int]:
        steps = self.steps()
        for step in steps:
            found = self._unless_damaged(self._metadata, step)
            if found and found[0].best_step is not None:
                yield found[0].best_step
        yield from steps

    def _first_whole(self, steps: Iterable[int], read: Callable[..., Loaded], *rest: Any) -> Loaded:
        for step in steps:
            if (found := self._unless_damaged(read, step, *rest)) is not None:
                return found
        cause = "no checkpoint that can be read" if self._damaged else "no checkpoint yet"
        raise UserError(f"{self.folder.parent} has {cause}.")

    def _unless_damaged(self, read: Callable[..., Loaded], step: int, *rest: Any) -> Loaded | None:
        if step in self._damaged:
            return None
        try:
            return read(step, *rest)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._damaged.add(step)
            reason = str(error).partition("\n")[0][:200]
            log.warning(f"The checkpoint of step {step} is damaged, and is skipped: {reason}")
            return None


def open_run(folder: epath.Path, checkpoint: str = "best", **changes: Any) -> Bundle:
    """A run's model, with its `best` or `last` weights. `changes` replace fields of its config."""
    if checkpoint not in ("best", "last"):
        raise UserError(f"The checkpoint is best or last, not {checkpoint!r}.")
    described = folders.read(folder)[1]
    config = dataclasses.replace(described.config, **changes)
    params = Saved(folder).weights(config, sharding.make_mesh(), checkpoint == "best")[0]
    if config.precision in NARROW:
        params = sharding.fetch(params)  # The devices will need only the narrow ones.
    return dataclasses.replace(described, params=params, config=config)


def checksum(stored: dict[str, Any]) -> int:
    """That of a checkpoint's metadata."""
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())


@jax.jit
def digest(parts: Parts) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether all numbers are finite, and each part's sum of bits, the same on any mesh."""
    finite, sums = jnp.array(True), dict.fromkeys(parts, jnp.uint32(0))
    for name, part in parts.items():
        # Arrays of one shape share a reduction, so compilation time does not grow with depth.
        alike = defaultdict(list)
        for x in jax.tree.leaves(part):
            alike[x.shape].append(x)
        for arrays in alike.values():
            finite &= functools.reduce(operator.and_, map(jnp.isfinite, arrays)).all()
            sums[name] += functools.reduce(operator.add, (x.view(jnp.uint32) for x in arrays)).sum()
    return finite, sums


def _read_directly(path: epath.Path, abstract: Params, expected: int) -> Params:
    """Reads Orbax's arrays with its storage library, which spares importing Orbax."""
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 2**24}})
    leaves, structure = jax.tree.flatten_with_path(abstract)
    names = (jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in leaves)
    opened = [
        tensorstore.open(
            {"driver": "zarr3", "kvstore": store | {"path": name}, "recheck_cached_data": "open"},
            read=True,
            shape=leaf.shape,
            dtype=leaf.dtype,
            context=context,
        )
        for name, (_, leaf) in zip(names, leaves, strict=True)
    ]
    arrays = [reading.result() for reading in [x.result().read() for x in opened]]
    if sum(int(x.view(np.uint32).sum(dtype=np.uint32)) for x in arrays) % 2**32 != expected:
        raise ValueError("its numbers are not those that were saved")
    # One at a time, so that the host's copy goes as the device's comes.
    placed = [jax.device_put(arrays.pop(0), leaf.sharding) for _, leaf in leaves]
    return jax.tree.unflatten(structure, placed)


def _read_with_orbax(path: epath.Path, abstract: Parts) -> Parts:
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    if jax.process_count() > 1:
        # Without Orbax's barriers, where the others would wait for a host whose shard is bad.
        context.multiprocessing.active_processes = {jax.process_index()}
    with hosts.failing_together(), context:
        return ocp.load_checkpointables(path, abstract)
