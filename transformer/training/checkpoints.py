"""Orbax checkpoints: `checkpoints/STEP` for the two latest steps, and for the best."""

import dataclasses
import functools
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from orbax.checkpoint import v1 as ocp

from transformer import sharding
from transformer.errors import RunError
from transformer.params import Params
from transformer.training import costs, hosts
from transformer.training.folder import in_bucket
from transformer.training.saved import COMMITTED, Parts, Progress, Saved, checksum, digest
from transformer.training.step import TrainState


class Checkpoints(Saved):
    """The checkpoints of one run. Only the job that holds the run's lock may change them."""

    def __init__(self, run: epath.Path) -> None:
        super().__init__(run)
        self._previous: Progress | None = None
        self._saving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def save(self, state: TrainState, progress: Progress) -> None:
        """Starts a save, after which `state` may be donated. `wait` says how it went."""
        self.wait()
        parts, progress = _parts(state), dataclasses.replace(progress)
        begin = functools.partial(self._begin, progress, digest(parts))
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

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        """The latest checkpoint that is whole, in the shardings of `abstract`."""
        parts, progress = self._first_whole(self.steps(), self._read, _parts(abstract))
        self._previous = dataclasses.replace(progress)
        if progress.best_step not in self.steps():
            progress.best_step = progress.best_score = None
        return _whole(abstract, parts), progress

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
        hosts.wait_for_all("checkpoints cleared")

    def _begin(self, progress: Progress, checked: Any, parts: Parts) -> Any:
        """Returns once the numbers are off the devices."""
        finite, sums = sharding.fetch(checked)
        if not finite:
            raise diverged(progress.step)
        stored = dataclasses.asdict(progress)
        checksums = {name: int(x) for name, x in sums.items()} | {"progress": checksum(stored)}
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
