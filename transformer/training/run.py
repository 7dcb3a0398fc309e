"""Starting, resuming and opening runs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
from etils import epath

from transformer import sharding, tasks
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.config.loading import Settings
from transformer.data.sources import open_split
from transformer.errors import UserError
from transformer.report import log
from transformer.training import folder as folders
from transformer.training import hosts, plan
from transformer.training.checkpoints import Checkpoints, Progress
from transformer.training.loop import Loop, is_finished
from transformer.training.metrics import MetricsLog, draw_curve
from transformer.training.trainer import Trainer

Loader = Callable[[str], Bundle]


def new_trainer(settings: Settings, load: Loader) -> tuple[Trainer, Bundle | None]:
    """A new run's trainer, and the model that `init_from` names."""
    name = plan.asked(settings, "init_from")
    parent = load(name) if name else None
    return Trainer(plan.begin(settings, parent)), parent


def train(settings: Settings, folder: epath.Path, load: Loader) -> Bundle:
    """Trains in `folder` to the end. Returns the best model."""
    with folders.claimed(folder), explaining_memory():
        checkpoints = Checkpoints(folder)
        resuming = folders.is_run(folder) and bool(checkpoints.steps())
        if resuming:
            record, described = folders.read(folder)
            config, changes = plan.revise(settings, record)
            so_far = checkpoints.progress(config.model, sharding.make_mesh())
            if is_finished(config.train, plan.total_steps(config, record.rows), so_far):
                plan.check_finished(settings, record, described, changes)
                log.info(
                    f"The run in {folder} is finished, at step {so_far.step:,}. To go on, raise "
                    "train.steps, train.epochs or train.patience."
                )
                return open_run(folder, config=config.model)
            trainer = Trainer(plan.resume(settings, record, described))
            state, so_far = checkpoints.restore(trainer.abstract)
        else:
            trainer, parent = new_trainer(settings, load)
            state, so_far = trainer.initial_state(parent), Progress()
            del parent

        log.info(trainer.describe())
        if resuming:
            rate = trainer.learning_rate(so_far.step + 1)
            log.info(f"Resuming after step {so_far.step:,}, with a learning rate of {rate:.3g}.")
        folders.write(folder, trainer.plan.record, trainer.bundle({}), resuming)
        checkpoints.clear_after(so_far.step)
        with MetricsLog(folder, so_far.step if resuming else None) as metrics:
            Loop(trainer, folder, so_far, metrics).run(state)
        del state
        if hosts.is_first():
            draw_curve(folder)
        hosts.wait_for_all("training ended")

        best = trainer.bundle(checkpoints.weights(trainer.model, trainer.mesh, best=True))
        log.info(f"The best weights are those of step {so_far.best_step:,}, in {folder}.")
        if samples := trainer.plan.prepared.samples(best):
            log.info(f"Samples:\n{samples}")
        return best


def has_test_data(settings: Settings, folder: epath.Path) -> bool:
    """Whether the run in `folder` has a test split to score."""
    config = plan.revise(settings, folders.read(folder)[0])[0]
    data = config.data
    if data.train is not None or data.test is not None:
        return folders.read_config(folder).data.test is not None
    return open_split(data, "test", tasks.of_run(config).fields) is not None


def open_run(
    folder: epath.Path, checkpoint: str = "best", config: ModelConfig | None = None
) -> Bundle:
    """A run's model, with its `best` or `last` weights. `config` replaces the stored one."""
    if checkpoint not in ("best", "last"):
        raise UserError(f"The checkpoint is best or last, not {checkpoint!r}.")
    described = folders.read(folder)[1]
    config = config or described.config
    params = Checkpoints(folder).weights(config, sharding.make_mesh(), checkpoint == "best")
    return dataclasses.replace(described, params=params, config=config)


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns the compiler's out-of-memory error into one that names the keys to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(
            "A device ran out of memory. These need less and give the same result: a higher "
            "train.microbatches, model.remat=true, or parallel.fsdp over several devices. "
            "Otherwise lower train.batch_size or data.row_length. --dry-run shows the memory "
            f"that a config needs.\n{str(error).splitlines()[0]}"
        ) from error
