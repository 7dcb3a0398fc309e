"""From source lines to translations."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from transformer import models, sharding
from transformer.bundle import Bundle
from transformer.config import DecodeConfig, ModelConfig
from transformer.data.lines import one_line, require_unicode
from transformer.decoding.beam import Hypotheses, beam_search
from transformer.errors import UserError
from transformer.params import Params
from transformer.report import log
from transformer.tasks.buckets import by_length

_SENTENCE_BREAK = re.compile(r"(?<=[.!?…])\s+|(?<=[.!?…][\"'”’»)])\s+|(?<=[。！？])")
_UNSPACED = re.compile(r"[\u3000-\u9fff\uff00-\uffef]$")
_MOST_TOKEN_CHARACTERS = 16
"""A text with more for each token of room is too long, which spares tokenising all of it."""


class Translation(NamedTuple):
    """One entry of an n-best list."""

    text: str
    score: float
    """Log-probability after the length penalty; for a line in pieces, the mean over them."""


def translate(
    bundle: Bundle,
    lines: Sequence[str],
    decode: DecodeConfig,
    *,
    n_best: int = 1,
    prefix: str | None = None,
    truncate: bool = False,
    first_line: int = 1,
) -> list[list[Translation]]:
    """Up to `n_best` translations of each line, best first. A blank line stays blank.

    A line that is too long for the model is translated in pieces, or cut if `truncate` says so.
    Notices count lines from `first_line`.
    """
    if not 1 <= n_best <= decode.beam:
        raise UserError(f"An n-best list of {n_best} needs from 1 to the beam of {decode.beam}.")
    tokenizer = bundle.vocabulary
    prefix = bundle.usage.prefix if prefix is None else prefix
    require_unicode(prefix, "The prefix")
    room = min(bundle.usage.longest or bundle.config.max_length, bundle.config.max_length) - 1
    if len(tokenizer.encode([prefix])[0]) >= room:
        raise UserError(f"The prefix alone fills the {room + 1} tokens that the model takes.")

    owners, sources, long = [], [], []
    texts = [line.strip() for line in lines]
    for number, (ids, is_whole) in enumerate(_openings(bundle, texts, prefix, room)):
        pieces = [ids] if texts[number] else []
        if not is_whole:
            long.append(number)
            pieces = pieces if truncate else _pieces(bundle, texts[number], prefix, room)
        owners += [number] * len(pieces)
        sources += [[*piece, tokenizer.end_id] for piece in pieces]
    fate = "truncated" if truncate else "translated in pieces"
    _notice(long, first_line, f"over the model's {room + 1} tokens, and {fate}")

    parts: list[list[list[Translation]]] = [[] for _ in lines]
    results, unfinished = _search_all(bundle, sources, decode, n_best)
    for number, result in zip(owners, results, strict=True):
        parts[number].append(result)
    _notice([owners[index] for index in unfinished], first_line, "stopped at the length limit")
    return [_join(pieces) for pieces in parts]


def _notice(numbers: list[int], first_line: int, what: str) -> None:
    if numbers:
        log.warning(
            f"Lines {what}: {len(set(numbers)):,}, such as line {first_line + min(numbers):,}."
        )


def _openings(
    bundle: Bundle, texts: list[str], prefix: str, room: int
) -> list[tuple[list[int], bool]]:
    """Each text's first `room` tokens, and whether they are all of it."""
    most = room * _MOST_TOKEN_CHARACTERS
    encoded = bundle.vocabulary.encode([prefix + text[:most] for text in texts])
    pairs = zip(encoded, texts, strict=True)
    return [(ids[:room], len(ids) <= room and len(text) <= most) for ids, text in pairs]


def _pieces(bundle: Bundle, text: str, prefix: str, room: int) -> list[list[int]]:
    """The text's sentences. One that does not fit is halved, between words if it has any."""

    def fitted(parts: list[str]) -> Iterator[list[int]]:
        for part in filter(None, map(str.strip, parts)):
            [(ids, is_whole)] = _openings(bundle, [part], prefix, room)
            if is_whole or len(part) == 1:
                yield ids
            else:
                middle = len(part) // 2
                space = part.rfind(" ", middle // 2, middle + 1)
                middle = space if space > 0 else middle
                yield from fitted([part[:middle], part[middle:]])

    return list(fitted(_SENTENCE_BREAK.split(text)))


def _join(pieces: list[list[Translation]]) -> list[Translation]:
    joined = []
    for parts in zip(*pieces, strict=False):
        text = "".join(p.text if _UNSPACED.search(p.text) else p.text + " " for p in parts)
        joined.append(Translation(text.strip(), sum(p.score for p in parts) / len(parts)))
    return joined or [Translation("", 0.0)]


def _search_all(
    bundle: Bundle, sources: list[list[int]], decode: DecodeConfig, n_best: int
) -> tuple[list[list[Translation]], list[int]]:
    """Each source's n-best list, and the sources whose best output met the length limit."""
    tokenizer, config = bundle.vocabulary, bundle.config
    beyond = range(tokenizer.vocab_size, config.vocab_size)
    options = {
        "start_id": tokenizer.start_id,
        "end_id": tokenizer.end_id,
        "banned_ids": (*sorted(tokenizer.special_ids), *beyond),
        "blank_ids": tokenizer.blank_ids,
        "beams": decode.beam,
        "n_best": n_best,
        "early_stopping": decode.early_stopping,
    }
    settings = tuple(options.items())
    # Every batch is started before any is fetched, so the devices never wait for the host.
    started = [
        (bucket.indices, bundle.run(_search, bucket.side, decode.length_penalty, settings=settings))
        for bucket in by_length(bundle, sources, cost=decode.beam / 2.5)
    ]
    results: list[list[Translation]] = [[] for _ in sources]
    unfinished = []
    for indices, pending in started:
        found, limits = sharding.fetch(pending)
        for row, index in enumerate(indices):
            results[index] = [
                Translation(
                    one_line(tokenizer.decode(tokens[:length].tolist())).strip(), float(score)
                )
                for tokens, length, score in zip(*(x[row] for x in found), strict=True)
                if score > -jnp.inf
            ]
            if not results[index]:
                raise UserError("The model's scores are not finite, so it cannot translate.")
            if found.lengths[row, 0] + 1 >= limits[row]:
                unfinished.append(index)
    return results, unfinished


@functools.partial(jax.jit, static_argnames="settings")
def _search(
    params: Params, config: ModelConfig, source: Any, length_penalty: jax.Array, settings: Any
) -> tuple[Hypotheses, jax.Array]:
    def longest_output(tokens: Any) -> Any:
        return 2 * tokens + 12

    options, family = dict(settings), models.family(config)
    length = min(longest_output(source.tokens.shape[1]), config.max_length)
    sizes = source.segment_ids.sum(1)
    limits = jnp.where(sizes > 0, jnp.minimum(longest_output(sizes), length), 0)
    state = family.start(params, config, *source, length, options["beams"])
    step = functools.partial(family.step, params, config)
    found = beam_search(
        step, family.reorder, state, limits, length=length, length_penalty=length_penalty, **options
    )
    return found, limits
