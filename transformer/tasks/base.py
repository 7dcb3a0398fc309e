"""What a task gives the trainer, and what all tasks share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from transformer import sharding
from transformer.bundle import Bundle, Usage
from transformer.config import DataConfig, DecodeConfig, ModelConfig, RunConfig
from transformer.data.holdout import read_splits
from transformer.data.lines import clean, one_line, require_unicode
from transformer.data.sources import Source, open_split
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.models import losses
from transformer.models.losses import Batch
from transformer.params import Params
from transformer.report import log
from transformer.tasks.workers import run_each

Scores = dict[str, Any]


@dataclass(frozen=True)
class Split:
    """Rows of one shape, from which batches are made."""

    rows: int
    length: int
    """Tokens in a row."""
    take: Callable[[np.ndarray, np.ndarray], Batch]
    """A pure function of row indices, and of a `uint64` seed for each. Row -1 has no weight."""


@dataclass(frozen=True)
class Prepared:
    """A run's data, and what follows from it."""

    train: Split
    valid: Split
    tokenizer: Tokenizer | None
    usage: Usage
    fingerprint: str
    """Changes exactly when the rows do."""
    summary: str
    facts: dict[str, Any]
    """Settings that the data dictates, such as `model.vocab_size`."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Settings that suit the data, for keys that no config sets. None may affect preparation."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """Optimiser settings for going on from a parent, where the usual gentle ones do not suit."""
    score: Callable[[Bundle], Scores] = lambda _: {}
    """Validation scores other than the loss."""
    samples: Callable[[Bundle], str] = lambda _: ""
    """A few outputs, to show when training ends."""


@dataclass(frozen=True)
class Evaluation:
    """What to score, and how. Each task reads the options that apply to it."""

    data: DataConfig
    """Its test split is scored, or its validation split if it has none."""
    decode: DecodeConfig
    against: Bundle | None = None
    """A second model, to test the difference from."""
    keep: Callable[[list[str]], None] = lambda _: None
    """Receives the model's output for each example."""


@dataclass(frozen=True)
class Task:
    """One thing to learn."""

    families: tuple[str, ...]
    """The model families that can learn it. The first is the default."""
    fields: tuple[str, ...]
    """What it asks a named set for."""
    prepare: Callable[[RunConfig, Bundle | None], Prepared]
    """Reads the data. Given a model to go on from, it keeps that one's tokenizer and labels."""
    evaluate: Callable[[Bundle, Evaluation], Scores]
    head: str = "none"
    """The `model.head` that it trains."""
    scores: tuple[str, ...] = ()
    """What `train.best_by` may be, besides `loss`."""
    loss: Callable[..., tuple[jax.Array, jax.Array]] = losses.loss
    has_outputs: bool = True
    """Whether `evaluate` gives an output for each example to `Evaluation.keep`."""
    compares: bool = False
    """Whether `evaluate` tests the difference from `Evaluation.against`."""
    recognises: Callable[[Bundle, DataConfig], bool] | None = None
    """For a task that shares its models with another: whether these test files are of its kind."""

    def fits(self, config: ModelConfig) -> bool:
        """Whether a model is one of this task's."""
        return config.family in self.families and config.head == self.head


def tokens_at_once(bundle: Bundle) -> int:
    """How many tokens to put through a model in one call, when not training."""
    return bundle.row_multiple * (4096 if sharding.platform() == "cpu" else 16384)


def in_order(split: Split, bundle: Bundle) -> Iterator[tuple[np.ndarray, Batch]]:
    """Every row once, in batches of one shape that the devices can share: indices, and batch."""
    size = min(split.rows, max(1, tokens_at_once(bundle) // split.length))
    size += -size % bundle.row_multiple
    for first in range(0, split.rows, size):
        indices = np.arange(first, first + size)
        real = np.where(indices < split.rows, indices, -1)
        yield real, split.take(real, indices.astype(np.uint64))


def over_split(bundle: Bundle, function: Any, split: Split, **options: Any) -> list[Any]:
    """What `bundle.run` gives for each batch of `in_order`."""
    return [found for _, found in run_each(bundle, function, in_order(split, bundle), **options)]


def total_loss(bundle: Bundle, split: Split, loss: Any = losses.loss) -> tuple[float, float]:
    """The unsmoothed loss in nats, summed over a whole split, and the number of its labels."""
    totals, weights = zip(*over_split(bundle, _batch_loss, split, loss=loss), strict=True)
    return math.fsum(totals), math.fsum(weights)


def mean_loss(bundle: Bundle, split: Split, loss: Any = losses.loss) -> float:
    """`total_loss` for each label."""
    total, weight = total_loss(bundle, split, loss)
    return total / weight if weight else float("nan")


@functools.partial(jax.jit, static_argnames="loss")
def _batch_loss(params: Params, config: ModelConfig, batch: Batch, loss: Any) -> Any:
    return loss(params, config, batch)


def evaluation_examples(
    data: DataConfig, fields: tuple[str, ...], documents: bool = False
) -> tuple[str, list[tuple[Any, ...]]]:
    """The name and the examples of the test split, or else of the validation split."""
    source: Source | None = open_split(data, "test", fields, documents=documents)
    if source is None:
        splits = read_splits(dataclasses.replace(data, test=None), fields, documents)
        name = f"held out from {splits.train.name}" if splits.held_out else splits.valid.name
        return name, splits.valid.examples()
    examples: list[tuple[Any, ...]] = []
    pieces: list[list[str]] = []
    for example in source:
        if not documents:
            examples.append(example.values)
        elif example.continues:
            pieces[-1].append(example.values[0])
        else:
            pieces.append([example.values[0]])
    examples += [("".join(document),) for document in pieces]
    if not examples:
        raise UserError(f"{source.name} holds no examples.")
    return source.name, examples


def scored_examples(lengths: np.ndarray, limit: int, truncate: bool, name: str) -> np.ndarray:
    """The indices of the examples to score. Those too long are counted, and left out or cut."""
    long = lengths > limit
    keep = np.flatnonzero(~long | truncate)
    if not len(keep):
        raise UserError(f"Every example in {name} has over {limit:,} tokens. Use --truncate.")
    if long.any():
        fate = "truncated" if truncate else "left out (--truncate scores them)"
        log.warning(
            f"Examples of over {limit:,} tokens, {fate}: {long.sum():,}, "
            f"such as example {long.argmax() + 1:,}."
        )
    return keep


def as_texts(texts: Any) -> list[str]:
    """A list of cleaned strings, from a caller's list or single string."""
    items = [texts] if isinstance(texts, str) else list(texts)
    for number, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(f"Item {number} is not text: {item!r}.")
        require_unicode(item, f"The text {item[:40]!r}")
    return [clean(item) for item in items]


def format_scores(scores: Scores) -> str:
    """One line for each score, for people to read. A list of records becomes a table."""
    rows = []
    for name, value in scores.items():
        first, *rest = _score_lines(value)
        rows += [[name, first], *(["", line] for line in rest)]
    return "\n".join(_aligned(rows))


def _score_lines(value: Any) -> list[str]:
    if not isinstance(value, list):
        return [f"{value:.4f}" if isinstance(value, float) else str(value)]
    if value and isinstance(value[0], dict):
        return _aligned([list(value[0]), *(list(record.values()) for record in value)])
    return [", ".join(map(str, value)) or "none"]


def _aligned(rows: list[list[Any]]) -> list[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
