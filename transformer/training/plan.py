"""From what the user asked for to a whole config, for a new run or one that resumes."""

import dataclasses
import difflib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformer import models, tasks
from transformer.bundle import Bundle
from transformer.config import EXECUTION_KEYS, RunConfig, loading
from transformer.config.loading import Settings, flatten, merge
from transformer.errors import UserError, suggest
from transformer.layers import positions
from transformer.ops import kernels, precision
from transformer.report import log, quiet
from transformer.tasks.base import Prepared
from transformer.training.folder import Record

TUNABLE_MODEL_KEYS = ("dropout", "attention_dropout", *EXECUTION_KEYS)
HEAD_KEYS = ("head", "classes", "pooler", "pooling")

RESUMABLE = (
    *(f"model.{key}" for key in TUNABLE_MODEL_KEYS),
    *(f"optimizer.{key}" for key in ("learning_rate", "muon_learning_rate", "schedule")),
    *(
        f"optimizer.{key}"
        for key in ("warmup_steps", "decay_fraction", "weight_decay", "clip_norm")
    ),
    *(f"train.{key}" for key in ("steps", "epochs", "patience", "microbatches", "profile")),
    *(f"train.{key}" for key in ("log_every", "validate_every", "checkpoint_every")),
    "data.",
    "decode.",
    "parallel.",
)
"""Keys, or whole sections, that may change on resume. The data must still give the same rows."""
AFTER_TRAINING = ("data", "decode")
"""The sections that still matter to a finished run."""


@dataclass(frozen=True)
class Plan:
    """A run, ready to start."""

    config: RunConfig
    prepared: Prepared
    record: Record

    @property
    def steps(self) -> int:
        """The number of updates."""
        return total_steps(self.config, self.record.rows)


def total_steps(config: RunConfig, rows: int) -> int:
    """The number of updates that `config` asks for."""
    train = config.train
    return train.steps or math.ceil(train.epochs * rows / train.batch_size)


def resolve(
    settings: Settings, defaults: Any = (), inherited: Any = (), facts: Any = ()
) -> RunConfig:
    """Later layers win: defaults, the shipped config, a parent model, the user, and the data."""
    task = tasks.of_run(loading.build({"task": asked(settings, "task") or RunConfig.task}))
    user = settings.user
    if "epochs" in user.get("train", {}):
        user = merge({"train": {"steps": None}}, user)
    natural = {"model": {"family": task.families[0], "head": task.head}}
    layers = natural, dict(defaults), settings.shipped, dict(inherited), user, dict(facts)
    config: RunConfig = loading.build(merge(*layers))
    precision.check_trainable(config.model.precision)
    return config


def provisional(settings: Settings, inherited: Any = ()) -> RunConfig:
    """The config as far as it is known before the data is read. Wrong names are refused here."""
    # The data may yet choose the width or the heads, so the two cannot be checked together.
    neutral = {"model": {"head_size": 2, "key_value_heads": None}}
    known = all(asked(settings, f"model.{key}") for key in ("width", "heads"))
    config = resolve(settings, (), inherited, () if known else neutral)
    task, model = tasks.of_run(config), config.model
    models.family(model)
    positions.encoding(model)
    kernels.check_name(model.kernel)
    if model.family in models.FAMILIES and not task.fits(model):
        raise UserError(
            f"task={config.task} needs model.family={' or '.join(task.families)} and "
            f"model.head={task.head}, and this model has {model.family} and {model.head}."
        )
    if config.train.best_by not in ("loss", *task.scores):
        choices = suggest(config.train.best_by, ("loss", *task.scores))
        raise UserError(f"train.best_by cannot be {config.train.best_by} for this task. {choices}")
    return config


def begin(settings: Settings, parent: Bundle | None) -> Plan:
    """Prepares the data of a new run."""
    inherited = _inherit(settings, parent) if parent else {}
    prepared = _prepare(provisional(settings, inherited), parent)
    config = resolve(settings, prepared.defaults, inherited, prepared.facts)
    for key, value in flatten(prepared.facts).items():
        if flatten(settings.user).get(key) not in (None, 0, value):
            hint = " Set tokenizer.vocab_size instead." if key == "model.vocab_size" else ""
            raise UserError(f"{key} follows from the data, which makes it {value}.{hint}")
    if parent:
        optimizer = _gentler(config) | prepared.tuning
        inherited = merge(inherited, {"optimizer": optimizer, "init_from": config.init_from})
        config = resolve(settings, prepared.defaults, inherited, prepared.facts)
    record = Record(
        config=_stored(config),
        defaults=prepared.defaults,
        inherited=inherited,
        facts=prepared.facts,
        rows=prepared.train.rows,
        data_fingerprint=prepared.fingerprint,
        data_summary=prepared.summary,
    )
    return Plan(config, prepared, record)


def revise(settings: Settings, record: Record) -> tuple[RunConfig, dict[str, str]]:
    """The config for resuming, and what it changes. A change that breaks the run is refused."""
    config = resolve(settings, record.defaults, record.inherited, record.facts)
    before = flatten(loading.to_settings(loading.build(record.config)))
    after = flatten(_stored(config))
    changes = {
        key: f"{key}: {before.get(key)} -> {after.get(key)}"
        for key in sorted(before | after)
        if before.get(key) != after.get(key)
    }
    refused = [change for key, change in changes.items() if not key.startswith(RESUMABLE)]
    if refused:
        raise _cannot_resume("these settings differ", "\n  ".join(["", *refused]))
    return config, changes


def resume(settings: Settings, record: Record, described: Bundle) -> Plan:
    """Prepares the data again, with the run's own tokenizer, and checks that it is the same."""
    config, changes = revise(settings, record)
    prepared = _prepare(provisional(settings, record.inherited), described)
    _refuse_other_data(record, prepared)
    for change in changes.values():
        log.info(f"Changed {change}")
    return Plan(config, prepared, dataclasses.replace(record, config=_stored(config)))


def amend_finished(settings: Settings, record: Record, described: Bundle) -> Record:
    """A finished run's record, with the changes that still matter. The others are reported.

    It keeps the run from passing for one on other data. Its own data may be gone.
    """
    config, changes = revise(settings, record)
    try:
        with quiet():
            prepared = _prepare(provisional(settings, record.inherited), described)
    except UserError:
        if any(key.startswith("data.") and key != "data.test" for key in changes):
            raise
    else:
        _refuse_other_data(record, prepared)
    applied = [key for key in changes if key.startswith(AFTER_TRAINING)]
    for key, change in changes.items():
        log.info(
            f"Changed {change}" if key in applied else f"No effect on a finished run: {change}"
        )
    if not applied:
        return record
    stored = _stored(config)
    sections = {name: stored[name] for name in AFTER_TRAINING}
    return dataclasses.replace(record, config=record.config | sections)


def _refuse_other_data(record: Record, prepared: Prepared) -> None:
    if prepared.fingerprint != record.data_fingerprint:
        lines = difflib.ndiff(record.data_summary.splitlines(), prepared.summary.splitlines())
        difference = [line for line in lines if line[0] in "+-"] or ["The counts are the same."]
        raise _cannot_resume("its data has changed", "\n  ".join(["", *difference]))


def _prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    return tasks.of_run(config).prepare(config, parent)


def asked(settings: Settings, key: str) -> Any:
    """The value that a config or the user gives a dotted key, if any does."""
    return flatten(merge(settings.shipped, settings.user)).get(key)


def _cannot_resume(reason: str, difference: str) -> UserError:
    return UserError(
        f"The run in this folder cannot be resumed, because {reason}:{difference}\n"
        "Undo that, or start a new run with another --out. init_from= keeps these weights."
    )


def _stored(config: RunConfig) -> dict[str, Any]:
    """The settings, with paths to data that hold from any working directory."""
    settings = loading.to_settings(config)
    for key in ("train", "valid", "test"):
        files = settings["data"][key]
        if files is not None:
            absolute = [
                str(Path(f).absolute()) for f in ([files] if isinstance(files, str) else files)
            ]
            settings["data"][key] = absolute[0] if isinstance(files, str) else absolute
    return settings


def _inherit(settings: Settings, parent: Bundle) -> dict[str, Any]:
    """The parent's architecture, but for its head and for how it is trained and executed."""
    architecture = loading.to_settings(parent.config)
    for key in (*TUNABLE_MODEL_KEYS, "head", "classes"):
        del architecture[key]
    if (
        resolve(settings, (), {"model": architecture}).model.head
        == "classifier"
        != parent.config.head
    ):
        del architecture["pooler"], architecture["pooling"]  # The task chooses a new head's.
    own = loading.to_settings(resolve(settings, (), {"model": architecture}).model)
    for key, value in architecture.items():
        if own[key] != value and key not in HEAD_KEYS:
            raise UserError(f"init_from keeps the architecture, whose model.{key} is {value}.")
    if settings.user.get("tokenizer"):
        log.warning("init_from keeps the parent's tokenizer, so the tokenizer keys are ignored.")
    prefix = {"data": {"prefix": parent.usage.prefix}} if parent.usage.prefix else {}
    return {"model": architecture} | prefix


def _gentler(config: RunConfig) -> dict[str, Any]:
    """Fine-tuning defaults: AdamW, at a rate that is lower for a wider model."""
    rate = min(config.optimizer.learning_rate / 10, 0.04 / config.model.width)
    muon_rate = config.optimizer.muon_learning_rate / 10
    return {"name": "adamw", "learning_rate": float(f"{rate:.2g}"), "muon_learning_rate": muon_rate}
