"""Model size and training budget for a corpus of a given size."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from transformer.config.loading import merge
from transformer.tasks.budget import budget


class _Size(NamedTuple):
    up_to_tokens: float
    width: int
    layers: int
    heads: int
    mlp_width: int
    dropout: float
    batch_tokens: int
    learning_rate: float
    muon_learning_rate: float
    consistent_dropout: float | None = None
    """Dropout beside the consistency loss, where the corpus is small enough to need both."""


_SIZES = (
    _Size(1e5, 128, 3, 4, 256, 0.3, 1024, 7e-3, 2e-2, 0.2),
    _Size(1.5e6, 128, 4, 4, 320, 0.2, 2048, 7e-3, 2e-2, 0.12),
    _Size(15e6, 256, 4, 4, 768, 0.1, 8192, 3e-3, 6e-3),
    _Size(math.inf, 512, 6, 8, 1536, 0.1, 32768, 1.5e-3, 3e-3),
)
_CONSISTENT = {
    "optimizer": {"muon_learning_rate": 1.5e-2, "weight_decay": 0.15},
    "train": {"consistency": 1.5},
}
FEWEST_STEPS = 300


def suited(target_tokens: int, row_length: int, consistent: bool = False) -> dict[str, Any]:
    """Settings for a corpus: a larger one gets a larger model, less dropout and fewer epochs.

    If it may be `consistent`, a small one also gets the consistency loss.
    """
    size = next(size for size in _SIZES if target_tokens <= size.up_to_tokens)
    rows, batch = Fraction(target_tokens, row_length), max(8, size.batch_tokens // row_length)
    epochs = min(40, max(5, round(20 * (4e5 / target_tokens) ** 0.2)))
    settings = {
        "model": {
            "width": size.width,
            "encoder_layers": size.layers,
            "decoder_layers": size.layers,
            "heads": size.heads,
            "mlp_width": size.mlp_width,
            "dropout": size.dropout,
        },
        "optimizer": {
            "learning_rate": size.learning_rate,
            "muon_learning_rate": size.muon_learning_rate,
        },
        "train": budget(rows, batch, epochs, FEWEST_STEPS),
    }
    if consistent and size.consistent_dropout is not None:
        return merge(settings, _CONSISTENT, {"model": {"dropout": size.consistent_dropout}})
    return settings
