"""The Transformer as pure JAX functions, and a trainer built on them.

Each name is imported on first use, so `import transformer` costs nothing, and using a mask loads
no checkpoint, data or tokenizer library.
"""

import importlib
import time
from typing import Any

IMPORTED_AT = time.time()
"""A source file that changed after this may not be the code that is running."""

_HOMES = {
    "api": ["Model", "load", "train"],
    "config": ["ModelConfig", "OptimizerConfig", "RotaryScaling", "TokenizerConfig"],
    "decoding.beam": ["beam_search", "greedy_search"],
    "decoding.sampling": ["Sampling", "Sequences", "sample"],
    "errors": ["RunError", "UserError"],
    "layers.attention": ["ATTENTIONS"],
    "layers.positions": ["POSITIONS", "PositionEncoding"],
    "models": ["apply", "init", "spec"],
    "models.decoder": ["decode"],
    "models.encoder": ["encode"],
    "models.losses": ["loss"],
    "models.narrowing": ["narrow_weights"],
    "ops.attention": ["attention"],
    "ops.losses": ["cross_entropy"],
    "ops.masks": ["Mask", "causal_mask", "padding_mask", "segment_mask"],
    "ops.positions": ["rotary_positions", "segment_positions", "sinusoidal_positions"],
    "params": ["Normal", "Spec", "count", "initialize"],
    "sharding": ["make_mesh", "shardings"],
    "tasks.translation.batches": ["translation_batches"],
    "data.tokenizers": ["train_tokenizer"],
    "training.optimizers": ["make_optimizer"],
    "training.step": ["TrainState", "train_state", "train_step"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'transformer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"transformer.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
