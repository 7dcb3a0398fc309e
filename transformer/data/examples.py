"""What every file and named set is read as: a source of examples."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformer.errors import UserError

PIECE_CHARACTERS = 2**20


class Example(NamedTuple):
    """One value for each field that was asked for, and the place that they came from."""

    values: tuple[Any, ...]
    file: str
    line: int
    continues: bool = False
    """This piece of a document follows on from the example before it."""


class Source(Protocol):
    """Examples that can be streamed any number of times, in the same order."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def __iter__(self) -> Iterator[Example]: ...

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read. Paths and times play no part."""


@dataclass(frozen=True)
class Stream:
    """The `Source` of what `read` yields, which the `files` and the `options` determine."""

    name: str
    read: Callable[[], Iterable[Example]]
    files: Sequence[str]
    options: Any
    """Plain values, whose `repr` is the same in every process."""

    def __iter__(self) -> Iterator[Example]:
        return iter(self.read())

    def fingerprint(self) -> str:
        parts = [repr(self.options), *map(file_hash, self.files)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def file_hash(path: str | Path) -> str:
    """The SHA-256 of a file's bytes."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def numbered(rows: Iterable[tuple[Any, ...]], file: str, first: int = 1) -> Iterator[Example]:
    """An example for each row, numbered in order."""
    records = zip(rows, itertools.repeat(file), itertools.count(first), itertools.repeat(False))
    # Twice as fast as calling Example, whose constructor is written in Python.
    return map(tuple.__new__, itertools.repeat(Example), records)


def pieces(blocks: Iterable[str], file: str, line: int = 1) -> Iterator[Example]:
    """One document, given as blocks of whole lines, in pieces of about a megabyte."""
    held, continues = "", False
    for block in blocks:
        held += block
        while end := held.find("\n", PIECE_CHARACTERS) + 1:
            yield Example((held[:end],), file, line, continues)
            line, held, continues = line + held.count("\n", 0, end), held[end:], True
    if held:
        yield Example((held,), file, line, continues)


def with_labels(examples: Iterable[Example], fields: tuple[str, ...]) -> Iterator[Example]:
    """The same examples. If a label is among the fields, an empty one is an error."""
    if "label" not in fields:
        return iter(examples)
    index = fields.index("label")

    def checked(example: Example) -> Example:
        if not example.values[index]:
            raise UserError(
                f"{example.file}, row {example.line:,}, has an empty label. "
                "Give it one, or remove the row."
            )
        return example

    return map(checked, examples)
