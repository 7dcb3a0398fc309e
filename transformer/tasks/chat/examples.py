"""Conversations as inputs and labels. Only what the assistant says has a label."""

import datetime
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from transformer.data.cache import append_array, cached, map_array
from transformer.data.packing import Ragged, Rows
from transformer.data.texts import Texts
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.report import progress
from transformer.tasks.base import Split
from transformer.tasks.chat.templates import Message, Template, checked, shared_length

NO_LABEL = -1
TRAINING_DATE = datetime.date(2025, 1, 1)
"""What a template that prints the date is told, so that rows do not change from day to day."""
_MERGED_TOKENS = 2
"""A reply's first characters may join this many of the tokens before it."""


def stored(texts: Texts) -> Iterator[str]:
    """Each conversation, as JSON."""
    return itertools.chain.from_iterable(texts.chunks("messages"))


def parse(conversations: Iterable[str], where: Callable[[int], str]) -> Iterator[list[Message]]:
    """The turns of each conversation. `where` names one that cannot be learnt from."""
    for number, text in enumerate(conversations):
        try:
            messages = checked(json.loads(text))
            if not any(turn["role"] == "assistant" for turn in messages[1:]):
                raise UserError("It has no reply by the assistant to learn from.")
        except UserError as error:
            raise UserError(f"{where(number)}: {error}") from None
        yield messages


def labelled(
    tokenizer: Tokenizer, conversations: Iterable[str], where: Callable[[int], str], longest: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Each conversation's ids, and beside each id the next one, if that is the assistant's.

    A reply runs from the end of the prompt that would ask for it, through its end token. Replies
    that begin after `longest` tokens fit in no row, and get no labels.
    """
    template, stops = Template(tokenizer, TRAINING_DATE), set(tokenizer.stop_ids)

    def label(messages: list[Message]) -> tuple[list[int], list[int]]:
        ids = template.encode(messages)
        labels, end = [NO_LABEL] * len(ids), 0
        for turn in (n for n, turn in enumerate(messages) if n and turn["role"] == "assistant"):
            prompt = template.encode(messages[:turn], reply=True)
            start = shared_length(prompt, ids)
            if start < max(1, len(prompt) - _MERGED_TOKENS):
                raise UserError("The chat template rewrites earlier turns as a conversation grows.")
            if start > longest:
                break
            before, end = end, next((n for n in range(start, len(ids)) if ids[n] in stops), 0)
            if not end or start <= before:
                raise UserError("The chat template does not close each reply with an end token.")
            labels[start - 1 : end] = ids[start : end + 1]
        return ids, labels

    for number, messages in enumerate(parse(conversations, where)):
        try:
            yield label(messages)
        except UserError as error:
            raise UserError(f"{where(number)}: {error}") from None


def tokenise(tokenizer: Tokenizer, texts: Texts, longest: int) -> list[Ragged]:
    """`labelled` for a corpus, as two sides: done once, and then mapped from disk."""

    def build(folder: Path) -> None:
        examples = labelled(tokenizer, stored(texts), texts.where, longest)
        append_array(folder / "offsets", [0], np.int64)
        done = size = 0
        with progress("Tokenising conversations", len(texts)) as update:
            while chunk := list(itertools.islice(examples, 256)):
                ids, labels = map(Ragged.from_lists, zip(*chunk, strict=True))
                append_array(folder / "ids", ids.tokens, np.int32)
                append_array(folder / "labels", labels.tokens, np.int32)
                append_array(folder / "offsets", size + ids.offsets[1:], np.int64)
                done, size = done + len(ids), size + len(ids.tokens)
                update(done)

    folder = cached("conversations", [texts.key, tokenizer.fingerprint(), longest], build)
    offsets = map_array(folder / "offsets", np.int64)
    return [Ragged(map_array(folder / name, np.int32), offsets) for name in ("ids", "labels")]


def as_split(rows: Rows) -> Split:
    """Batches of packed ids and labels."""

    def take(indices: np.ndarray, _: np.ndarray) -> Batch:
        (tokens, segments), (labels, _) = rows.take(indices)
        counts = (labels != NO_LABEL) & (segments != 0)
        return {
            "tokens": tokens,
            "segment_ids": segments,
            "labels": labels * counts,
            "weights": counts.astype(np.float32),
        }

    return Split(len(rows), rows.length, take)
