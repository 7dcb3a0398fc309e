"""Our packed rows as PyTorch trains on them: one example to a row, in batches sorted by length."""

import dataclasses
import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from transformer.models.losses import Batch
from transformer.tasks.base import Split
from transformer.training.trainer import Trainer

IGNORED = -100
MOST_ROWS = 1024

Example = tuple[np.ndarray, ...]
"""The inputs, and then the labels."""


def write_for_peer(trainer: Trainer, path: Path) -> None:
    """Stores the configs, a batch for each step with as many labels as ours, and validation's."""
    config, prepared, steps = trainer.config, trainer.plan.prepared, trainer.plan.steps
    train, valid = (_batches(x, config.train.batch_size) for x in (prepared.train, prepared.valid))
    # Sorting the whole split leaves little padding. The steps sample its lengths evenly.
    chosen = [train[int((step + 0.5) * len(train) / steps)] for step in range(steps)]
    model = dataclasses.asdict(config.model) | {"hidden_width": config.model.hidden_width}
    content = {"model": model, "optimizer": dataclasses.asdict(config.optimizer)}
    path.write_bytes(pickle.dumps(content | {"train": chosen, "valid": valid}))


def _batches(split: Split, batch_size: int) -> list[list[np.ndarray]]:
    # From all over the split, since packing puts the longest examples first.
    indices = np.random.default_rng(0).permutation(split.rows)[:MOST_ROWS]
    batch = split.take(indices, indices.astype(np.uint64))
    examples = sorted(examples_of(batch), key=lambda example: [x.size for x in example])
    labels = np.cumsum([np.sum(example[-1] != IGNORED) for example in examples])
    groups = np.maximum(labels - 1, 0) * len(indices) // (labels[-1] * batch_size)
    return [_padded([examples[n] for n in np.flatnonzero(groups == g)]) for g in np.unique(groups)]


def examples_of(batch: Batch) -> Iterator[Example]:
    """Each example that is packed in a batch of any task."""
    for number in range(len(batch["labels"])):
        row = {name: x[number] for name, x in batch.items()}
        labels = np.where(row.get("weights", 1), row["labels"], IGNORED)
        if "images" in row:
            yield row["images"], labels
        elif "source_tokens" in row:
            for segment in range(1, row["target_segments"].max() + 1):
                source, target = (row[f"{x}_segments"] == segment for x in ("source", "target"))
                yield row["source_tokens"][source], row["target_tokens"][target], labels[target]
        elif "segment_ids" not in row:
            yield row["tokens"], labels
        else:
            yield from _segments(row, labels)


def _segments(row: Batch, labels: np.ndarray) -> Iterator[Example]:
    tokens, segments = row["tokens"], row["segment_ids"]
    if "places" in row:
        counts, given = labels != IGNORED, labels
        labels = np.full(len(tokens), IGNORED)
        labels[row["places"][counts]] = given[counts]
    for segment in range(1, segments.max() + 1):
        yield tokens[segments == segment], labels[segments == segment]


def _padded(examples: list[Example]) -> list[np.ndarray]:
    *inputs, labels = zip(*examples, strict=True)
    return [*(_stack(column, 0) for column in inputs), _stack(labels, IGNORED)]


def _stack(column: Example, fill: int) -> np.ndarray:
    if column[0].ndim != 1:
        return np.stack(column)
    length = max(map(len, column))
    return np.stack([np.pad(x, (0, length - len(x)), constant_values=fill) for x in column])
