"""Multi-head attention: self-, masked and cross-attention are one layer with different inputs."""

import functools
from typing import Any, NamedTuple, no_type_check

import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.layers import linear, positions
from transformer.ops.attention import attention, scores
from transformer.ops.cache import KeyValues
from transformer.ops.masks import Mask, as_mask
from transformer.params import Params, Specs

ATTENTIONS: dict[str, Any] = {}
"""Users' own attention functions and layers, for configs that give them by name."""


@no_type_check  # As a pytree, it is rebuilt with other leaves and more axes.
class Maps(struct.PyTreeNode):
    """What one attention layer computed. `scores` is absent for a user's own attention."""

    weights: Float[Array, "*batch heads queries keys"]
    visible: Array
    queries: Array | None = None
    keys: Array | None = None
    values: Array | None = None
    scores: Array | None = None


class Attended(NamedTuple):
    """A layer's output, with its updated cache and its maps if it had or was asked for them."""

    output: Float[Array, "*batch length width"]
    cache: KeyValues | None
    maps: Maps | None


def spec(config: ModelConfig, own: Any = None) -> Specs:
    """The four projections, and under `own` the parameters of a user's attention layer."""
    inner, shared = config.heads * config.head_width, config.groups * config.head_width
    gain = 1.0 if config.scale_scores else config.head_width**-0.5
    specs = {
        "query": linear.spec(config.width, inner, ("width", "heads"), config.bias, gain),
        "key": linear.spec(config.width, shared, ("width", "heads"), config.bias),
        "value": linear.spec(config.width, shared, ("width", "heads"), config.bias),
        "output": linear.spec(inner, config.width, ("heads", "width"), config.bias, gain=0.5),
    }
    own = _resolve(own)
    return specs | ({"own": own.spec(config)} if hasattr(own, "spec") else {})


def remember(params: Params, config: ModelConfig, memory: Array) -> KeyValues:
    """Cross-attention's keys and values, which decoding needs only once for each sentence."""
    return KeyValues.of(*(_heads(params[name], config, memory) for name in ("key", "value")))


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "*batch length width"],
    mask: Mask | ArrayLike | None = None,
    *,
    memory: Array | KeyValues | None = None,
    cache: tuple[KeyValues, Array] | None = None,
    bias: Array | None = None,
    own: Any = None,
    return_maps: bool = False,
    key: Array | None = None,
) -> Attended:
    """Attends from `x` to itself, or to `memory` if that is given.

    `cache` is a layer's stored keys and values, and the slots for the new ones. `own` replaces
    the attention function between the projections.
    """
    source = x if memory is None else memory
    queries = _heads(params["query"], config, x)
    if isinstance(source, KeyValues):
        keys, values = source.read()
    else:
        keys, values = (_heads(params[name], config, source) for name in ("key", "value"))

    mask = as_mask(mask) & Mask(query_positions=_indices(queries), key_positions=_indices(keys))
    if memory is None:
        rotate = positions.encoding(config).rotate
        places = jnp.asarray(mask.query_positions)
        queries, keys = rotate(config, queries, places), rotate(config, keys, places)
    stored = None
    if cache is not None:
        stored = cache[0].write(KeyValues.of(keys, values), cache[1])
        keys, values = stored.read()

    # Only options in use are passed, so a user's function need not take those it never meets.
    options: dict[str, Any] = {} if config.scale_scores else {"scale": 1.0}
    if bias is not None:
        options["bias"] = bias
    if key is not None and config.attention_dropout:
        options |= {"dropout_rate": config.attention_dropout, "key": key}
    if return_maps:
        options["return_weights"] = True
    attend = _resolve(own)
    if attend is None:
        decoding = cache is not None or isinstance(memory, KeyValues)
        kernel = "auto" if decoding or return_maps else config.kernel
        attend = functools.partial(attention, kernel=kernel)
    elif hasattr(attend, "spec"):
        attend = functools.partial(attend.apply, params["own"], config)
    mixed = attend(queries, keys, values, mask, **options)

    maps = None
    if return_maps:
        mixed, weights = mixed
        maps = Maps(weights, mask.dense(*weights.shape[-2:]), queries, keys, values)
        if own is None:
            raw = scores(queries, keys, options.get("scale", config.head_width**-0.5))
            maps = maps.replace(scores=raw if bias is None else raw + bias)
    output = linear.apply(params["output"], config, mixed.reshape(*x.shape[:-1], -1))
    return Attended(output, stored, maps)


def _heads(params: Params, config: ModelConfig, x: Array) -> Array:
    return linear.apply(params, config, x).reshape(*x.shape[:-1], -1, config.head_width)


def _indices(x: Array) -> Array:
    return jnp.arange(x.shape[-3]).reshape((1,) * (x.ndim - 3) + (-1,))


def _resolve(own: Any) -> Any:
    if isinstance(own, str) and own not in ATTENTIONS:
        raise UserError(
            f"This model uses an attention of your own, {own!r}, and loading never runs code. "
            f"From Python, set transformer.ATTENTIONS[{own!r}] to it first."
        )
    return ATTENTIONS[own] if isinstance(own, str) else own
