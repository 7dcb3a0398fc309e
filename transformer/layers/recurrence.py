"""One recurrent layer over packed rows, on Flax's cells.

A cell supplies the gates' equations. Its products are made here instead, so that the input's leave
the loop, the state's are one product for all gates, and both are in the model's precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Bool, Float

from transformer.config import ModelConfig
from transformer.layers import linear
from transformer.params import Params, Spec, Specs

Carry = Array | tuple[Array, Array]
"""A cell's hidden state, or an LSTM's memory and hidden state."""


class Cell(NamedTuple):
    """A Flax cell, and its gates in the order of our weights' columns."""

    module: Any
    gates: tuple[str, ...]
    """Flax calls a gate's two projections `i` and `h`, followed by this name."""


CELLS = {
    "rnn": Cell(linen.SimpleCell, ("",)),
    "lstm": Cell(linen.LSTMCell, ("i", "f", "g", "o")),
    "gru": Cell(linen.GRUCell, ("r", "z", "n")),
}
_ORTHOGONAL = jax.nn.initializers.orthogonal()


def spec(config: ModelConfig, inputs: int) -> Specs:
    """The projections of the `input` and of the `state`, each for all gates."""
    outputs = len(CELLS[config.cell].gates) * config.width
    specs = {
        "input": linear.spec(inputs, outputs, ("width", "hidden"), bias=True),
        # Never split over devices, which would have to talk at every token.
        "state": {"weight": Spec((config.width, outputs), ("hidden", "hidden"), _ORTHOGONAL)},
    }
    if config.cell == "lstm":
        specs["input"]["bias"] = Spec((outputs,), initializer=_open_forget_gate)
    if config.cell == "gru":
        specs["state"]["bias"] = Spec((outputs,))
    return specs


def carry_of(config: ModelConfig, hidden: Array) -> Carry:
    """The carry that starts from a hidden state. An LSTM's memory starts from it too."""
    return (hidden, hidden) if config.cell == "lstm" else hidden


def step(
    params: Params, config: ModelConfig, carry: Carry, x: Float[Array, "*batch inputs"]
) -> tuple[Carry, Float[Array, "*batch width"]]:
    """The next carry and the output, after one token."""
    return _advance(params, config, carry, linear.apply(params["input"], config, x))


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "batch length inputs"],
    starts: Bool[Array, "batch length"],
    initial: Float[Array, "batch length width"] | None = None,
    reverse: bool = False,
) -> Float[Array, "batch length width"]:
    """The output at each token. Where `starts` is true, the state before it is forgotten.

    It is replaced by that token's `initial` state, or by zeros. With `reverse`, rows are read from
    the right.
    """

    def advance(carry: Carry, token: Any) -> tuple[Carry, Array]:
        projected, start, fresh = token
        fresh = 0 if fresh is None else fresh
        carry = jax.tree.map(lambda old: jnp.where(start[:, None], fresh, old), carry)
        return _advance(params, config, carry, projected)

    x, starts, initial = jax.tree.map(lambda a: a.swapaxes(0, 1), (x, starts, initial))
    tokens = linear.apply(params["input"], config, x), starts, initial
    empty = carry_of(config, jnp.zeros((x.shape[1], config.width), jnp.float32))
    # Gates are cheap to work out again, and costly to write to memory at every token.
    products_only = jax.checkpoint_policies.dots_saveable
    body = jax.checkpoint(advance, prevent_cse=False, policy=products_only)
    return jax.lax.scan(body, empty, tokens, reverse=reverse)[1].swapaxes(0, 1)


def _advance(
    params: Params, config: ModelConfig, carry: Carry, projected: Array
) -> tuple[Carry, Array]:
    cell, hidden = CELLS[config.cell], jax.tree.leaves(carry)[-1]
    products: dict[str | None, Array] = {}
    for side, joined in ("i", projected), ("h", linear.apply(params["state"], config, hidden)):
        parts = jnp.split(joined.astype(jnp.float32), len(cell.gates), axis=-1)
        products |= {side + gate: part for gate, part in zip(cell.gates, parts, strict=True)}

    def supply(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        if isinstance(context.module, linen.Dense) and context.method_name == "__call__":
            return products[context.module.name]
        return method(*arguments, **options)

    with linen.intercept_methods(supply):
        return cell.module(config.width).apply({}, carry, projected)


def _open_forget_gate(_: Array, shape: tuple[int, ...]) -> Array:
    """A bias of one on the forget gate, so that an untrained LSTM remembers."""
    gates = CELLS["lstm"].gates
    return jnp.repeat(jnp.array([float(gate == "f") for gate in gates]), shape[0] // len(gates))
