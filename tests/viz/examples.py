"""Attention computed in NumPy from seeded vectors."""

import numpy as np

from transformer.viz import Attention, AttentionMap

SOURCE = ["The", " dog", " runs", " through", " the", " snow", "."]
TARGET = ["狗", "在", "雪地", "里", "奔跑"]
AWKWARD = ["</script>", "<!--", "<script>", "<img src=x onerror=alert(1)>", "&amp;", '"', "$data"]


def attention_map(name, query_tokens, key_tokens, layers=2, heads=3, width=8, spread=2.0):
    random = np.random.default_rng(len(name))
    queries, keys, values = (
        random.standard_normal((layers, heads, len(tokens), width), np.float32)
        for tokens in (query_tokens, key_tokens, key_tokens)
    )
    scores = spread * queries @ keys.swapaxes(-1, -2) / width**0.5
    visible = np.ones(scores.shape[2:], bool)
    if name == "decoder":
        visible = np.tril(visible)
    weights = np.exp(scores) * visible
    weights /= weights.sum(-1, keepdims=True)
    return AttentionMap(
        name, query_tokens, key_tokens, weights, queries, keys, values, scores, visible
    )


def encoder(tokens, **sizes):
    return Attention({"encoder": attention_map("encoder", tokens, tokens, **sizes)})


def translation():
    return Attention(
        {
            "encoder": attention_map("encoder", SOURCE, SOURCE, layers=3),
            "decoder": attention_map("decoder", TARGET, TARGET),
            "cross": attention_map("cross", TARGET, SOURCE),
        }
    )


def bert_base(spread=2.0):
    tokens = [f"word{index}" for index in range(128)]
    return encoder(tokens, layers=12, heads=12, width=64, spread=spread)


def vision(rows=3, columns=4, **sizes):
    tokens = ["class", *(f"{row},{column}" for row in range(rows) for column in range(columns))]
    image = np.random.default_rng(0).integers(0, 256, (16 * rows, 16 * columns, 3), np.uint8)
    return Attention(encoder(tokens, **sizes).maps, image, (rows, columns))
