"""From texts, pairs and pictures to the arguments of `apply`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from transformer.bundle import Bundle, ImageProcessing
from transformer.config import ModelConfig
from transformer.data.images import Picture, read_pixels
from transformer.data.packing import Ragged, Side, pack, pad
from transformer.data.tokenizers import CharacterTokenizer, Tokenizer
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.report import log
from transformer.tasks.base import as_texts, tokens_at_once
from transformer.tasks.buckets import by_length, padded_length, round_up

MASK = "[MASK]"
PACKED_LENGTH = 64
Text = str | Sequence[str]
"""One text, or a pair."""


class Encoded(NamedTuple):
    """The start token, and each text with an end token behind it."""

    ids: list[int]
    first_size: int
    """The tokens before a pair's second text."""


def text_inputs(
    bundle: Bundle, texts: Sequence[Text], *, masks: bool = False, truncate: bool = False
) -> Batch:
    """The arguments of `apply` for these texts or pairs, one to a row. See `encode_texts`."""
    encoded = encode_texts(bundle, texts, masks=masks, truncate=truncate)
    sequences = [each.ids for each in encoded]
    return _as_inputs(bundle.config, pad(sequences, max(map(len, sequences))), encoded)


def image_inputs(bundle: Bundle, pictures: Sequence[Picture], first: int = 1) -> Batch:
    """The arguments of `apply` for these pictures. Messages count them from `first`."""
    config, processing = bundle.config, image_processing(bundle)

    def read(number: int, picture: Picture) -> np.ndarray:
        size = config.image_size, config.channels
        return read_pixels(picture, f"Input {number:,}", *size, processing.resample)

    with ThreadPoolExecutor() as pool:
        pixels = list(pool.map(read, range(first, first + len(pictures)), pictures))
    return {"images": normalise(np.stack(pixels), processing)}


def encode_texts(
    bundle: Bundle,
    texts: Sequence[Text],
    *,
    masks: bool = False,
    truncate: bool = False,
    first: int = 1,
) -> list[Encoded]:
    """The tokens of each text or pair. Only with `masks` is `[MASK]` anything but text.

    One that is too long is refused, or with `truncate` cut and counted. Numbers start at `first`.
    """
    tokenizer = bundle.vocabulary
    limit = min(bundle.usage.max_tokens or bundle.config.max_length, bundle.config.max_length)
    items = [_parts(bundle, text, number) for number, text in enumerate(texts, first)]
    flat = [part for parts in items for part in parts]
    ids = iter([_with_masks(tokenizer, t) for t in flat] if masks else tokenizer.encode(flat))
    encoded, cut = [], []
    for number, parts in enumerate(items, first):
        one = [tokenizer.start_id, *next(ids), tokenizer.end_id]
        other = [*next(ids), tokenizer.end_id] if len(parts) == 2 else []
        if len(one) + len(other) > limit:
            if not truncate:
                raise UserError(
                    f"Input {number:,} has {len(one) + len(other):,} tokens, and the model takes "
                    f"{limit:,}. Shorten it, or have it cut with --truncate (truncate=True)."
                )
            cut.append(number)
            size, rest = share(len(one), len(other), limit)
            one, other = one[: size - 1] + one[-1:], other[: rest - 1] + other[-1:]
        encoded.append(Encoded(one + other, len(one)))
    if cut:
        log.warning(
            f"Inputs truncated to {limit:,} tokens: {len(cut):,}, such as input {cut[0]:,}."
        )
    return encoded


def text_batches(bundle: Bundle, encoded: Sequence[Encoded]) -> Iterator[tuple[list[int], Batch]]:
    """Batches of similar lengths, in few shapes: the index of each row's text, and the inputs."""
    for indices, side in by_length(bundle, [each.ids for each in encoded]):
        yield indices, _as_inputs(bundle.config, side, [encoded[index] for index in indices])


def packed_batches(bundle: Bundle, encoded: Sequence[Encoded]) -> Iterator[tuple[Any, Batch]]:
    """`text_batches`, but short texts share rows once they fill a batch.

    Then the indices are `[rows, places]`, with -1 for none, and `places` says where each starts.
    """
    length = min(padded_length(bundle, PACKED_LENGTH), bundle.config.max_length)
    texts = Ragged.from_lists([each.ids for each in encoded])
    is_short = texts.lengths <= length
    count = round_up(tokens_at_once(bundle) // length // 4 + 1, bundle.row_multiple)
    is_short &= texts.lengths[is_short].sum() >= count * length
    long = np.flatnonzero(~is_short)
    for indices, batch in text_batches(bundle, [encoded[index] for index in long.tolist()]):
        yield long[indices], batch
    if not is_short.any():
        return
    rows = pack([texts], length, np.flatnonzero(is_short))
    first_sizes = np.array([each.first_size for each in encoded])
    segments = np.arange(1, round_up(rows.most_segments, 8) + 1)
    for first in range(0, len(rows), count):
        chosen = np.arange(first, first + count)
        chosen[chosen >= len(rows)] = -1
        [side], owners = rows.take(chosen), rows.example_indices(chosen)
        places = (side.segment_ids[:, None, :] == segments[None, :, None]).argmax(2)
        batch = side._asdict() | {"places": places.astype(np.int32)}
        if bundle.config.token_types > 1:
            seconds = places[:, : owners.shape[1]] + first_sizes[owners]
            second = np.take_along_axis(seconds, side.segment_ids - 1, axis=1)
            batch["token_types"] = (np.arange(length) >= second).astype(np.int32)
        yield owners, batch


def image_batches(
    bundle: Bundle, pictures: Sequence[Picture], first: int = 1
) -> Iterator[tuple[list[int], Batch]]:
    """The same for pictures, which are decoded a batch at a time."""
    fitting = tokens_at_once(bundle) // image_tokens(bundle.config)
    rows = min(
        round_up(len(pictures), bundle.row_multiple, factor=4),
        round_up(fitting // 2 + 1, bundle.row_multiple),
    )
    for start in range(0, len(pictures), rows):
        images = image_inputs(bundle, pictures[start : start + rows], first + start)["images"]
        padded = np.pad(images, [(0, rows - len(images)), (0, 0), (0, 0), (0, 0)])
        yield list(range(start, start + len(images))), {"images": padded}


def share(one: Any, other: Any, room: int) -> tuple[Any, Any]:
    """How many tokens each text of a pair keeps, in so much room. The longer loses them first."""
    kept = np.minimum(one, np.maximum(room - other, (room + 1) // 2))
    return kept, np.minimum(other, room - kept)


def image_tokens(config: ModelConfig) -> int:
    """The patches and the class token."""
    return (config.image_size // config.patch_size) ** 2 + 1


def image_processing(bundle: Bundle | None) -> ImageProcessing:
    """The model's own preprocessing, or else ours."""
    return (bundle and bundle.usage.images) or ImageProcessing()


def normalise(pixels: np.ndarray, processing: ImageProcessing) -> np.ndarray:
    """`uint8` pixels as the float32 values that a model reads."""
    moments = np.array([processing.mean, processing.deviation], np.float32)
    mean, deviation = moments[:, : pixels.shape[-1]]
    return (pixels / np.float32(255) - mean) / deviation


def _as_inputs(config: ModelConfig, side: Side, encoded: Sequence[Encoded]) -> Batch:
    inputs = {"tokens": side.tokens, "segment_ids": side.segment_ids}
    if config.token_types > 1:
        inputs["token_types"] = types = side.segment_ids.copy()
        for row, each in enumerate(encoded):
            types[row, : each.first_size] = 0
    return inputs


def _parts(bundle: Bundle, text: Text, number: int) -> list[str]:
    parts = list(text) if isinstance(text, list | tuple) and len(text) == 2 else [text]
    if not all(isinstance(part, str) for part in parts):
        raise UserError(f"Input {number:,} is neither a text nor a pair of texts: {text!r:.60}")
    return [part.strip() for part in as_texts(parts)]


def _with_masks(tokenizer: Tokenizer, text: str) -> list[int]:
    *before, last = text.split(MASK)
    if not isinstance(tokenizer, CharacterTokenizer):
        before = [part.rstrip(" ") for part in before]  # A subword holds the space in front of it.
    opening, *rest = *before, last
    ids = tokenizer.encode([opening])[0]
    for part in rest:
        ids += [mask_id(tokenizer), *tokenizer.encode_continuation(part)]
    return ids


def mask_id(tokenizer: Tokenizer) -> int:
    """The token that hides a word."""
    if tokenizer.mask_id is None:
        raise UserError("This tokenizer has no [MASK] or <mask> token. Use one that has.")
    return tokenizer.mask_id
