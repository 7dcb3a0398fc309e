"""Classes: which ones a model has, and how well it tells them apart."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from transformer import models
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.data.columns import listing
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.params import Params
from transformer.report import log
from transformer.tasks.base import Evaluation, Scores, Split, over_split

CONFUSIONS = 10


def choose(train: Iterable[str], valid: Iterable[str], parent: Bundle | None) -> tuple[str, ...]:
    """The parent's labels in its order, if they cover the data, and else the data's own, sorted."""
    taught = set(train)
    found = taught | set(valid)
    known = parent.usage.labels if parent else ()
    if found <= set(known):
        return known
    if len(found) < 2:
        raise UserError(f"Every example has the label {listing(found)}. Give two or more classes.")
    if known:
        log.info(f"The parent lacks the labels {listing(sorted(found - set(known)))}.")
    if found - taught:
        log.warning(f"These labels have no training example: {listing(sorted(found - taught))}.")
    return tuple(sorted(found))


def of_model(bundle: Bundle) -> tuple[str, ...]:
    """The name of each output. Outputs that have none go by their numbers."""
    return bundle.usage.labels or tuple(map(str, range(bundle.config.classes)))


def numbered(names: Iterable[str], labels: Sequence[str]) -> np.ndarray:
    """Each name's place among the labels, or -1."""
    places = {label: place for place, label in enumerate(labels)}
    return np.fromiter((places.get(name, -1) for name in names), np.int32)


def summary(labels: Sequence[str], train: Iterable[str]) -> str:
    """One line on the classes and their balance, which is logged too."""
    counts = Counter(train)
    sizes = [counts[label] for label in labels]
    line = f"There are {len(labels):,} labels, with {min(sizes):,} to {max(sizes):,} examples each."
    log.info(line)
    if 2 * len(counts) > sum(sizes):
        log.warning("Labels have under two examples on average. Check that they are the classes.")
    return line


def fingerprint(settings: Any, *arrays: np.ndarray) -> str:
    """A hash of what JSON can hold, and of arrays."""
    digest = hashlib.sha256(json.dumps([settings, [len(array) for array in arrays]]).encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def accuracy(bundle: Bundle, split: Split) -> Scores:
    """The share of a split's labels that the model ranks first."""
    right, total = np.array(over_split(bundle, _count_right, split), np.float64).sum(0)
    return {"accuracy": float(right / total)}


def split_logits(bundle: Bundle, split: Split) -> np.ndarray:
    """The logits of every row, in order."""
    return np.concatenate(over_split(bundle, batch_logits, split))[: split.rows]


def probabilities(logits: np.ndarray) -> np.ndarray:
    """The softmax, in float64."""
    return np.exp(_log_softmax(logits))


def report(
    bundle: Bundle, name: str, truths: Sequence[str], logits: np.ndarray, options: Evaluation
) -> Scores:
    """Loss, accuracy, macro F1 and the commonest confusions. `options.keep` gets the guesses.

    A label that the model lacks is named. It counts as an error, and is left out of the loss.
    """
    labels = of_model(bundle)
    guesses = [labels[best] for best in logits.argmax(1)]
    options.keep(guesses)
    wanted = numbered(truths, labels)
    known = wanted >= 0
    losses = -_log_softmax(logits)[known, wanted[known]]
    pairs = Counter(zip(truths, guesses, strict=True))
    sizes = Counter(truths) + Counter(guesses)
    wrong = sorted((-count, *pair) for pair, count in pairs.items() if pair[0] != pair[1])
    scores = {
        "data": name,
        "examples": len(truths),
        "loss": float(losses.mean()) if known.any() else None,
        "accuracy": sum(pairs[label, label] for label in sizes) / len(truths),
        "macro_f1": sum(2 * pairs[x, x] / size for x, size in sizes.items()) / len(sizes),
        "confusions": [
            {"count": -count, "label": truth, "predicted": guess}
            for count, truth, guess in wrong[:CONFUSIONS]
        ],
    }
    if unknown := sorted(set(truths) - set(labels)):
        log.warning(
            f"{name} has labels that the model lacks: {listing(unknown)}. "
            f"Their examples count as errors: {np.sum(~known):,}."
        )
        scores["unknown_labels"] = unknown
    return scores


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's scores are not finite, so it cannot classify.")
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@jax.jit
def batch_logits(params: Params, config: ModelConfig, batch: Batch) -> Any:
    """The model's logits. The batch may hold labels and weights."""
    inputs = {name: x for name, x in batch.items() if name not in ("labels", "weights")}
    return models.apply(params, config, **inputs).logits


@jax.jit
def _count_right(params: Params, config: ModelConfig, batch: Batch) -> Any:
    right = batch_logits(params, config, batch).argmax(-1) == batch["labels"]
    return (right * batch["weights"]).sum(), batch["weights"].sum()
