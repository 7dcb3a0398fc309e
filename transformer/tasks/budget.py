"""The batch and the epochs of a run, as every task's recipe rounds them."""

import math
from fractions import Fraction
from typing import Any

import jax


def budget(
    rows: int | Fraction, batch: int, epochs: float, fewest_steps: int, multiple: int = 1
) -> dict[str, Any]:
    """`train` settings: a batch that the devices can share, and enough epochs for the steps."""
    batch = max(1, batch)
    batch += -batch % math.lcm(multiple, jax.device_count())
    return {"batch_size": batch, "epochs": max(epochs, math.ceil(fewest_steps * batch / rows))}
