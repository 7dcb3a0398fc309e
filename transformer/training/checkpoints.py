"""Orbax checkpoints: `checkpoints/STEP` for the two latest steps, and for the best."""

import dataclasses
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import msgspec
from jax.sharding import Mesh
from orbax.checkpoint import v1 as ocp

from transformer import models, sharding
from transformer.config import ModelConfig
from transformer.errors import RunError, UserError
from transformer.params import Params
from transformer.report import log
from transformer.training import hosts
from transformer.training.step import TrainState

Loaded = TypeVar("Loaded")
KEPT = 2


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


@dataclass
class _Metadata:
    progress: Progress
    checksums: dict[str, int]


class Checkpoints:
    """The checkpoints of one run. Only the job that holds the run's lock may save or restore."""

    def __init__(self, run: Any) -> None:
        self.folder = run / "checkpoints"
        self._saving: tuple[int, Any] | None = None
        # Orbax warns on the root logger about defaults that a user of ours cannot change.
        logging.getLogger("absl").setLevel(logging.ERROR)

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, latest first."""
        paths = self.folder.iterdir() if self.folder.exists() else []
        numbered = (path for path in paths if path.name.isdecimal())
        return sorted((int(path.name) for path in numbered if _committed(path)), reverse=True)

    def progress(self, config: ModelConfig, mesh: Mesh) -> Progress:
        """That of the latest checkpoint whose weights are whole."""
        return self._latest(lambda step: self._read(step, _weights_part(config, mesh))[1])

    def save(self, state: TrainState, progress: Progress) -> None:
        """Copies the state off the devices, and leaves the writing to a background thread."""
        self.wait()
        parts = _parts(state)
        finite, checksums = sharding.fetch(_digest(parts))
        if not finite:
            raise diverged(progress.step)
        metadata = _Metadata(progress, {name: int(value) for name, value in checksums.items()})
        try:
            response = ocp.save_checkpointables_async(
                self.folder / str(progress.step),
                parts,
                custom_metadata=dataclasses.asdict(metadata),
            )
        except Exception as error:
            raise _not_saved(progress.step, error) from error
        self._saving = progress.step, response

    def wait(self) -> None:
        """Waits for the save in progress. Older checkpoints go only once it has succeeded."""
        if self._saving is None:
            return
        (step, response), self._saving = self._saving, None
        try:
            response.result()
        except Exception as error:
            raise _not_saved(step, error) from error
        if hosts.is_first():
            self._prune()

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        """The latest checkpoint that is whole, in the shardings of `abstract`."""

        def read(step: int) -> tuple[TrainState, Progress]:
            parts, progress = self._read(step, _parts(abstract))
            return _whole(abstract, parts), progress

        return self._latest(read)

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
        hosts.wait_for_all("checkpoints cleared")

    def weights(self, config: ModelConfig, mesh: Mesh, best: bool) -> Params:
        """The weights of the best checkpoint, or of the latest."""

        def read(step: int) -> Params:
            chosen = self._metadata(step).progress.best_step if best else None
            return self._read(step if chosen is None else chosen, _weights_part(config, mesh))[0][
                "weights"
            ]

        return self._latest(read)

    def _metadata(self, step: int) -> _Metadata:
        stored = ocp.checkpointables_metadata(self.folder / str(step)).custom_metadata
        return msgspec.convert(stored, _Metadata)

    def _read(self, step: int, abstract: dict[str, Any]) -> tuple[dict[str, Any], Progress]:
        metadata = self._metadata(step)
        parts = ocp.load_checkpointables(self.folder / str(step), abstract)
        checksums = sharding.fetch(_digest(parts))[1]
        if any(metadata.checksums[name] != checksums[name] for name in abstract):
            raise ValueError("its numbers are not those that were saved")
        return parts, metadata.progress

    def _latest(self, read: Callable[[int], Loaded]) -> Loaded:
        steps = self.steps()
        for step in steps:
            try:
                return read(step)
            except Exception as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise
                reason = str(error).partition("\n")[0][:200]
                log.warning(f"The checkpoint of step {step} is damaged, and is skipped: {reason}")
        found = "no checkpoint that can be read" if steps else "no checkpoint yet"
        raise UserError(f"{self.folder.parent} has {found}.")

    def _prune(self) -> None:
        steps = self.steps()
        keep = {*steps[:KEPT], *(self._best_step(step) for step in steps[:KEPT])}
        for step in set(steps) - keep:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            (self.folder / str(step)).rename(self.folder / f"{step}.deleted").rmtree()

    def _best_step(self, step: int) -> int | None:
        return self._metadata(step).progress.best_step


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


def _committed(path: Any) -> bool:
    """A file system renames a finished checkpoint into place. A bucket cannot, and marks it."""
    return "://" not in str(path) or (path / "commit_success.txt").exists()


def _weights_part(config: ModelConfig, mesh: Mesh) -> dict[str, Any]:
    specs = models.spec(config)
    abstract = jax.tree.map(
        lambda spec, placement: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=placement),
        specs,
        sharding.shardings(mesh, specs),
    )
    return {"weights": abstract}


def _rest(state: TrainState) -> TrainState:
    return state.replace(**{"params" if state.average is None else "average": None})


def _parts(state: TrainState) -> dict[str, Any]:
    """`weights` apart from the rest, so that using a model reads nothing else."""
    leaves = jax.tree.leaves_with_path(_rest(state))
    rest = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    return {"weights": validated_weights(state), "training": rest}


def _whole(abstract: TrainState, parts: dict[str, Any]) -> TrainState:
    leaves = [parts["training"][name] for name in _parts(abstract)["training"]]
    rest = jax.tree.unflatten(jax.tree.structure(_rest(abstract)), leaves)
    return rest.replace(**{"params" if abstract.average is None else "average": parts["weights"]})


@jax.jit
def _digest(parts: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether all numbers are finite, and each part's sum of bits, the same on any mesh."""
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(parts)]).all()
    return finite, {
        name: jnp.stack([x.view(jnp.uint32).sum() for x in jax.tree.leaves(part)]).sum()
        for name, part in parts.items()
    }
