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
    if isinstance(table, Narrow):
        check_range(indices, len(table.values), what)
        indices = jnp.asarray(indices)
        is_inside = (indices >= 0) & (indices < len(table.values))
        return jnp.where(is_inside[..., None], table.rows(indices), jnp.nan)
    check_range(indices, np.shape(table)[0], what)
    rows = jnp.asarray(table).at[jnp.asarray(indices)]
    return rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
