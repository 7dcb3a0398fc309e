"""From one text or picture to a model's attention maps."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from transformer import limits, models, sharding
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.data.encoding import encode_side
from transformer.data.images import Picture, read_pixels
from transformer.errors import UserError
from transformer.layers.attention import Maps
from transformer.models.losses import Batch
from transformer.params import Params
from transformer.tasks.base import as_texts
from transformer.tasks.encoders import inputs
from transformer.tasks.translation.search import translate
from transformer.viz import Attention, AttentionMap

Labels = dict[str, tuple[list[str], list[str]]]
"""The query tokens and the key tokens of each map that a model may have, in the page's order."""


def attend(bundle: Bundle, given: Any, target: str | None = None) -> Attention:
    """Every map of the model on one input, in float32 unless its weights are narrower."""
    config = bundle.config
    if hasattr(models.family(config), "reorder"):
        return Attention(_maps(bundle, *_translation(bundle, _text(given), target)))
    if target is not None:
        raise UserError("Only a translator takes a target. Leave it out.")
    if config.family == "vision":
        return _picture(bundle, given)
    encode = _encoder_inputs if config.family == "encoder" else _decoder_inputs
    batch = encode(bundle, given)
    tokens = _pieces(bundle, batch["tokens"][0], "text", bundle.usage.max_tokens)
    role = "encoder" if config.family == "encoder" else "decoder"
    return Attention(_maps(bundle, batch, {role: (tokens, tokens)}))


def _translation(bundle: Bundle, text: str, target: str | None) -> tuple[Batch, Labels]:
    tokenizer, usage = bundle.vocabulary, bundle.usage
    source = encode_side(tokenizer, [text.strip()], prefix=usage.prefix)[0]
    # Past `longest` it would be translated in pieces, which no single pass can show.
    sources = _pieces(bundle, source, "text", usage.longest if target is None else None)
    if target is None:
        target = translate(bundle, [text], usage.decode)[0][0].text
    else:
        target = _text(target, "target").strip()
    ids = encode_side(tokenizer, [target], start=True)[0]
    written = _pieces(bundle, ids[1:], "target")
    read = [tokenizer.control_name(tokenizer.start_id), *written[:-1]]
    labels = {"cross": (written, sources)}
    if bundle.config.family != "recurrent":
        labels = {"encoder": (sources, sources), "decoder": (read, read)} | labels
    return {"source_tokens": source[None], "target_tokens": ids[None, :-1]}, labels


def _decoder_inputs(bundle: Bundle, given: Any) -> Batch:
    tokenizer = bundle.vocabulary
    ids = encode_side(tokenizer, [_text(given)], start=tokenizer.starts_text, end=False)[0]
    return {"tokens": ids[None]}


def _encoder_inputs(bundle: Bundle, given: Any) -> Batch:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    text = tuple(map(_text, given)) if is_pair else _text(given)
    # Length is checked afterwards, since the remedy of truncating does not exist here.
    config = dataclasses.replace(bundle.config, max_length=sys.maxsize)
    unlimited = Bundle({}, config, bundle.tokenizer)
    return inputs.text_inputs(unlimited, [text], masks=bundle.vocabulary.mask_id is not None)


def _picture(bundle: Bundle, picture: Picture) -> Attention:
    config, processing = bundle.config, inputs.image_processing(bundle)
    size = config.image_size, config.channels
    pixels = read_pixels(picture, "The picture", *size, processing.resample)
    side = config.image_size // config.patch_size
    tokens = ["class", *(f"{row},{column}" for row, column in np.ndindex(side, side))]
    batch = {"images": inputs.normalise(pixels[None], processing)}
    maps = _maps(bundle, batch, {"encoder": (tokens, tokens)})
    return Attention(maps, pixels.repeat(3 // config.channels, axis=-1), (side, side))


def _text(given: Any, what: str = "text") -> str:
    if not isinstance(given, str) or not given.strip():
        raise UserError(f"Attention needs one {what} that is not blank, and got {given!r:.60}.")
    return as_texts(given)[0]


def _pieces(bundle: Bundle, ids: np.ndarray, what: str, limit: int | None = None) -> list[str]:
    """The tokens as text, if the model takes that many."""
    limit = min(limit or sys.maxsize, bundle.config.max_length)
    if len(ids) > limit:
        raise UserError(
            f"The {what} has {len(ids):,} tokens, and the model takes {limit:,}. Shorten it."
        )
    return bundle.vocabulary.pieces(ids)


def _maps(bundle: Bundle, batch: Batch, labels: Labels) -> dict[str, AttentionMap]:
    shapes = bundle.run(_forward.eval_shape, batch)
    total = sum(maps.weights.size for maps in shapes.values())
    if total > limits.ATTENTION_WEIGHTS:
        raise UserError(
            f"This input would give {total:,} attention weights, and the limit is "
            f"{limits.ATTENTION_WEIGHTS:,}. Shorten it."
        )
    found = sharding.fetch(bundle.run(_forward, batch))
    return {name: _only_row(name, *labels[name], found[name]) for name in labels if name in found}


@jax.jit
def _forward(params: Params, config: ModelConfig, batch: Batch) -> dict[str, Maps]:
    exact = dataclasses.replace(config, precision="float32")
    return models.apply(params, exact, **batch, return_maps=True).maps


def _only_row(name: str, queries: list[str], keys: list[str], maps: Any) -> AttentionMap:
    layers, _, heads, *pairs = maps.weights.shape

    def by_head(x: np.ndarray | None) -> np.ndarray | None:
        return None if x is None else x[:, 0].swapaxes(1, 2).repeat(heads // x.shape[3], axis=1)

    return AttentionMap(
        name,
        queries,
        keys,
        maps.weights[:, 0],
        queries=by_head(maps.queries),
        keys=by_head(maps.keys),
        values=by_head(maps.values),
        scores=None if maps.scores is None else maps.scores[:, 0],
        visible=maps.visible.reshape(layers, *pairs),
    )
