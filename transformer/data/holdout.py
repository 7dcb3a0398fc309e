"""Training and validation text, with validation held out of training where there is none."""

from dataclasses import dataclass, replace

import numpy as np

from transformer.config.run import DataConfig
from transformer.data.packing import offsets_of
from transformer.data.texts import Texts, read_texts
from transformer.errors import UserError

EXAMPLE_SHARE, MOST_EXAMPLES = 0.05, 2000
DOCUMENT_SHARE, MOST_BYTES = 0.1, 2_000_000
_TOO_LITTLE = "validation uses the training data: there is too little to hold any out"


@dataclass(frozen=True)
class Splits:
    """Examples with no blank field."""

    train: Texts
    valid: Texts
    held_out: bool
    """Whether `valid` was taken from the training data."""
    blank: tuple[Texts, Texts]
    """What was left out of the training data, and of the validation data."""
    notes: tuple[str, ...]
    """Lines for the user: the hold-out, and overlap of training with validation and test."""


def read_splits(data: DataConfig, fields: tuple[str, ...], documents: bool = False) -> Splits:
    """Reads the data through the cache. A hold-out depends on the text alone, never on a seed."""
    train = read_texts(data, "train", fields, documents)
    assert train is not None, "open_split refuses a run with no training data"
    valid = read_texts(data, "valid", fields, documents)
    test = read_texts(data, "test", fields, documents)
    train, train_blank = _without_blanks(train)
    notes = []
    held_out = valid is None
    if valid is None:
        valid_blank = train.select(np.arange(0))
        hold_out = _hold_out_end if documents else _hold_out_examples
        train, valid, note = hold_out(train, data.valid_fraction)
        notes.append(f"There is no data.valid, so {note}.")
    else:
        valid, valid_blank = _without_blanks(valid)
        notes.append(_overlap(train, valid, "validation"))
    if test is not None:
        notes.append(_overlap(train, test, "test"))
    return Splits(train, valid, held_out, (train_blank, valid_blank), tuple(notes))


def _without_blanks(texts: Texts) -> tuple[Texts, Texts]:
    blank = texts.blank
    if blank.all():
        raise UserError(f"{texts.name} has no example with text in {' and '.join(texts.fields)}.")
    if 2 * blank.sum() > len(texts):
        raise UserError(
            f"Most of {texts.name} would be left out: {blank.sum():,} of {len(texts):,} examples"
            f" have a blank {' or '.join(texts.fields)}, such as"
            f" {texts.where(int(blank.argmax()))}. Check the columns, or remove those lines."
        )
    return texts.select(~blank), texts.select(blank)


def _overlap(train: Texts, other: Texts, split: str) -> str:
    seen = np.isin(other.identities, train.identities)
    if not seen.any():
        return f"No {split} {train.fields[0]} is in the training data."
    return (
        f"{seen.sum():,} of {len(other):,} {split} examples have a {train.fields[0]} that is also"
        f" in the training data, such as {other.where(int(seen.argmax()))}."
    )


def _hold_out_examples(texts: Texts, fraction: float | None) -> tuple[Texts, Texts, str]:
    """Takes examples in the order of their hashes, each with all that share its first field."""
    wanted = fraction * len(texts) if fraction else min(EXAMPLE_SHARE * len(texts), MOST_EXAMPLES)
    wanted = max(1, round(wanted))
    identities = texts.identities
    groups, sizes = np.unique(identities, return_counts=True)
    if len(groups) == 1:
        return texts, texts, _TOO_LITTLE
    # A line that is repeated all over the corpus would crowd out the others.
    small = sizes <= max(wanted // 4, int(np.median(sizes)))
    count = min(int(np.searchsorted(sizes[small].cumsum(), wanted)) + 1, len(groups) - 1)
    held = np.isin(identities, groups[small][:count])
    note = f"{held.sum():,} of the {len(texts):,} examples are held out for validation"
    return texts.select(~held), texts.select(held), note


def _hold_out_end(texts: Texts, fraction: float | None) -> tuple[Texts, Texts, str]:
    """Takes the end of the text, from the start of a document if one is near."""
    field = texts.fields[0]
    starts, stops = texts.spans(field)
    bounds = offsets_of(stops - starts)
    total = int(bounds[-1])
    wanted = fraction * total if fraction else min(DOCUMENT_SHARE * total, MOST_BYTES)
    place = min(int(total - wanted), total - 1)

    opening = bounds[:-1][~texts.continues][1:]
    if len(opening):
        nearest = int(opening[np.abs(opening - place).argmin()])
        place = nearest if abs(nearest - place) <= wanted / 2 else place
    piece = int(np.searchsorted(bounds, place, side="right")) - 1
    cut = int(starts[piece] + place - bounds[piece])
    stored = texts.stored(field)
    while stored[cut] & 0xC0 == 0x80:  # Inside a UTF-8 character.
        cut -= 1
    if cut == starts[0]:
        return texts, texts, _TOO_LITTLE

    train = replace(texts.select(starts < cut), byte_range=(0, cut))
    valid = replace(texts.select(stops > cut), byte_range=(cut, int(stops[-1])))
    note = f"the last {valid.size(field):,} of the {total:,} bytes are held out for validation"
    return train, valid, note
