"""Small encoders with drawn weights."""

import functools

import jax

import transformer
from tests import tiny
from transformer import TokenizerConfig
from transformer.bundle import Usage

LABELS = ("zebra", "007", "=1+1")


@functools.cache
def tokenizer(kind="character"):
    lines = ["the cat sat on the mat", "a dog ran to the cat", "[MASK] bcdefghijklpquvwxyz"] * 9
    return transformer.train_tokenizer(lines, TokenizerConfig(kind=kind))


def model(head="classifier", pairs=None, kind="character", **changes):
    sizes = {"vocab_size": tokenizer(kind).vocab_size, "classes": 3, "token_types": 2}
    config = tiny.config(**sizes | {"family": "encoder", "head": head} | changes)
    usage = Usage(labels=LABELS * (head == "classifier"), pairs=pairs)
    vocabulary = tokenizer(kind) if config.family == "encoder" else None
    return transformer.Model(tiny.params(config), config, vocabulary, usage)


@jax.jit
def forward(params, config, inputs):
    return transformer.apply(params, config, **inputs)
