"""Training steps in PyTorch on our workloads, with its best ordinary settings."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from pytorch_models import IGNORED, Gpt, Translator
from torch import nn
from workloads import MEAN_SENTENCE, START, Workload

from transformer.data.packing import Ragged, pad

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Batches = Iterator[tuple[int, tuple[torch.Tensor | None, ...]]]


def tensor(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(x)).long().to(DEVICE)


def batches(work: Workload) -> Batches:
    """Batches with as many target tokens as ours, each with that count.

    On a CPU they hold our sentences, sorted by length. On a GPU all sentences have the mean length,
    which favours the peer: it has no padding, no mask and one shape to compile.
    """
    size, length = work.config.train.batch_size, work.split.length

    if not work.sides:
        rows = work.split.take(np.arange(size), np.arange(size))
        return itertools.repeat((size * length, (tensor(rows["tokens"]), tensor(rows["labels"]))))
    if DEVICE == "cuda":
        count = size * length // MEAN_SENTENCE * MEAN_SENTENCE
        source, labels = (tensor(s.tokens[:count].reshape(-1, MEAN_SENTENCE)) for s in work.sides)
        return itertools.repeat((count, (source, labels.roll(1, 1), labels, None)))

    once = epoch(work.sides, size * length, np.random.default_rng(0))
    return itertools.cycle(list(itertools.islice(once, 200)))


def epoch(sides: list[Ragged], tokens: int, random: np.random.Generator) -> Batches:
    """Every pair once, in shuffled batches of similar lengths and about so many target tokens."""
    order = np.lexsort([random.random(len(sides[0])), *(side.lengths for side in sides)])
    groups = sides[1].lengths[order].cumsum() // tokens
    for group in random.permutation(groups.max() + 1):
        chosen = order[groups == group]
        source, target = (pad([s[i] for i in chosen], s.lengths[chosen].max()) for s in sides)
        labels = np.where(target.segment_ids, target.tokens, IGNORED)
        shifted = np.pad(target.tokens[:, :-1], [(0, 0), (1, 0)], constant_values=START)
        inputs = tensor(source.tokens), tensor(shifted), tensor(labels)
        yield int(target.segment_ids.sum()), (*inputs, tensor(source.segment_ids) == 0)


def steps(work: Workload, bfloat16: bool, compiled: bool) -> Callable[[int], tuple[float, float]]:
    """A function that trains for some steps with fused AdamW, and returns their tokens."""
    config = work.config
    model = (
        Translator(config.model, config.train.label_smoothing) if work.sides else Gpt(config.model)
    )
    model.to(DEVICE)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-4, weight_decay=config.optimizer.weight_decay, fused=True
    )
    stream = batches(work)

    def run(count: int) -> tuple[float, float]:
        total = 0
        for tokens, inputs in itertools.islice(stream, count):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
                loss = forward(*inputs)
            loss.backward()
            if config.optimizer.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            total += tokens
        loss.item()
        return total, 0.0

    return run
