"""Table look-ups that never clamp an index."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from transformer.errors import UserError
from transformer.ops.narrow import Narrow


def check_range(indices: ArrayLike, size: int, what: str) -> None:
    """Refuses indices outside `[0, size)`. Traced values cannot be inspected, and pass."""
    if isinstance(indices, jax.core.Tracer) or not getattr(indices, "is_fully_addressable", True):
        return
    values = np.asarray(indices)
    outside = values[(values < 0) | (values >= size)]
    if outside.size:
        raise UserError(f"{what} {outside[0]} is out of range: it must be from 0 to {size - 1}.")


def take_rows(table: ArrayLike | Narrow, indices: ArrayLike, what: str) -> jax.Array:
    """`table[indices]`. A bad index is an error, or NaN in compiled code, which cannot raise."""
    size = np.shape(table.values if isinstance(table, Narrow) else table)[0]
    check_range(indices, size, what)
    at = jnp.asarray(indices)
    if isinstance(table, Narrow):
        return jnp.where(((at >= 0) & (at < size))[..., None], table.rows(at), jnp.nan)
    rows = jnp.asarray(table).at[at]
    return rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
