"""From source lines to translations."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer.bundle import Bundle
from transformer.config import DecodeConfig
from transformer.data.lines import one_line, require_unicode
from transformer.decoding.beam import Rules
from transformer.errors import UserError
from transformer.report import log
from transformer.tasks.translation import scheduling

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
    rules = Rules(
        tokenizer.start_id,
        tokenizer.end_id,
        decode.beam,
        n_best,
        decode.early_stopping,
        banned_ids=(*sorted(tokenizer.special_ids), *beyond),
        blank_ids=tuple(tokenizer.blank_ids),
    )
    results: list[list[Translation]] = [[] for _ in sources]
    unfinished = []
    for index, found in scheduling.search_each(bundle, sources, rules, decode.length_penalty):
        results[index] = [
            Translation(one_line(tokenizer.decode(tokens[:length].tolist())).strip(), float(score))
            for tokens, length, score in zip(*found, strict=True)
            if score > -math.inf
        ]
        if not results[index]:
            raise UserError("The model's scores are not finite, so it cannot translate.")
        if found.lengths[0] + 1 >= scheduling.longest_output(config, len(sources[index])):
            unfinished.append(index)
    return results, unfinished
