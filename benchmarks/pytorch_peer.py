"""The same models in PyTorch, with its best ordinary settings."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from workloads import MEAN_SENTENCE, Workload

from transformer.config import ModelConfig
from transformer.data.packing import pad
from transformer.ops.positions import sinusoidal_positions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORED = -100


class Translator(nn.Module):
    """`nn.Transformer` with tied embeddings, and with dropout only where ours has it."""

    def __init__(self, config: ModelConfig, smoothing: float) -> None:
        super().__init__()
        self.scale, self.smoothing = config.width**0.5, smoothing
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=1 / self.scale)
        waves = np.array(sinusoidal_positions(np.arange(config.max_length), config.width))
        self.register_buffer("waves", torch.from_numpy(waves))
        self.dropout = nn.Dropout(config.dropout)
        self.stacks = nn.Transformer(
            config.width,
            config.heads,
            config.encoder_layers,
            config.decoder_layers,
            config.hidden_width,
            config.dropout,
            batch_first=True,
            norm_first=config.norm_position == "before",
        )
        for layer in (*self.stacks.encoder.layers, *self.stacks.decoder.layers):
            layer.dropout = nn.Identity()
        for module in self.stacks.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.embedding(tokens) * self.scale + self.waves[: tokens.shape[1]])

    def forward(
        self,
        source: torch.Tensor,
        target: torch.Tensor,
        labels: torch.Tensor,
        padding: torch.Tensor | None,
    ) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        hidden = self.stacks(
            self.embed(source),
            self.embed(target),
            tgt_mask=causal,
            tgt_is_causal=True,
            src_is_causal=False,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        logits = functional.linear(hidden, self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(logits, labels.flatten(), label_smoothing=self.smoothing)


class Block(nn.Module):
    """GPT-2's block, on fused attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, config.hidden_width),
            nn.GELU("tanh"),
            nn.Linear(config.hidden_width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """GPT-2."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(config.max_length, config.width))
        blocks = (Block(config) for _ in range(config.decoder_layers))
        self.stack = nn.Sequential(*blocks, nn.LayerNorm(config.width))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.stack(self.embedding(tokens) + self.positions[: tokens.shape[1]])
        logits = functional.linear(hidden, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batches(work: Workload) -> Iterator[tuple[int, tuple[torch.Tensor | None, ...]]]:
    """Batches with as many target tokens as ours, each with that count.

    On a CPU they hold our sentences, sorted by length. On a GPU all sentences have the mean length,
    which favours the peer: it has no padding, no mask and one shape to compile.
    """
    size, length = work.config.train.batch_size, work.split.length

    def tensor(x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(x)).long().to(DEVICE)

    if not work.sides:
        rows = work.split.take(np.arange(size), np.arange(size))
        return itertools.repeat((size * length, (tensor(rows["tokens"]), tensor(rows["labels"]))))
    if DEVICE == "cuda":
        count = size * length // MEAN_SENTENCE * MEAN_SENTENCE
        source, labels = (tensor(s.tokens[:count].reshape(-1, MEAN_SENTENCE)) for s in work.sides)
        return itertools.repeat((count, (source, labels.roll(1, 1), labels, None)))

    order = np.lexsort([side.lengths for side in work.sides])
    groups = work.sides[1].lengths[order].cumsum() // (size * length)
    made = []
    for group in np.random.default_rng(0).permutation(groups.max())[:200]:
        chosen = order[groups == group]
        source, target = (pad([s[i] for i in chosen], s.lengths[chosen].max()) for s in work.sides)
        labels = np.where(target.segment_ids, target.tokens, IGNORED)
        inputs = tensor(source.tokens), tensor(np.roll(target.tokens, 1, 1)), tensor(labels)
        made.append((int(target.segment_ids.sum()), (*inputs, tensor(source.segment_ids) == 0)))
    return itertools.cycle(made)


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
