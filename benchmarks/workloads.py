"""The models and data that the training benchmarks time, and our side of each."""

import atexit
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.bundle import Usage
from transformer.config import RunConfig, loading
from transformer.data.corpus import prepare
from transformer.data.packing import Ragged, offsets_of, pack
from transformer.tasks.base import Prepared, Split
from transformer.tasks.translation.batches import as_split
from transformer.training import plan
from transformer.training.folder import Record
from transformer.training.loop import lag
from transformer.training.trainer import Trainer

PLAIN = {"optimizer.name": "adamw", "train.steps": 100_000, "train.average_fraction": 0}
TINY = {
    "model": {"width": 128, "heads": 4, "mlp_width": 256, "encoder_layers": 4, "decoder_layers": 4},
    "data": {"dataset": "multi30k/tok", "row_length": 64},
    "tokenizer": {"vocab_size": 8000},
    "train": {"label_smoothing": 0.1},
}
GPT2 = {
    "model": {
        "family": "decoder",
        "width": 768,
        "heads": 12,
        "decoder_layers": 12,
        "max_length": 1024,
        "positions": "learned",
        "activation": "gelu_tanh",
        "scale_embeddings": False,
        "dropout": 0,
    },
    "data": {"row_length": 1024},
    "optimizer": {"learning_rate": 6e-4},
    "train": {"batch_size": 32},
}
SHAPES: dict[str, tuple[Any, int]] = {
    "tiny": (TINY, 8000),
    "base": ("wmt14_base", 37_000),
    "gpt2": (GPT2, 50_304),
}
"""Each shape's config, and its vocabulary."""
START = 1
MEAN_SENTENCE = 29
"""Tokens in a generated sentence, about those of one in WMT14."""


class Workload(NamedTuple):
    """A config, and its training data both as rows and as separate sentences."""

    config: RunConfig
    split: Split
    sides: list[Ragged]


def workload(shape: str, overrides: dict[str, Any] | None = None) -> Workload:
    """`tiny` reads Multi30k. The others draw tokens with the frequencies of Zipf's law."""
    source, vocabulary = SHAPES[shape]
    changes = PLAIN | {"model.vocab_size": vocabulary} | (overrides or {})
    settings = loading.read_settings(source, changes)
    config = loading.build(loading.merge(settings.shipped, settings.user))
    length, random = config.data.row_length or 0, np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return (config.model.vocab_size ** random.random(count)).astype(np.int32)

    if config.model.family == "decoder":
        text = tokens(1024 * (length + 1)).reshape(1024, -1)
        split = Split(1024, length, lambda i, _: {"tokens": text[i, :-1], "labels": text[i, 1:]})
        return Workload(config, split, [])
    if config.data.dataset == "multi30k/tok":
        sides = sentences(config, "train")
    else:
        sizes = random.gamma(3.5, MEAN_SENTENCE / 3.5, 50_000)
        varied = (sizes * random.lognormal(0, 0.15, len(sizes)) for _ in range(2))
        offsets = [offsets_of(np.clip(x.round(), 2, length).astype(int)) for x in varied]
        sides = [Ragged(tokens(bounds[-1]), bounds) for bounds in offsets]
    return Workload(config, as_split(pack(sides, length), START), sides)


def sentences(config: RunConfig, split: str) -> list[Ragged]:
    """The tokens of a split's sources and targets."""
    corpus = prepare(config.data, config.tokenizer, ("source", "target"))
    pairs = zip(*getattr(corpus.splits, split).examples(), strict=True)
    end = [corpus.tokenizer.end_id]
    return [Ragged.from_lists([x + end for x in corpus.tokenizer.encode(s)]) for s in pairs]


def trainer_for(work: Workload) -> Trainer:
    """The product's own trainer, on this workload."""
    prepared = Prepared(work.split, work.split, None, Usage(), "", "", {})
    record = Record({}, {}, {}, {}, work.split.rows, "", "")
    return Trainer(plan.Plan(work.config, prepared, record))


def our_steps(trainer: Trainer, most: int | None = None) -> Callable[[int], tuple[float, float]]:
    """A function that trains for some steps. It returns their tokens, and the wait for data.

    `most` steps can be taken in all, if that is not to be the plan's number.
    """
    state = trainer.step.spread(trainer.initial_state())
    batches: Any = trainer.step.feed(
        trainer.plan.prepared.train, trainer.config, range(most or trainer.plan.steps)
    )

    atexit.register(batches.close)

    def run(steps: int) -> tuple[float, float]:
        nonlocal state
        counts, waited = [], 0.0
        for _ in range(steps):
            start = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - start
            state, metrics = trainer.step(state, batch)
            counts.append(metrics["tokens"])
            jax.block_until_ready(counts[-1 - lag() :][0])
        jax.block_until_ready(state)
        return float(np.sum(jax.device_get(counts))), waited

    return run
