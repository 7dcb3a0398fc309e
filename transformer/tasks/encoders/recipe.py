"""Model size and training budget for an encoder, given how much data there is."""

import math
from typing import Any, NamedTuple

from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.tasks.budget import budget

FEWEST_STEPS, FEWEST_TUNING_STEPS = 300, 100
SMALL_WIDTH = 256


class _Size(NamedTuple):
    up_to: float
    """Tokens of text, or pictures."""
    width: int
    layers: int
    heads: int
    dropout: float
    batch: int
    """Tokens of text, or pictures."""
    learning_rate: float
    muon_learning_rate: float


_TEXT = (
    _Size(2e6, 128, 2, 4, 0.1, 1024, 5e-3, 5e-3),
    _Size(3e7, 256, 4, 4, 0.1, 8192, 2e-3, 4e-3),
    _Size(math.inf, 512, 8, 8, 0.1, 32768, 1e-3, 2e-3),
)
_PICTURES = (
    _Size(5e3, 64, 3, 4, 0.0, 64, 3e-3, 1e-2),
    _Size(2e5, 192, 6, 6, 0.1, 128, 1e-3, 5e-3),
    _Size(math.inf, 384, 12, 6, 0.1, 512, 1e-3, 3e-3),
)


def for_classes(rows: int, length: int, parent: Bundle | None) -> dict[str, Any]:
    """Settings for classifying so many packed rows of text."""
    size = next(size for size in _TEXT if rows * length <= size.up_to)
    if parent is not None:
        return _tuning(rows, 512 // length, parent)
    return _from_scratch(size, rows, size.batch // length, _epochs(rows * length, 8, 1.5e5))


def for_masked_words(rows: int, length: int, parent: Bundle | None) -> dict[str, Any]:
    """Settings for pretraining, which takes more epochs, since few tokens are labels in each."""
    size = next(size for size in _TEXT if rows * length <= size.up_to)
    if parent is not None:
        return _tuning(rows, 2048 // length, parent)
    return _from_scratch(size, rows, 2 * size.batch // length, _epochs(rows * length, 20, 1.5e5))


def for_pictures(count: int, parent: Bundle | None) -> dict[str, Any]:
    """Settings for classifying so many pictures."""
    size = next(size for size in _PICTURES if count <= size.up_to)
    if parent is not None:
        return _tuning(count, 32, parent)
    return _from_scratch(size, count, size.batch, max(40, _epochs(count, 60, 1300)))


def new_head(parent: ModelConfig) -> dict[str, Any]:
    """How a new classifier reads its parent's outputs: as the parent's own kind of model does.

    BERT's reads the first token through the pooler. A sentence model and a ViT never use theirs.
    """
    is_bert = parent.pooler and parent.family == "encoder" and not parent.unit_vectors
    return {"pooler": is_bert, "pooling": "first" if is_bert else parent.pooling}


def tuning(parent: Bundle | None, labels: tuple[str, ...]) -> dict[str, Any]:
    """Rates for a new head on a small parent, which at a large model's rates learns too little."""
    if parent is None or parent.usage.labels == labels or parent.config.width > SMALL_WIDTH:
        return {}
    scale = min(1, 128 / parent.config.width)
    return {"name": "muon", "learning_rate": 2e-3 * scale, "muon_learning_rate": 3e-3 * scale}


def _epochs(amount: int, usual: int, usual_amount: float) -> int:
    return min(2 * usual, max(3, round(usual * (usual_amount / amount) ** 0.2)))


def _budget(rows: int, batch: int, epochs: int, fewest_steps: int) -> dict[str, int]:
    return budget(rows, min(batch, rows // 4), epochs, fewest_steps, multiple=8)


def _from_scratch(size: _Size, rows: int, batch: int, epochs: int) -> dict[str, Any]:
    return {
        "model": {
            "width": size.width,
            "encoder_layers": size.layers,
            "heads": size.heads,
            "mlp_width": 2 * size.width,
            "dropout": size.dropout,
        },
        "optimizer": {
            "learning_rate": size.learning_rate,
            "muon_learning_rate": size.muon_learning_rate,
        },
        "train": _budget(rows, batch, epochs, FEWEST_STEPS),
    }


def _tuning(rows: int, batch: int, parent: Bundle) -> dict[str, Any]:
    return {
        "model": {"dropout": parent.config.dropout} | new_head(parent.config),
        "train": _budget(rows, batch, 5, FEWEST_TUNING_STEPS),
    }
