"""From prompts to generated text, all at once or piece by piece."""

import secrets
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer.bundle import Bundle
from transformer.errors import UserError
from transformer.report import log
from transformer.tasks.base import tokens_at_once
from transformer.tasks.buckets import round_up
from transformer.tasks.generation.drafts import Completion, Draft, Options
from transformer.tasks.generation.writer import Writer, context, reads_a_source

KEPT_SHARE = 0.75
"""How much of a full context is read again when it slides."""
CACHED_BATCHES = 4
"""A batch's cache holds up to this many times `tokens_at_once`."""


class Stream(Iterator[str]):
    """Pieces of text as they are generated. They join to `result`, which is set at the end."""

    def __init__(self, draft: Draft, work: Generator[None, None, None]) -> None:
        self.result: Completion | None = None
        self._draft, self._work, self._given = draft, work, 0

    def __next__(self) -> str:
        while True:
            text = "".join(self._draft.pieces[self._given :])
            self._given = len(self._draft.pieces)
            if text:
                return text
            if next(self._work, "done") == "done":
                self.result = self._draft.result() if self._draft.reason else None
                raise StopIteration


def generate(bundle: Bundle, prompts: Sequence[str], **given: Any) -> list[Completion]:
    """What follows each prompt, without the prompt. `given` holds fields of `Options`."""
    options = _options(bundle, given)
    drafts, sources = _begin(bundle, prompts, options)
    for indices, rows in _batches(bundle, sources, options.max_new_tokens):
        chosen = [drafts[index] for index in indices], [sources[index] for index in indices]
        for _ in _work(bundle, *chosen, rows, options, streaming=False):
            pass
    if any(draft.slid for draft in drafts):
        log.info(sliding_notice(bundle))
    return [draft.result() for draft in drafts]


def stream(bundle: Bundle, prompt: str, **given: Any) -> Stream:
    """The text of `generate`, in pieces."""
    options = _options(bundle, given)
    drafts, sources = _begin(bundle, [prompt], options)
    return Stream(drafts[0], _work(bundle, drafts, sources, 1, options, streaming=True))


def sliding_notice(bundle: Bundle) -> str:
    """What to tell of a completion under which the context slid."""
    room = context(bundle)
    return (
        f"The text outgrew the context of {room:,} tokens, so the model went on from the latest "
        f"{int(KEPT_SHARE * room):,} whenever it was full."
    )


def seeds(options: Options, count: int) -> list[int]:
    """The user's seed for each prompt, or else a fresh one for each, the same on every host."""
    if options.seed is not None:
        return [options.seed] * count
    fresh = np.frombuffer(secrets.token_bytes(4), np.uint32)
    if jax.process_count() > 1:
        fresh = multihost_utils.broadcast_one_to_all(fresh)
    return [int(fresh[0]) + (number << 32) for number in range(count)]


def _options(bundle: Bundle, given: dict[str, Any]) -> Options:
    return Options.of(given, temperature=0.0) if reads_a_source(bundle) else Options.of(given)


def _encode(bundle: Bundle, prompts: Sequence[str]) -> list[list[int]]:
    tokenizer = bundle.vocabulary
    encoded = tokenizer.encode(prompts)
    if reads_a_source(bundle):
        return [[*ids, tokenizer.end_id] for ids in encoded]
    return [[tokenizer.start_id] * (tokenizer.starts_text or not ids) + ids for ids in encoded]


def _begin(
    bundle: Bundle, prompts: Sequence[str], options: Options
) -> tuple[list[Draft], list[list[int]]]:
    """A draft for each prompt, and the prompt's ids."""
    tokenizer, answers, room = bundle.vocabulary, reads_a_source(bundle), context(bundle)
    sources = _encode(bundle, prompts)
    if long := [len(ids) for ids in sources if len(ids) > room]:
        excess = f"A prompt has {max(long):,} tokens, and the model takes {room:,}."
        if answers or not options.slide:
            raise UserError(f"{excess} Shorten it.")
        log.warning(f"{excess} Prompts of which only the end is read: {len(long):,}.")
    drafts = [
        Draft(tokenizer, [tokenizer.start_id] if answers else ids, options, seed, not answers)
        for ids, seed in zip(sources, seeds(options, len(sources)), strict=True)
    ]
    return drafts, sources


def _batches(
    bundle: Bundle, sources: Sequence[Sequence[int]], new_tokens: int
) -> Iterator[tuple[list[int], int]]:
    """Prompts of similar length, longest first, and the number of rows to pad them to."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    first = 0
    while first < len(order):
        length = min(round_up(len(sources[order[first]]) + new_tokens, 128), context(bundle))
        fitting = CACHED_BATCHES * tokens_at_once(bundle) // length
        rows = min(fitting // 2 + 1, len(order) - first)
        rows = round_up(rows, bundle.row_multiple) if rows > 1 else 1
        yield order[first : first + rows], rows
        first += rows


def _work(
    bundle: Bundle,
    drafts: list[Draft],
    sources: list[list[int]],
    rows: int,
    options: Options,
    streaming: bool,
) -> Generator[None, None, None]:
    """Finishes the drafts. Yields whenever they have changed."""
    writer, answers = Writer(bundle, rows), reads_a_source(bundle)
    slides = options.slide and not answers and context(bundle) > 1
    while any(draft.wanted for draft in drafts):
        for draft in drafts:
            if draft.wanted and len(draft.window) >= context(bundle):
                if slides:
                    draft.window, draft.slid = _latest(bundle, draft.window), True
                else:
                    draft.finish("context full")
        if any(draft.wanted for draft in drafts):
            if answers:
                writer.encode(drafts, sources)
            else:
                writer.read(drafts)
            yield from writer.write(drafts, options, streaming, sources)
    yield


def _latest(bundle: Bundle, window: list[int]) -> list[int]:
    """The end of a window that is full."""
    tokenizer, kept = bundle.vocabulary, window[-int(KEPT_SHARE * context(bundle)) :]
    # Pretrained models lean on their start token. Ours train on windows, most of which have none.
    if tokenizer.starts_text and bundle.usage.longest is None and len(kept) > 1:
        kept[0] = tokenizer.start_id
    return kept
