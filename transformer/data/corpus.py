"""From the user's data to the rows that a model trains on, with an account of what was read."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from transformer import limits
from transformer.config.run import DataConfig, TokenizerConfig
from transformer.data.cache import append_array, cached, map_array
from transformer.data.encoding import fit_tokenizer, prefix_for, tokenise
from transformer.data.holdout import Splits, read_splits
from transformer.data.packing import Ragged, Rows, pack, windows
from transformer.data.texts import Texts
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.report import log

ROW_LENGTHS = (32, 64, 128, 256, 512)
DOCUMENT_ROW_LENGTH = 256


@dataclass(frozen=True)
class Corpus:
    """Training and validation rows. An example's index is its place in its part of `splits`."""

    tokenizer: Tokenizer
    row_length: int
    train: Rows
    valid: Rows
    """Its rows may be longer than the training rows."""
    splits: Splits
    fingerprint: str
    """Changes exactly when the rows or the tokenizer do."""
    summary: str

    def valid_examples(self) -> list[tuple[str, ...]]:
        """The raw text of every validation example, in order and without `data.prefix`."""
        return self.splits.valid.examples()


@dataclass(frozen=True)
class _Tokenised:
    """One split as tokens."""

    texts: Texts
    blanks: int
    sides: list[Ragged]
    key: object
    joined: bool

    @property
    def lengths(self) -> np.ndarray:
        """Of each example's longest side, or of all its sides if they are joined."""
        return (np.add if self.joined else np.maximum).reduce([side.lengths for side in self.sides])


@dataclass(frozen=True)
class _Part:
    """One split as rows, with its lines of the summary."""

    rows: Rows
    fingerprint: str
    lines: list[str]


def prepare(
    data: DataConfig,
    tokenizer: TokenizerConfig | Tokenizer,
    fields: tuple[str, ...],
    *,
    start: bool = False,
    longest: int | None = None,
    documents: bool = False,
    labels: tuple[str, ...] = (),
    joined: bool = False,
    encode: Callable[[Texts], list[Ragged]] | None = None,
) -> Corpus:
    """Reads, tokenises and packs the data, each through the cache, and logs the summary.

    Each of `fields` becomes a side: the start token if `start`, the text, and the end token.
    `longest` is the most tokens that the model takes. With `documents`, rows are windows of
    `row_length + 1` tokens over all the text. `labels` are further fields that stay text, for
    `corpus.splits.train.column(name)`. `encode` makes the sides in the task's own way instead.
    `joined` sides share a row's length, and only the first of them has a start token.
    """
    if longest and data.row_length and data.row_length > longest:
        raise UserError(
            f"data.row_length={data.row_length} is more than the {longest} tokens that the model"
            " takes. Lower it, or leave it out."
        )
    limit = longest or limits.ROW_LENGTH
    splits = read_splits(data, fields + labels, documents)
    fitted = fit_tokenizer(tokenizer, splits.train, fields, data.prefix)

    def tokenised(texts: Texts, blank: Texts) -> _Tokenised:
        opened = start or documents
        opens = {field: opened and not (joined and n) for n, field in enumerate(fields)}
        plain = (
            tokenise(
                fitted, texts, field, start=opens[field], prefix=prefix_for(field, data.prefix)
            )
            for field in fields
        )
        sides = encode(texts) if encode else list(plain)
        key = [texts.key, fields, fitted.fingerprint(), opened, data.prefix, joined]
        return _Tokenised(texts, len(blank), sides, key, joined)

    train_tokens, valid_tokens = map(tokenised, (splits.train, splits.valid), splits.blank)
    if documents:
        row_length = data.row_length or min(DOCUMENT_ROW_LENGTH, limit)
        train = _windowed(train_tokens, row_length)
        valid = _windowed(valid_tokens, row_length)
    else:
        row_length = data.row_length or min(suitable_row_length(train_tokens.lengths), limit)
        remedy = "Split the lines" if row_length == limit else "Raise data.row_length"
        train = _packed(train_tokens, row_length, row_length, data.truncate, remedy)
        valid = _packed(valid_tokens, row_length, limit, data.truncate, "Split the lines")

    lines = [
        *_describe("Training", splits.train.name, train, splits.blank[0]),
        *_describe(
            "Validation",
            "held out" if splits.held_out else splits.valid.name,
            valid,
            splits.blank[1],
        ),
        *splits.notes,
        f"The vocabulary has {fitted.vocab_size:,} tokens.",
    ]
    summary = "\n".join(lines)
    log.info(summary)
    _warn_of_unknown(train_tokens, fitted.unknown_id)
    identity = fitted.fingerprint() + train.fingerprint + valid.fingerprint
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return Corpus(fitted, row_length, train.rows, valid.rows, splits, fingerprint, summary)


def suitable_row_length(lengths: np.ndarray, usual: tuple[int, ...] = ROW_LENGTHS) -> int:
    """The shortest usual row that holds 99.9 % of the examples, and three typical ones."""
    typical, nearly_all = np.quantile(lengths, [0.5, 0.999], method="higher")
    needed = max(3 * typical, nearly_all)
    return next((length for length in usual if length >= needed), usual[-1])


def _packed(split: _Tokenised, row_length: int, limit: int, truncate: bool, remedy: str) -> _Part:
    """Packs what is within `limit` into rows of the least multiple of `row_length` that will do."""
    lengths = split.lengths
    too_long = lengths > limit
    count, read = int(too_long.sum()), len(lengths) + split.blanks
    excess = f"over {limit:,} tokens, such as {split.texts.where(int(too_long.argmax()))}"
    if not truncate and 2 * (count + split.blanks) > read:
        raise UserError(
            f"Most of {split.texts.name} would be left out: {count:,} of {read:,} examples have"
            f" {excess}. {remedy}, or set data.truncate=true."
        )
    keep = np.flatnonzero(~too_long | truncate)
    length = min(math.ceil(lengths[keep].max() / row_length) * row_length, limit)
    rows, fingerprint = _cached_rows(
        split,
        length,
        [limit, truncate],
        lambda: pack(split.sides, length, keep, truncate, split.joined),
    )

    used = rows.tokens[: len(split.texts.fields)]
    used = (min(sum(used), len(rows) * length),) if split.joined else used
    fill = " and ".join(f"{tokens / (len(rows) * length):.1%}" for tokens in used)
    lines = [
        f"{_counted(rows.examples, 'example')} in {_counted(len(rows), 'row')}"
        f" of {length:,} tokens, {fill} full"
    ]
    for field, side in zip(split.texts.fields, split.sides, strict=False):
        median, most, nearly_all, longest = np.quantile(
            side.lengths, [0.5, 0.9, 0.99, 1], method="higher"
        )
        name = "conversation" if field == "messages" else field
        lines.append(
            f"tokens in a {name}: median {median:,}, 90% up to {most:,},"
            f" 99% up to {nearly_all:,}, longest {longest:,}"
        )
    if count:
        lines.append(f"{count:,} {'truncated' if truncate else 'left out'} for {excess}")
    return _Part(rows, fingerprint, lines)


def _windowed(split: _Tokenised, row_length: int) -> _Part:
    [side] = split.sides
    rows, fingerprint = _cached_rows(
        split, row_length + 1, "windows", lambda: windows(side, row_length)
    )
    line = (
        f"{_counted(len(side), 'document')} with {len(side.tokens):,} tokens,"
        f" in {_counted(len(rows), 'row')} of {row_length:,}"
    )
    return _Part(rows, fingerprint, [line])


def _cached_rows(
    split: _Tokenised, length: int, settings: object, make: Callable[[], Rows]
) -> tuple[Rows, str]:
    """The rows that `make` gives, mapped from the cache, and their fingerprint."""
    arrays = ("spans", "owners", "offsets")

    def build(folder: Path) -> None:
        rows = make()
        for name in arrays:
            append_array(folder / name, getattr(rows, name), np.int64)
        (folder / "fingerprint").write_text(rows.fingerprint())

    folder = cached("rows", [split.key, length, settings], build)
    spans, owners, offsets = (map_array(folder / name, np.int64) for name in arrays)
    streams = tuple(side.tokens for side in split.sides)
    rows = Rows(streams, spans.reshape(len(streams), -1, 2), owners, offsets, length)
    return rows, (folder / "fingerprint").read_text()


def _warn_of_unknown(split: _Tokenised, unknown_id: int | None) -> None:
    """Text that a given vocabulary cannot spell is lost, and the loss falls all the faster."""
    if unknown_id is None:
        return
    for field, side in zip(split.texts.fields, split.sides, strict=False):
        parts = np.array_split(side.tokens, len(side.tokens) // 2**24 + 1)
        if count := sum(np.count_nonzero(part == unknown_id) for part in parts):
            log.warning(
                f"The tokenizer cannot spell all of the {field}: {count:,} of its tokens"
                f" ({count / len(side.tokens):.1%}) are the unknown one, and their text is lost."
            )


def _describe(title: str, name: str, part: _Part, blank: Texts) -> list[str]:
    lines = list(part.lines)
    if len(blank):
        reason = f"a blank {' or '.join(blank.fields)}"
        lines.append(f"{len(blank):,} left out for {reason}, such as {blank.where(0)}")
    return [f"{title} data ({name}):", *(f"  {line}" for line in lines)]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
