"""What a training step costs: arithmetic, and memory on each device."""

import math
from typing import Any

import jax
import numpy as np

from transformer import models
from transformer.config import ModelConfig
from transformer.models.losses import Batch
from transformer.tasks.encoders.inputs import image_tokens

PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6": 918e12,
}
"""Dense bfloat16 operations a second, from the makers' data sheets. The first match counts."""
USABLE_MEMORY = 0.8
"""The share of a device's memory to count on, because what is free may be in pieces."""


def peak_flops() -> float | None:
    """The peak of all devices together, if it is known."""
    kind = jax.local_devices()[0].device_kind
    peak = next((peak for name, peak in PEAK_FLOPS.items() if name in kind), None)
    return peak and peak * jax.device_count()


def step_flops(config: ModelConfig, batch: Batch) -> float:
    """The model's arithmetic for one update: padding and recomputation do not count.

    Each weight costs six operations for each token that meets it, and each pair of a query and a
    key that it may see costs twelve for each of the heads' dimensions.
    """
    specs = models.spec(config)
    if "images" in batch:
        source = target = np.full((len(batch["images"]), 1), image_tokens(config))
    elif "tokens" in batch:
        source = target = _segment_sizes(batch["tokens"], batch.get("segment_ids"))
    else:
        source = _segment_sizes(batch["source_tokens"], batch.get("source_segments"))
        target = _segment_sizes(batch["target_tokens"], batch.get("target_segments"))

    flops = 0.0
    for path, spec in jax.tree.leaves_with_path(specs):
        names = [part.key for part in path]
        looked_up = {"embedding", "positions", "token_types", "class_token"} & set(names)
        predicts = names[0] == "embedding" and config.tie_embeddings and config.head != "classifier"
        if len(spec.shape) == 2 and (predicts or not looked_up):
            on_source = names[0] == "encoder" or names[-3:-1] in (
                ["cross", "key"],
                ["cross", "value"],
            )
            met = source if on_source else batch["weights"] if "places" in batch else target
            flops += 6.0 * math.prod(spec.shape) * met.sum()
    if config.family != "recurrent":
        encoder, decoder = "encoder" in specs, "decoder" in specs
        pairs = encoder * config.encoder_layers * (source**2).sum()
        pairs += decoder * config.decoder_layers * (target * (target / 2 + encoder * source)).sum()
        flops += 12.0 * pairs * config.heads * config.head_width
    return float(flops)


def bytes_on_a_device(tree: Any) -> int:
    """The memory that a tree of sharded arrays, real or abstract, takes on one device."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def has_room_for(tree: Any) -> bool:
    """Whether each device could hold a copy of its shards, on top of the most that it has used."""
    needed = bytes_on_a_device(tree)
    return all(
        not stats
        or stats.get("peak_bytes_in_use", 0) + needed < USABLE_MEMORY * stats.get("bytes_limit", 0)
        for stats in (device.memory_stats() for device in jax.local_devices())
    )


def _segment_sizes(tokens: np.ndarray, segment_ids: np.ndarray | None) -> np.ndarray:
    ids = np.ones_like(tokens) if segment_ids is None else segment_ids
    return np.stack([np.bincount(row, minlength=ids.max() + 1)[1:] for row in ids]).astype(float)
