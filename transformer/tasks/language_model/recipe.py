"""Model size and training budget for a given amount of text."""

import math
from typing import Any, NamedTuple

from transformer.tasks.budget import budget


class _Size(NamedTuple):
    up_to_tokens: float
    width: int
    layers: int
    heads: int
    mlp_width: int
    dropout: float
    batch_tokens: int
    epochs: float
    learning_rate: float
    muon_learning_rate: float


_SIZES = (
    _Size(1e5, 128, 2, 4, 320, 0.2, 2048, 10, 5e-3, 1e-2),
    _Size(2e6, 128, 4, 4, 320, 0.1, 4096, 8, 5e-3, 1e-2),
    _Size(3e7, 256, 6, 4, 704, 0.1, 16384, 4, 3e-3, 6e-3),
    _Size(5e8, 512, 8, 8, 1408, 0.0, 32768, 2, 2e-3, 4e-3),
    _Size(math.inf, 768, 12, 12, 2048, 0.0, 65536, 1, 1e-3, 2e-3),
)
FEWEST_STEPS = 200
TUNING_EPOCHS, TUNING_BATCH_TOKENS, FEWEST_TUNING_STEPS = 3, 2048, 30


def suited(rows: int, row_length: int, tuning: bool) -> dict[str, Any]:
    """Settings for so many rows. `tuning` a trained model takes smaller batches and few epochs."""
    size = next(size for size in _SIZES if rows * row_length <= size.up_to_tokens)
    batch = min(rows, (TUNING_BATCH_TOKENS if tuning else size.batch_tokens) // row_length)
    epochs = min(size.epochs, TUNING_EPOCHS) if tuning else size.epochs
    shape = {
        "width": size.width,
        "decoder_layers": size.layers,
        "heads": size.heads,
        "mlp_width": size.mlp_width,
    }
    return {
        "model": {"dropout": 0.0} if tuning else shape | {"dropout": size.dropout},
        "optimizer": {
            "learning_rate": size.learning_rate,
            "muon_learning_rate": size.muon_learning_rate,
        },
        "train": budget(rows, batch, epochs, FEWEST_TUNING_STEPS if tuning else FEWEST_STEPS),
    }
