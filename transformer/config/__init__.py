"""Frozen, hashable configs. `transformer.config.loading` reads them from YAML and overrides."""

from transformer.config.model import EXECUTION_KEYS, ModelConfig, RotaryScaling
from transformer.config.run import (
    DataConfig,
    DecodeConfig,
    OptimizerConfig,
    ParallelConfig,
    RunConfig,
    TokenizerConfig,
    TrainConfig,
)

__all__ = [
    "EXECUTION_KEYS",
    "DataConfig",
    "DecodeConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RotaryScaling",
    "RunConfig",
    "TokenizerConfig",
    "TrainConfig",
]
