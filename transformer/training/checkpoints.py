"""Orbax checkpoints: `checkpoints/STEP` for the two latest steps, and for the best."""

import dataclasses
import functools
import json
import logging
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import msgspec
from etils import epath
from jax.sharding import Mesh
from orbax.checkpoint import v1 as ocp

from transformer import models, sharding
from transformer.config import ModelConfig
from transformer.errors import RunError, UserError
from transformer.params import Params
from transformer.report import log
from transformer.training import costs, hosts
from transformer.training.folder import in_bucket
from transformer.training.step import TrainState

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


class Checkpoints:
    """The checkpoints of one run. Only the job that holds the run's lock may change them."""

    def __init__(self, run: epath.Path) -> None:
        self.folder = run / "checkpoints"
        self._previous: Progress | None = None
        self._saving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._damaged: set[int] = set()
        self._metadata = functools.cache(self._read_metadata)  # Orbax opens every array for it.
        # Orbax warns on the root logger about defaults that a user of ours cannot change.
        logging.getLogger("absl").setLevel(logging.ERROR)

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, latest first."""
        paths = self.folder.iterdir() if self.folder.exists() else []
        numbered = (path for path in paths if path.name.isdecimal())
        complete = (path for path in numbered if not in_bucket(path) or (path / COMMITTED).exists())
        return sorted((int(path.name) for path in complete), reverse=True)

    def save(self, state: TrainState, progress: Progress) -> None:
        """Starts a save, after which `state` may be donated. `wait` says how it went."""
        self.wait()
        parts, progress = _parts(state), dataclasses.replace(progress)
        begin = functools.partial(self._begin, progress, _digest(parts))
        # Between hosts, Orbax begins with collectives, which must keep their place among the steps.
        if jax.process_count() == 1 and costs.has_room_for(parts):
            copy = _copy(parts)
            self._saving = self._thread.submit(lambda: self._complete(progress, begin(copy)))
        else:
            self._saving = self._thread.submit(self._complete, progress, begin(parts))

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it failed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def is_saving(self) -> bool:
        """Whether a save is in progress. It raises the error of one that has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()
        return self._saving is not None

    def progress(self) -> Progress:
        """That of the latest checkpoint not known to be damaged. No weights are read."""
        return self._first_whole(self.steps(), self._metadata)[0]

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        """The latest checkpoint that is whole, in the shardings of `abstract`."""
        parts, progress = self._first_whole(self.steps(), self._read, _parts(abstract))
        self._previous = dataclasses.replace(progress)
        if progress.best_step not in self.steps():
            progress.best_step = progress.best_score = None
        return _whole(abstract, parts), progress

    def weights(self, config: ModelConfig, mesh: Mesh, best: bool) -> tuple[Params, Progress]:
        """The best weights that are whole, or the latest, and the progress at their step."""
        steps = self._best_first() if best else self.steps()
        parts, progress = self._first_whole(steps, self._read, _weights_part(config, mesh))
        return parts["weights"], progress

    def clear_after(self, step: int) -> None:
        """Removes unfinished saves, and sets aside the damaged checkpoints that follow `step`."""
        if hosts.is_first() and self.folder.exists():
            complete = self.steps()
            for path in list(self.folder.iterdir()):
                if path.name.isdecimal() and int(path.name) in complete:
                    if int(path.name) > step:
                        path.rename(self.folder / f"damaged-{path.name}-{secrets.token_hex(2)}")
                elif path.name[0].isdecimal():
                    path.rmtree()
        self._damaged = {earlier for earlier in self._damaged if earlier <= step}
        self._metadata.cache_clear()
        hosts.wait_for_all("checkpoints cleared")

    def _begin(self, progress: Progress, digest: Any, parts: Parts) -> Any:
        """Returns once the numbers are off the devices."""
        finite, sums = sharding.fetch(digest)
        if not finite:
            raise diverged(progress.step)
        stored = dataclasses.asdict(progress)
        checksums = {name: int(x) for name, x in sums.items()} | {"progress": _checksum(stored)}
        try:
            return ocp.save_checkpointables_async(
                self.folder / str(progress.step),
                parts,
                custom_metadata={"progress": stored, "checksums": checksums},
            )
        except Exception as error:
            raise _not_saved(progress.step, error) from error

    def _complete(self, progress: Progress, response: Any) -> None:
        """Older checkpoints go only once the new one is whole."""
        try:
            response.result()
        except Exception as error:
            raise _not_saved(progress.step, error) from error
        kept, self._previous = [progress, self._previous or progress], progress
        if hosts.is_first():
            for step in set(self.steps()) - {x for k in kept for x in (k.step, k.best_step)}:
                _remove(self.folder / str(step))

    def _read_metadata(self, step: int) -> tuple[Progress, dict[str, int]]:
        stored = ocp.checkpointables_metadata(self.folder / str(step)).custom_metadata
        progress, checksums = msgspec.convert(stored["progress"], Progress), stored["checksums"]
        if _checksum(stored["progress"]) != checksums["progress"] or progress.step != step:
            raise ValueError("its metadata is not what was saved")
        return progress, checksums

    def _read(self, step: int, abstract: Parts) -> tuple[Parts, Progress]:
        progress, checksums = self._metadata(step)
        context = ocp.Context()
        if jax.process_count() > 1:
            # Without Orbax's barriers, where the others would wait for a host whose shard is bad.
            context.multiprocessing.active_processes = {jax.process_index()}
        with hosts.failing_together(), context:
            parts = ocp.load_checkpointables(self.folder / str(step), abstract)
        sums = sharding.fetch(_digest(parts))[1]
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
            if costs.is_out_of_memory(error):
                raise
            self._damaged.add(step)
            reason = str(error).partition("\n")[0][:200]
            log.warning(f"The checkpoint of step {step} is damaged, and is skipped: {reason}")
            return None


def validated_weights(state: TrainState) -> Params:
    """The weights that are validated and used: the moving average, if there is one."""
    return state.params if state.average is None else state.average


def diverged(step: int) -> RunError:
    """The error for numbers that are no longer finite."""
    return RunError(
        f"Training diverged at step {step}: the loss or the weights are not finite. Nothing was "
        "saved from it. Lower optimizer.learning_rate and optimizer.muon_learning_rate, and run "
        "the command again to resume."
    )


def _not_saved(step: int, error: Exception) -> RunError:
    return RunError(f"Saving step {step} failed, and earlier checkpoints are intact: {error}")


def _remove(path: epath.Path) -> None:
    """It first stops being a checkpoint, so that a kill cannot leave half of one."""
    if in_bucket(path):
        (path / COMMITTED).unlink()
    else:
        path = path.rename(path.parent / f"{path.name}.deleted")
    path.rmtree()


def _checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())


def _weights_part(config: ModelConfig, mesh: Mesh) -> Parts:
    specs = models.spec(config)
    abstract = jax.tree.map(
        lambda spec, placement: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=placement),
        specs,
        sharding.shardings(mesh, specs),
    )
    return {"weights": abstract}


def _rest(state: TrainState) -> TrainState:
    return state.replace(**{"params" if state.average is None else "average": None})


def _parts(state: TrainState) -> Parts:
    """`weights` apart from the rest, so that using a model reads nothing else."""
    leaves = jax.tree.leaves_with_path(_rest(state))
    rest = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    return {"weights": validated_weights(state), "training": rest}


def _whole(abstract: TrainState, parts: Parts) -> TrainState:
    leaves = [parts["training"][name] for name in _parts(abstract)["training"]]
    rest = jax.tree.unflatten(jax.tree.structure(_rest(abstract)), leaves)
    return rest.replace(**{"params" if abstract.average is None else "average": parts["weights"]})


@jax.jit
def _copy(parts: Parts) -> Parts:
    return jax.tree.map(jnp.copy, parts)


@jax.jit
def _digest(parts: Parts) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether all numbers are finite, and each part's sum of bits, the same on any mesh."""
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(parts)]).all()
    return finite, {
        name: jnp.stack([x.view(jnp.uint32).sum() for x in jax.tree.leaves(part)]).sum()
        for name, part in parts.items()
    }
