"""Text to tokens: a corpus through the cache, or lists of strings in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import numpy as np

from transformer.config.run import TokenizerConfig
from transformer.data.cache import append_array, cached, map_array
from transformer.data.packing import Ragged, Rows, pack, windows
from transformer.data.texts import Texts
from transformer.data.tokenizers import Tokenizer, load_tokenizer, open_tokenizer, train_tokenizer
from transformer.errors import UserError
from transformer.report import progress

Item = TypeVar("Item")
Part = TypeVar("Part")


def encode_side(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    *,
    start: bool = False,
    end: bool = True,
    prefix: str = "",
) -> Ragged:
    """Each text as the start token if asked for, the ids of `prefix + text`, and the end token."""
    if isinstance(texts, str):
        raise TypeError("Give a list of texts, not one text.")
    head, tail = [tokenizer.start_id] * start, [tokenizer.end_id] * end
    encoded = tokenizer.encode([prefix + text for text in texts])
    return Ragged.from_lists([head + ids + tail for ids in encoded])


def encode_rows(
    tokenizer: Tokenizer,
    examples: Sequence[Sequence[str]] | Sequence[str],
    length: int | None = None,
    *,
    start: bool = False,
    prefix: str = "",
    truncate: bool = False,
) -> Rows:
    """Packs examples, such as `(source, target)` pairs or single texts, as training does.

    `prefix` goes in front of the first side. With no `length`, rows fit the longest example. One
    that is longer than a given length is refused, unless `truncate` cuts it.
    """
    if not len(examples):
        raise UserError("There are no examples to encode.")
    tuples = [(example,) if isinstance(example, str) else example for example in examples]
    sides = [
        encode_side(tokenizer, texts, start=start, prefix="" if side else prefix)
        for side, texts in enumerate(zip(*tuples, strict=True))
    ]
    return pack(sides, length or max(int(side.lengths.max()) for side in sides), truncate=truncate)


def encode_documents(tokenizer: Tokenizer, documents: Sequence[str], row_length: int) -> Rows:
    """Windows of `row_length + 1` tokens over the documents, as a language model trains on."""
    return windows(encode_side(tokenizer, documents, start=True), row_length)


def fit_tokenizer(
    choice: TokenizerConfig | Tokenizer,
    train: Texts,
    fields: tuple[str, ...],
    prefix: str = "",
    read: Callable[[], Iterable[str]] | None = None,
) -> Tokenizer:
    """The given tokenizer, the user's file, or one trained once on these fields of `train`.

    `read` gives the text of fields that hold more than text.
    """
    if isinstance(choice, Tokenizer):
        return choice
    if choice.path is not None:
        return open_tokenizer(choice.path)

    def texts() -> Iterator[str]:
        done = 0
        with progress("Sampling text for the vocabulary", len(train) * len(fields)) as update:
            for field in fields:
                for chunk in train.chunks(field):
                    yield from map(prefix_for(field, prefix).__add__, chunk)
                    done += len(chunk)
                    update(done)

    key = [train.key, fields, prefix, asdict(choice)]
    read = read or texts
    return load_tokenizer(
        cached("tokenizer", key, lambda folder: train_tokenizer(read(), choice).save(folder))
    )


def prefix_for(field: str, prefix: str) -> str:
    """`data.prefix` belongs to the source alone."""
    return prefix if field == "source" else ""


def tokenise(
    tokenizer: Tokenizer,
    texts: Texts,
    field: str,
    *,
    start: bool = False,
    end: bool = True,
    prefix: str = "",
) -> Ragged:
    """`encode_side` for one field of a corpus: done once, on all cores, and then mapped from disk.

    The pieces of a document become one sequence.
    """
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32

    def build(folder: Path) -> None:
        opens = np.append(~texts.continues, True)

        def encode(chunk: list[str], first: int) -> Ragged:
            flags = opens[first : first + len(chunk) + 1]
            if flags.all():
                return encode_side(tokenizer, chunk, start=start, end=end, prefix=prefix)
            pieces = []
            for text, is_first, is_last in zip(chunk, flags, flags[1:], strict=False):
                if is_first:
                    ids = [tokenizer.start_id] * start + tokenizer.encode([prefix + text])[0]
                else:
                    ids = tokenizer.encode_continuation(text)
                pieces.append(ids + [tokenizer.end_id] * (end and bool(is_last)))
            return Ragged.from_lists(pieces)

        append_array(folder / "offsets", [0], np.int64)
        done = size = 0
        with progress(f"Tokenising {field}", len(texts)) as update:
            for part in on_all_cores(encode, texts.chunks(field)):
                closes = opens[done + 1 : done + len(part) + 1]
                append_array(folder / "tokens", part.tokens, dtype)
                append_array(folder / "offsets", size + part.offsets[1:][closes], np.int64)
                done, size = done + len(part), size + len(part.tokens)
                update(done)

    folder = cached(
        "tokens", [texts.key, field, tokenizer.fingerprint(), start, end, prefix], build
    )
    return Ragged(map_array(folder / "tokens", dtype), map_array(folder / "offsets", np.int64))


def on_all_cores(
    encode: Callable[[list[Item], int], Part], chunks: Iterable[list[Item]]
) -> Iterator[Part]:
    """`encode(chunk, items before it)` for each chunk, in order, reading only a little ahead."""
    # The tokenizers and Pillow release the interpreter lock, and threads are safe beside JAX.
    workers = (os.cpu_count() or 1) + 1
    running: deque[Future[Part]] = deque()
    first = 0
    with ThreadPoolExecutor(workers) as pool:
        for chunk in chunks:
            running.append(pool.submit(encode, chunk, first))
            first += len(chunk)
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
