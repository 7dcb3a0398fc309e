"""From the user's data to the rows that a model trains on, with an account of what was read."""

import hashlib
from collections.abc import Callable, Sequence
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

    @property
    def valid_bytes(self) -> int:
        """The UTF-8 bytes of the validation text."""
        return sum(map(self.splits.valid.size, self.splits.valid.fields))


@dataclass(frozen=True)
class _Part:
    """One split, ready."""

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
) -> Corpus:
    """Reads, tokenises and packs the data, each through the cache, and logs the summary.

    Each of `fields` becomes a side: the start token if `start`, the text, and the end token.
    `longest` is the most tokens that the model takes. With `documents`, rows are windows of
    `row_length + 1` tokens over all the text. `labels` are further fields that stay text, for
    `corpus.splits.train.column(name)`.
    """
    if longest and data.row_length and data.row_length > longest:
        raise UserError(
            f"data.row_length={data.row_length} is more than the {longest} tokens that the model"
            " takes. Lower it, or leave it out."
        )
    limit = longest or limits.ROW_LENGTH
    splits = read_splits(data, fields + labels, documents)
    fitted = fit_tokenizer(tokenizer, splits.train, fields, data.prefix)
    train_sides, valid_sides = (
        [
            tokenise(
                fitted,
                texts,
                field,
                start=start or documents,
                prefix=prefix_for(field, data.prefix),
            )
            for field in fields
        ]
        for texts in (splits.train, splits.valid)
    )
    train_key, valid_key = (
        [texts.key, fields, fitted.fingerprint(), start, data.prefix]
        for texts in (splits.train, splits.valid)
    )

    if documents:
        row_length = data.row_length or min(DOCUMENT_ROW_LENGTH, limit)
        train = _windowed(train_sides[0], row_length, train_key)
        valid = _windowed(valid_sides[0], row_length, valid_key)
    else:
        row_length = data.row_length or min(suitable_row_length(_longest_side(train_sides)), limit)
        remedy = "Raise data.row_length, or set data.truncate=true."
        if row_length == longest:
            remedy = "That is the model's limit. Split the lines, or set data.truncate=true."
        _refuse_most_left_out(splits.train, splits.blank[0], train_sides, row_length, data, remedy)
        valid_length = _valid_length(_longest_side(valid_sides), row_length, limit, data.truncate)
        remedy = "That is the model's limit. Give shorter data.valid, or set data.truncate=true."
        _refuse_most_left_out(splits.valid, splits.blank[1], valid_sides, limit, data, remedy)
        train = _packed(splits.train, train_sides, row_length, data.truncate, train_key)
        valid = _packed(splits.valid, valid_sides, valid_length, data.truncate, valid_key)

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
    identity = fitted.fingerprint() + train.fingerprint + valid.fingerprint
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return Corpus(fitted, row_length, train.rows, valid.rows, splits, fingerprint, summary)


def suitable_row_length(lengths: np.ndarray) -> int:
    """The shortest usual row that holds 99.9 % of the examples, and three typical ones."""
    typical, nearly_all = np.quantile(lengths, [0.5, 0.999], method="higher")
    needed = max(3 * typical, nearly_all)
    return next((length for length in ROW_LENGTHS if length >= needed), ROW_LENGTHS[-1])


def _longest_side(sides: Sequence[Ragged]) -> np.ndarray:
    return np.maximum.reduce([side.lengths for side in sides])


def _valid_length(lengths: np.ndarray, row_length: int, limit: int, truncate: bool) -> int:
    needed = int((lengths if truncate else lengths[lengths <= limit]).max(initial=1))
    return min(-(-needed // row_length) * row_length, limit)


def _refuse_most_left_out(
    texts: Texts, blank: Texts, sides: Sequence[Ragged], length: int, data: DataConfig, remedy: str
) -> None:
    too_long = _longest_side(sides) > length
    count, read = int(too_long.sum()), len(texts) + len(blank)
    if count and not data.truncate and 2 * (count + len(blank)) > read:
        raise UserError(
            f"Most of {texts.name} would be left out: {count:,} of {read:,} examples have over"
            f" {length:,} tokens, such as {texts.where(int(too_long.argmax()))}. {remedy}"
        )


def _packed(
    texts: Texts, sides: Sequence[Ragged], length: int, truncate: bool, key: object
) -> _Part:
    too_long = _longest_side(sides) > length
    keep = None if truncate else np.flatnonzero(~too_long)
    rows, fingerprint = _cached_rows(
        [key, truncate], sides, length, lambda: pack(sides, length, keep, truncate)
    )
    fill = " and ".join(f"{tokens / (len(rows) * length):.1%}" for tokens in rows.tokens)
    lines = [f"{rows.examples:,} examples in {len(rows):,} rows of {length:,} tokens, {fill} full"]
    for field, side in zip(texts.fields, sides, strict=False):
        median, most, nearly_all, longest = np.quantile(
            side.lengths, [0.5, 0.9, 0.99, 1], method="higher"
        )
        lines.append(
            f"tokens in a {field}: median {median:,}, 90% up to {most:,},"
            f" 99% up to {nearly_all:,}, longest {longest:,}"
        )
    if too_long.any():
        fate = f"cut to {length:,} tokens" if truncate else f"left out for over {length:,} tokens"
        lines.append(f"{too_long.sum():,} {fate}, such as {texts.where(int(too_long.argmax()))}")
    return _Part(rows, fingerprint, lines)


def _windowed(side: Ragged, row_length: int, key: object) -> _Part:
    rows, fingerprint = _cached_rows(
        [key, "windows"], [side], row_length + 1, lambda: windows(side, row_length)
    )
    line = (
        f"{len(side):,} document{'s' * (len(side) != 1)} with {len(side.tokens):,} tokens,"
        f" in {len(rows):,} rows of {row_length:,}"
    )
    return _Part(rows, fingerprint, [line])


def _cached_rows(
    key: object, sides: Sequence[Ragged], length: int, make: Callable[[], Rows]
) -> tuple[Rows, str]:
    """The rows that `make` gives, mapped from the cache, and their fingerprint."""
    arrays = ("spans", "owners", "offsets")

    def build(folder: Path) -> None:
        rows = make()
        for name in arrays:
            append_array(folder / name, getattr(rows, name), np.int64)
        (folder / "fingerprint").write_text(rows.fingerprint())

    folder = cached("rows", [key, length], build)
    spans, owners, offsets = (map_array(folder / name, np.int64) for name in arrays)
    streams = tuple(side.tokens for side in sides)
    rows = Rows(streams, spans.reshape(len(sides), -1, 2), owners, offsets, length)
    return rows, (folder / "fingerprint").read_text()


def _describe(title: str, name: str, part: _Part, blank: Texts) -> list[str]:
    lines = list(part.lines)
    if len(blank):
        reason = f"a blank {' or '.join(blank.fields)}"
        lines.append(f"{len(blank):,} left out for {reason}, such as {blank.where(0)}")
    return [f"{title} data ({name}):", *(f"  {line}" for line in lines)]
