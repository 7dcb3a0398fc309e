"""Our models in PyTorch. Nothing here imports JAX, so a peer's process pays only for its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:
    from transformer.config import ModelConfig

IGNORED = -100


def _drop_less(stack: nn.Module) -> None:
    """Leaves dropout only on each sublayer's output."""
    for module in list(stack.modules()):
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout = nn.Identity()
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0


class Translator(nn.Module):
    """`nn.Transformer` with tied embeddings, and with dropout only where ours has it."""

    def __init__(self, config: ModelConfig, smoothing: float) -> None:
        super().__init__()
        self.scale, self.smoothing = config.width**0.5, smoothing
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=1 / self.scale)
        frequencies = 10_000.0 ** -(torch.arange(0, config.width, 2) / config.width)
        angles = torch.arange(config.max_length)[:, None] * frequencies
        self.register_buffer("waves", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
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
        _drop_less(self.stacks)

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


class Llama(nn.Module):
    """The Llama of `transformers`."""

    def __init__(self, config: ModelConfig) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        settings = LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.width,
            intermediate_size=config.hidden_width,
            num_hidden_layers=config.decoder_layers,
            num_attention_heads=config.heads,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.llama = LlamaForCausalLM(settings)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden, counts = self.llama.model(tokens).last_hidden_state, labels != IGNORED
        return functional.cross_entropy(self.llama.lm_head(hidden[counts]), labels[counts])


class Encoder(nn.Module):
    """`nn.TransformerEncoder` on tokens or on patches, under a classifier or BERT's word head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, patch = config.width, config.patch_size
        if config.family == "vision":
            self.patches = nn.Conv2d(config.channels, width, patch, patch)
            self.first = nn.Parameter(torch.zeros(1, 1, width))
        else:
            self.embedding = nn.Embedding(config.vocab_size, width)
            nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(config.max_length, width))
        self.dropout = nn.Dropout(config.dropout)
        sizes = width, config.heads, config.hidden_width, config.dropout
        layer = nn.TransformerEncoderLayer(*sizes, "gelu", batch_first=True, norm_first=True)
        self.stack = nn.TransformerEncoder(
            layer, config.encoder_layers, nn.LayerNorm(width), enable_nested_tensor=False
        )
        _drop_less(self.stack)
        if config.head == "classifier":
            self.head: nn.Module = nn.Linear(width, config.classes)
        else:
            words = nn.Linear(width, config.vocab_size)
            words.weight = self.embedding.weight
            self.head = nn.Sequential(
                nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), words
            )

    def forward(
        self, inputs: torch.Tensor, labels: torch.Tensor, padding: torch.Tensor | None = None
    ) -> torch.Tensor:
        if inputs.is_floating_point():
            x = self.patches(inputs.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
            x = torch.cat([self.first.expand(len(x), -1, -1), x], 1)
        else:
            x = self.embedding(inputs)
        x = self.stack(self.dropout(x + self.positions[: x.shape[1]]), src_key_padding_mask=padding)
        labels = labels.reshape(len(x), -1)  # A class is the label of the first token.
        counts = labels != IGNORED
        return functional.cross_entropy(self.head(x[:, : labels.shape[1]][counts]), labels[counts])


class Recurrent(nn.Module):
    """Our LSTM translator without attention, on `nn.LSTM`.

    It reads padding as text, since packed sequences would cost it the fused kernel.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.embedding = nn.Embedding(config.vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(config.dropout)
        self.encoder = nn.ModuleList(
            nn.LSTM(width, width, batch_first=True, bidirectional=True)
            for _ in range(config.encoder_layers)
        )
        self.decoder = nn.ModuleList(
            nn.LSTM(2 * width if n else width, width, batch_first=True)
            for n in range(config.decoder_layers)
        )
        self.initial = nn.ModuleList(nn.Linear(width, width) for _ in self.decoder)
        self.summary, self.readout = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def forward(
        self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor, _: torch.Tensor
    ) -> torch.Tensor:
        x = self.dropout(self.embedding(source))
        for layer in self.encoder:
            both_ways, (finals, _) = layer(self.norm(x))
            x = x + self.dropout(torch.add(*both_ways.chunk(2, -1)))
        summary = self.summary(torch.cat(finals.unbind(), -1))
        x = self.dropout(self.embedding(target))
        context = self.dropout(summary[:, None].expand_as(x))
        for n, (layer, initial) in enumerate(zip(self.decoder, self.initial, strict=True)):
            hidden = initial(summary).tanh()[None]
            read = torch.cat([self.norm(x), context], -1) if n else self.norm(x)
            x = x + self.dropout(layer(read, (hidden, torch.zeros_like(hidden)))[0])
        x = self.norm(self.dropout(self.readout(torch.cat([x, context], -1)).tanh()))
        logits = functional.linear(x, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
