"""A stack of blocks, with its positions and outer norms: the encoder, or the decoder."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from transformer import sharding
from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.layers import attention, block, norm, positions
from transformer.layers.block import Role
from transformer.ops.cache import Cache, KeyValues
from transformer.ops.dropout import dropout, split
from transformer.ops.masks import Mask, segment_mask
from transformer.ops.positions import segment_positions
from transformer.ops.precision import activation_type
from transformer.params import Params, Specs


class Memory(NamedTuple):
    """What a decoder attends to: the encoder's output, or each layer's keys and values for it."""

    states: Array | tuple[KeyValues, ...]
    segment_ids: ArrayLike | None = None


class Stacked(NamedTuple):
    """A stack's output, its updated cache, and its maps with a leading axis for the layers."""

    output: Float[Array, "batch length width"]
    cache: Cache | None
    maps: dict[str, attention.Maps]


def depth(config: ModelConfig, role: Role) -> int:
    """The number of blocks."""
    return config.encoder_layers if role == "encoder" else config.decoder_layers


def spec(config: ModelConfig, role: Role, cross: bool = False) -> Specs:
    """`layers` by number, and whichever of `positions`, `input_norm` and `output_norm` apply."""
    specs = {
        "layers": {str(n): block.spec(config, role, cross) for n in range(depth(config, role))},
        "positions": positions.encoding(config).spec(config),
        "input_norm": config.embedding_norm and norm.spec(config),
        "output_norm": config.norm_position == "before" and norm.spec(config),
    }
    return {name: part for name, part in specs.items() if part}


def empty_cache(config: ModelConfig, batch: int, length: int, beams: int | None = None) -> Cache:
    """A decoder's cache, with room for `length` tokens in each row, or in each of its `beams`."""
    shape = (batch, config.groups, length, config.head_width)
    return Cache.empty(config.decoder_layers, shape, activation_type(config.precision), beams)


def remember(params: Params, config: ModelConfig, memory: Memory) -> Memory:
    """Projects the encoder's output for every layer, so that decoding steps need not."""
    layers = (params["layers"][str(n)]["cross"] for n in range(config.decoder_layers))
    states = jnp.asarray(memory.states)
    return memory._replace(states=tuple(attention.remember(p, config, states) for p in layers))


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "batch length width"],
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    *,
    role: Role,
    memory: Memory | None = None,
    cache: Cache | None = None,
    return_maps: bool = False,
    key: Array | None = None,
) -> Stacked:
    """Runs embedded tokens through the stack. A decoder is causal, and an encoder is not.

    `segment_ids` keeps packed sequences apart, with 0 for padding; left out, each row is one
    sequence. With a `cache`, the tokens continue what it holds.
    """
    batch, length, _ = x.shape
    segments = None if segment_ids is None else jnp.asarray(segment_ids)
    encoding = positions.encoding(config)
    if cache is None:
        if isinstance(encoding, positions.Learned) and length > config.max_length:
            raise UserError(f"{length} tokens exceed the {config.max_length} learned positions.")
        index = jnp.arange(length)[None]
        places = index if segments is None else segment_positions(segments)
        mask = Mask(causal=role == "decoder", query_positions=places, key_positions=places)
        mask = mask if segments is None else mask & segment_mask(segments)
        # Inside one segment, indices are as far apart as positions, and all rows share them.
        distances = index[:, None, :] - index[:, :, None]
    else:
        real = jnp.ones((batch, length), bool) if segments is None else segments != 0
        cache, slots, mask = cache.claim(real)
        places, distances = jnp.asarray(mask.query_positions), mask.distances()
        # Compiled code cannot raise, and a token with no slot must not give plausible logits.
        x = jnp.where((real & (slots >= cache.slots))[:, :, None], jnp.nan, x)

    key, *keys = split(key, 1 + depth(config, role))
    x = encoding.embed(params.get("positions", {}), config, x, places)
    if config.embedding_norm:
        x = norm.apply(params["input_norm"], config, x)
    x = sharding.constrain(dropout(x, config.dropout, key), "batch")
    x = x.astype(activation_type(config.precision))

    run_block: Any = functools.partial(block.apply, role=role, return_maps=return_maps)
    run_block = jax.checkpoint(run_block) if config.remat else run_block
    bias = encoding.bias(params.get("positions", {}), config, distances, role == "decoder")
    memory_mask = memory and _memory_mask(memory, segments, places)
    results = []
    for n, key in enumerate(keys):
        states = memory and memory.states
        result = run_block(
            params["layers"][str(n)],
            config,
            x,
            mask,
            memory=states[n] if isinstance(states, tuple) else states,
            memory_mask=memory_mask,
            cache=cache and (cache.layers[n], slots),
            bias=bias,
            key=key,
        )
        x = result.output
        results.append(result)

    if config.norm_position == "before":
        x = norm.apply(params["output_norm"], config, x)
    cache = cache and cache.replace(layers=tuple(result.cache for result in results))
    maps = [result.maps for result in results] or [{}]
    return Stacked(x, cache, jax.tree.map(lambda *layers: jnp.stack(layers), *maps))


def _memory_mask(memory: Memory, segments: Array | None, places: Array) -> Mask:
    states = memory.states
    length = states[0].keys.shape[-2] if isinstance(states, tuple) else states.shape[-2]
    if memory.segment_ids is None:
        return Mask(query_positions=places, key_positions=jnp.arange(length)[None])
    sources = jnp.asarray(memory.segment_ids)
    mask = Mask(query_positions=places, key_positions=segment_positions(sources))
    if segments is None:
        return mask.replace(real_keys=sources != 0)
    return mask & segment_mask(segments, sources)
