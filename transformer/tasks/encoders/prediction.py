"""Labels, words for masks, and vectors."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer import models
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.params import Params
from transformer.tasks.buckets import round_up
from transformer.tasks.encoders import inputs, labels
from transformer.tasks.encoders.inputs import MASK
from transformer.tasks.workers import run_each

USUAL_WORDS = 5

Batches = Iterable[tuple[Any, Batch]]
"""Which input each row holds, or each place of a packed row, and the arguments of `apply`."""


class Prediction(NamedTuple):
    """A class, or a word for a mask."""

    label: str
    probability: float


def as_list(bundle: Bundle, given: Any) -> tuple[list[Any], bool]:
    """The caller's inputs, and whether there was just one. A pair model takes a tuple as one."""
    if bundle.config.family == "vision" and isinstance(given, np.ndarray):
        single = given.ndim < 4 and given.dtype.kind not in "OU"
    elif bundle.usage.pairs and isinstance(given, tuple):
        single = len(given) == 2 and isinstance(given[0], str)
    else:
        single = isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)
    return [given] if single else list(given), single


def predict(
    bundle: Bundle, items: Sequence[Any], top: int | None, truncate: bool = False, first: int = 1
) -> list[list[Any]]:
    """For each input its `top` labels, likeliest first, or such a list of words for each mask.

    A blank text gets an empty list. Messages count inputs from `first`.
    """
    if top is not None and top < 1:
        raise UserError(f"top must be 1 or more, not {top}.")
    if bundle.config.head == "masked_words":
        return _fill_masks(bundle, items, top or USUAL_WORDS, truncate, first)
    names, pairs = labels.of_model(bundle), bundle.usage.pairs
    for number, item in enumerate(items, first):
        if pairs is not None and pairs == isinstance(item, str) and not _is_blank(item):
            wanted = "pairs of texts" if pairs else "single texts"
            raise UserError(f"This model classifies {wanted}, and input {number:,} is not one.")
    results: list[list[Any]] = [[] for _ in items]
    for index, logits in _run(
        bundle, labels.batch_logits, _batches(bundle, items, truncate, first)
    ):
        if not _is_blank(items[index]):
            chances = labels.probabilities(logits)
            best = np.argsort(-chances, kind="stable")[: top or 1]
            results[index] = [Prediction(names[n], float(chances[n])) for n in best]
    return results


def embed(
    bundle: Bundle, items: Sequence[Any], truncate: bool = False, first: int = 1
) -> np.ndarray:
    """`float32[inputs, width]`, pooled and scaled as the model's config says."""
    vectors = np.empty((len(items), bundle.config.width), np.float32)
    for index, vector in _run(bundle, _pool, _batches(bundle, items, truncate, first)):
        vectors[index] = vector
    return vectors


def _is_blank(item: Any) -> bool:
    return isinstance(item, str) and not item.strip()


def _batches(bundle: Bundle, items: Sequence[Any], truncate: bool, first: int) -> Batches:
    if bundle.config.family == "vision":
        return inputs.image_batches(bundle, items, first)
    encoded = inputs.encode_texts(bundle, items, truncate=truncate, first=first)
    return inputs.packed_batches(bundle, encoded)


def _fill_masks(
    bundle: Bundle, texts: Sequence[Any], top: int, truncate: bool, first: int
) -> list[list[Any]]:
    tokenizer = bundle.vocabulary
    mask = inputs.mask_id(tokenizer)
    encoded = inputs.encode_texts(bundle, texts, masks=True, truncate=truncate, first=first)
    counts = [each.ids.count(mask) for each in encoded]
    for number, (text, count) in enumerate(zip(texts, counts, strict=True), first):
        if count < (text if isinstance(text, str) else " ".join(text)).count(MASK):
            raise UserError(f"Truncating input {number:,} would drop a {MASK}. Shorten it.")
        if not count and not _is_blank(text):
            raise UserError(f"Input {number:,} has no {MASK}. Put one where a word is wanted.")

    def batches() -> Batches:
        for indices, batch in inputs.text_batches(bundle, encoded):
            most = round_up(max(counts[index] for index in indices), factor=4)
            places = np.argsort(batch["tokens"] != mask, axis=1, kind="stable")[:, :most]
            yield indices, batch | {"places": places.astype(np.int32)}

    rows = np.arange(bundle.config.vocab_size)
    is_word = (rows < tokenizer.vocab_size) & ~np.isin(rows, list(tokenizer.special_ids))
    likeliest = functools.partial(_likeliest, is_word=is_word, top=min(top, int(is_word.sum())))
    results: list[list[Any]] = [[] for _ in texts]
    for index, found in _run(bundle, likeliest, batches()):
        for chances, ids in zip(*(x[: counts[index]].tolist() for x in found), strict=True):
            words = [tokenizer.decode([token]) for token in ids]
            results[index].append(list(map(Prediction, (w.strip() or w for w in words), chances)))
    return results


def _run(bundle: Bundle, function: Callable[..., Any], batches: Batches) -> Iterator[Any]:
    """Each input's index, with its row of the function's result."""
    for indices, result in run_each(bundle, function, batches):
        if np.ndim(indices) == 2:
            is_text = indices >= 0
            indices, result = indices[is_text], result[:, : is_text.shape[1]][is_text]
        rows = result if isinstance(result, np.ndarray) else zip(*result, strict=True)
        yield from zip(indices, rows, strict=False)


@jax.jit
def _pool(params: Params, config: ModelConfig, batch: Batch) -> Any:
    # Without a head, `places` are where texts start, and never masked words.
    headless = dataclasses.replace(config, head="none")
    return models.apply(params, headless, **batch).pooled


@functools.partial(jax.jit, static_argnames="top")
def _likeliest(params: Params, config: ModelConfig, batch: Batch, is_word: Any, top: int) -> Any:
    chances = jax.nn.softmax(labels.batch_logits(params, config, batch).astype(jnp.float32))
    return jax.lax.top_k(jnp.where(is_word[None, None], chances, -1), top)
