"""The one Transformer block: self-attention, cross-attention if there is a memory, and an MLP."""

from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Float

from transformer import sharding
from transformer.config import ModelConfig
from transformer.layers import attention, mlp, norm
from transformer.ops.cache import KeyValues
from transformer.ops.dropout import dropout, split
from transformer.ops.masks import Mask
from transformer.params import Params, Specs

Role = Literal["encoder", "decoder"]


class Transformed(NamedTuple):
    """A block's output, its updated cache, and its maps under its role's name and `cross`."""

    output: Float[Array, "batch length width"]
    cache: KeyValues | None
    maps: dict[str, attention.Maps]


def spec(config: ModelConfig, role: Role = "encoder", cross: bool = False) -> Specs:
    """Each sublayer, and its norm."""
    sublayers = {"attention": attention.spec(config, _own(config, role)), "mlp": mlp.spec(config)}
    if cross:
        sublayers["cross"] = attention.spec(config, config.cross_attention)
    return sublayers | {f"{name}_norm": norm.spec(config) for name in sublayers}


def apply(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "batch length width"],
    mask: Mask | None = None,
    *,
    role: Role = "encoder",
    memory: Array | KeyValues | None = None,
    memory_mask: Mask | None = None,
    cache: tuple[KeyValues, Array] | None = None,
    bias: Array | None = None,
    return_maps: bool = False,
    key: Array | None = None,
) -> Transformed:
    """Adds each sublayer's output to `x`. `role` picks which of a user's attentions applies."""
    keys = split(key, 5)
    before = config.norm_position == "before"

    def read(name: str, x: Array) -> Array:
        return norm.apply(params[f"{name}_norm"], config, x) if before else x

    def add(name: str, x: Array, update: Array) -> Array:
        x = sharding.constrain(x + dropout(update, config.dropout, keys.pop()), "batch")
        return x if before else norm.apply(params[f"{name}_norm"], config, x)

    def attend(name: str, x: Array, mask: Mask | None, **options: Any) -> attention.Attended:
        options |= {"return_maps": return_maps, "key": keys.pop()}
        return attention.apply(params[name], config, read(name, x), mask, **options)

    maps: dict[str, attention.Maps | None] = {}
    update, stored, maps[role] = attend(
        "attention", x, mask, cache=cache, bias=bias, own=_own(config, role)
    )
    x = add("attention", x, update)
    if "cross" in params:
        if memory is None:
            raise ValueError("A block with cross-attention needs a memory to attend to.")
        update, _, maps["cross"] = attend(
            "cross", x, memory_mask, memory=memory, own=config.cross_attention
        )
        x = add("cross", x, update)
    x = add("mlp", x, mlp.apply(params["mlp"], config, read("mlp", x)))
    return Transformed(x, stored, {name: m for name, m in maps.items() if m is not None})


def _own(config: ModelConfig, role: Role) -> Any:
    return config.encoder_attention if role == "encoder" else config.decoder_attention
