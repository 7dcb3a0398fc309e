"""What every model returns."""

from typing import no_type_check

from flax import struct
from jaxtyping import Array

from transformer.layers.attention import Maps


@no_type_check  # JAX rebuilds a pytree with shapes, shardings or NumPy arrays as leaves.
class Output(struct.PyTreeNode):
    """The result of a forward pass. Under `jit`, a field that is not used is not computed."""

    logits: Array | None
    """`[batch, length, vocab]`; `[batch, classes]` from a classifier; absent with no head."""
    hidden: Array
    """`[batch, length, width]`: the vectors that the head reads."""
    maps: dict[str, Maps]
    """On request, `encoder`, `decoder` and `cross` attention, with a leading axis for layers."""
    pooled: Array | None = None
    """`[batch, width]`: one vector for each sequence, from an encoder."""
