"""Losses of a model on a batch.

A batch is a dict of the arguments of the family's `apply`, with `labels`, and with `weights` if
the segment ids do not say which labels count.
"""

from typing import Any

import jax
import jax.numpy as jnp

from transformer import models
from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.layers import embedding
from transformer.ops.losses import chunked_cross_entropy, cross_entropy
from transformer.params import Params

Batch = dict[str, Any]


def loss(
    params: Params,
    config: ModelConfig,
    batch: Batch,
    key: jax.Array | None = None,
    smoothing: float = 0.0,
    consistency: float | jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The summed cross-entropy of a batch's labels, for tokens or sequences, and their weight.

    With `consistency`, each row goes through the model twice, with different dropout, and the two
    predictions of each token are drawn together with that weight (R-Drop, Liang et al. 2021).
    """
    passes = 1 if consistency is None else 2
    if passes > 1:
        batch = {name: jnp.repeat(x, passes, axis=0) for name, x in batch.items()}
    inputs = {name: x for name, x in batch.items() if name not in ("labels", "weights")}
    output = models.apply(params, config, **inputs, key=key)
    labels, weights = batch["labels"], batch.get("weights")
    if config.head == "classifier" or labels.ndim == 1:
        if consistency is not None:
            raise UserError("The consistency loss is for models that predict tokens.")
        assert output.logits is not None
        return cross_entropy(output.logits, labels, weights, smoothing)
    if weights is None:
        segments = batch.get("target_segments", batch.get("segment_ids"))
        weights = jnp.ones(labels.shape) if segments is None else segments != 0
    total, weight = chunked_cross_entropy(
        lambda params, hidden: embedding.logits(params, config, hidden),
        embedding.output_params(params),
        output.hidden,
        labels,
        weights,
        smoothing,
        consistency,
    )
    return total / passes, weight / passes
