"""Starting, resuming and opening runs."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator

import jax
from etils import epath

from transformer import sharding, tasks
from transformer.bundle import Bundle, write_whole
from transformer.config import RunConfig
from transformer.config.loading import Settings
from transformer.data.sources import open_split
from transformer.errors import UserError, is_out_of_memory
from transformer.report import log
from transformer.tasks.base import Evaluation, Scores, format_scores
from transformer.training import folder as folders
from transformer.training import hosts, plan
from transformer.training.checkpoints import Checkpoints
from transformer.training.loop import Loop, is_finished
from transformer.training.metrics import MetricsLog, draw_curve
from transformer.training.saved import Progress
from transformer.training.trainer import Trainer

Loader = Callable[[str], Bundle]


def new_trainer(settings: Settings, load: Loader) -> tuple[Trainer, Bundle | None]:
    """A new run's trainer, and the model that `init_from` names."""
    name = plan.asked(settings, "init_from")
    parent = load(name) if name else None
    return Trainer(plan.begin(settings, parent)), parent


def train(settings: Settings, out: str, load: Loader) -> Bundle:
    """Trains in `out` to the end, from its latest checkpoint if any. Returns the best model."""
    folder = folders.locate(out)
    with folders.claimed(folder), explaining_memory():
        checkpoints = Checkpoints(folder)
        resuming = folders.is_run(folder) and bool(checkpoints.steps())
        best = _finished(settings, out, checkpoints) if resuming else None
        if best is None:
            best = _train(settings, out, checkpoints, None if resuming else load)
        # Whichever of these a kill prevented is made up for when the command is run again.
        if hosts.is_first() and not (folder / folders.CURVE).exists():
            draw_curve(folder)
        if not (folder / folders.SCORES).exists():
            config = plan.revise(settings, folders.read_record(folder))[0]
            _store_scores(folder, _test_scores(config, best))
        return best


def _train(settings: Settings, out: str, checkpoints: Checkpoints, load: Loader | None) -> Bundle:
    """Resumes if there is no `load`."""
    folder = folders.locate(out)
    if load is None:
        trainer = Trainer(plan.resume(settings, *folders.read(folder)))
        log.info(trainer.describe())
        state, so_far = checkpoints.restore(trainer.abstract)
        if so_far.step >= trainer.plan.steps:
            raise UserError(
                f"The run is at step {so_far.step:,}, and this asks for {trainer.plan.steps:,}. "
                f"To end it now, set train.steps={so_far.step + 1}."
            )
        rate = trainer.learning_rate(so_far.step + 1)
        log.info(f"Resuming after step {so_far.step:,}, with a learning rate of {rate:.3g}.")
    else:
        trainer, parent = new_trainer(settings, load)
        log.info(trainer.describe())
        state, so_far = trainer.initial_state(parent), Progress()
        del parent

    folders.write(folder, trainer.plan.record, trainer.bundle({}), resuming=load is None)
    checkpoints.clear_after(so_far.step)
    metrics = MetricsLog(folder, so_far.step if load is None else None)
    Loop(trainer, checkpoints, so_far, metrics).run(state)
    del state
    hosts.wait_for_all("training ended")

    weights, chosen = checkpoints.weights(trainer.model, trainer.mesh, best=True)
    best = trainer.bundle(weights)
    log.info(f"The best weights are those of step {chosen.step:,}, in {out}.")
    if samples := trainer.plan.prepared.samples(best):
        log.info(f"Samples:\n{samples}")
    return best


def _finished(settings: Settings, out: str, checkpoints: Checkpoints) -> Bundle | None:
    """The best model, if no training is left. Changes to decoding and test data are applied."""
    folder = folders.locate(out)
    record, described = folders.read(folder)
    config = plan.revise(settings, record)[0]
    steps = plan.total_steps(config, record.rows)
    if not is_finished(config.train, steps, checkpoints.progress()):
        return None
    mesh = sharding.make_mesh(config.parallel.fsdp, config.parallel.tensor)
    weights, latest = checkpoints.weights(config.model, mesh, best=False)
    if not is_finished(config.train, steps, latest):
        return None  # The last checkpoint is damaged.
    if latest.best_step != latest.step:
        weights = checkpoints.weights(config.model, mesh, best=True)[0]

    amended = plan.amend_finished(settings, record, described)
    usage = dataclasses.replace(described.usage, decode=config.decode)
    best = Bundle(weights, config.model, described.tokenizer, usage)
    if amended != record:
        scores = _test_scores(config, best)  # Bad test data must leave all as it was.
        stored = dataclasses.replace(best, config=described.config)
        folders.write(folder, amended, stored, resuming=True)
        _store_scores(folder, scores)
    checkpoints.clear_after(latest.step)
    keys = "train.steps or train.epochs" if latest.step >= steps else "train.patience"
    log.info(f"The run in {out} is finished, at step {latest.step:,}. To go on, raise {keys}.")
    return best


def _test_scores(config: RunConfig, best: Bundle) -> Scores | None:
    if not _has_test_data(config):
        return None
    return tasks.of_run(config).evaluate(best, Evaluation(config.data, config.decode))


def _store_scores(folder: epath.Path, scores: Scores | None) -> None:
    if scores is None:
        return
    hosts.wait_for_all("test data scored")
    if hosts.is_first():
        write_whole(folder / folders.SCORES, (json.dumps(scores, indent=2) + "\n").encode())
    hosts.wait_for_all("test scores stored")
    log.info(f"Test scores:\n{format_scores(scores)}")


def _has_test_data(config: RunConfig) -> bool:
    data = config.data
    if data.train is not None or data.test is not None:
        return data.test is not None
    return open_split(data, "test", tasks.of_run(config).fields) is not None


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns the compiler's out-of-memory error into one that names the keys to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        raise UserError(
            "A device ran out of memory. These need less and give the same result: a higher "
            "train.microbatches, model.remat=true, or parallel.fsdp over several devices. "
            "Otherwise lower train.batch_size or data.row_length. --dry-run shows the memory "
            f"that a config needs.\n{str(error).splitlines()[0]}"
        ) from error
