"""The text of a split, read once into the cache, where any example is a slice of a mapped file."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from transformer.config.run import DataConfig
from transformer.data.cache import append_array, cached, map_array
from transformer.data.packing import offsets_of
from transformer.data.sources import Example, open_split
from transformer.report import progress

_CHUNK_BYTES = 2**18
_RECORD = np.dtype(
    [("identity", "<u8"), ("line", "<i8"), ("file", "<i4"), ("continues", "?"), ("blank", "?")]
)


@dataclass(frozen=True, eq=False)
class Texts:
    """Some of the examples of a split, as raw text. A large document is several pieces."""

    name: str
    folder: Path
    fields: tuple[str, ...]
    indices: np.ndarray
    """Which of the stored examples these are."""
    byte_range: tuple[int, int] = (0, 2**62)
    """Only this part of the stored text belongs. It lets a document be cut in two."""

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, which: np.ndarray) -> "Texts":
        """The examples that a mask or an array of places picks."""
        return replace(self, indices=self.indices[which])

    @cached_property
    def key(self) -> list[object]:
        """Stands for these examples in the key of a cache entry."""
        return [self.folder.name, hashlib.sha256(self.indices.data).hexdigest(), self.byte_range]

    @property
    def identities(self) -> np.ndarray:
        """A hash of each example's first field, by which duplicates are known."""
        return self._records["identity"][self.indices]

    @property
    def blank(self) -> np.ndarray:
        """Which examples have a field with nothing but white space."""
        continues = self.continues
        in_pieces = continues | np.roll(continues, -1)
        return self._records["blank"][self.indices] & ~in_pieces

    @property
    def continues(self) -> np.ndarray:
        """Which are further pieces of the document before them."""
        continues = self._records["continues"][self.indices]
        continues[:1] = False
        return continues

    def where(self, place: int) -> str:
        """The file and line that an example came from."""
        record = self._records[self.indices[place]]
        files = json.loads((self.folder / "files.json").read_bytes())
        return f"{files[record['file']]}, line {record['line']}"

    def spans(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """Where each value of a field starts and stops in `stored(field)`."""
        offsets = map_array(self.folder / f"{self.fields.index(field)}.offsets", np.int64)
        starts, stops = offsets[self.indices], offsets[self.indices + 1]
        return starts.clip(*self.byte_range), stops.clip(*self.byte_range)

    def size(self, field: str) -> int:
        """The UTF-8 bytes in all values of a field."""
        starts, stops = self.spans(field)
        return int((stops - starts).sum())

    def stored(self, field: str) -> np.ndarray:
        """The UTF-8 bytes of every stored value of a field, end to end."""
        return map_array(self.folder / f"{self.fields.index(field)}.text", np.uint8)

    def chunks(self, field: str) -> Iterator[list[str]]:
        """The values of a field, in order, a few hundred kilobytes at a time."""
        starts, stops = self.spans(field)
        text = self.stored(field).data
        cuts = np.flatnonzero(np.diff(offsets_of(stops - starts)[:-1] // _CHUNK_BYTES)) + 1
        for first, last in zip(np.split(starts, cuts), np.split(stops, cuts), strict=True):
            yield [
                str(text[start:stop], "utf-8")
                for start, stop in zip(first.tolist(), last.tolist(), strict=True)
            ]

    def column(self, field: str) -> list[str]:
        """The value of a field for each example, with the pieces of each document joined."""
        values = [value for chunk in self.chunks(field) for value in chunk]
        bounds = [*np.flatnonzero(~self.continues).tolist(), len(values)]
        return ["".join(values[first:last]) for first, last in pairwise(bounds)]

    def examples(self) -> list[tuple[str, ...]]:
        """Every example's fields."""
        return list(zip(*map(self.column, self.fields), strict=True))

    @cached_property
    def _records(self) -> np.ndarray:
        return map_array(self.folder / "records", _RECORD)


def read_texts(
    data: DataConfig,
    split: Literal["train", "valid", "test"],
    fields: tuple[str, ...],
    documents: bool = False,
) -> Texts | None:
    """Every example of the split, blank ones too, or None if there is no such split."""
    source = open_split(data, split, fields, documents=documents)
    if source is None:
        return None
    key = [split, source.name, source.fingerprint(), fields, documents]
    folder = cached(
        "text", key, lambda folder: _store(source, len(fields), folder, f"Reading {source.name}")
    )
    count = (folder / "records").stat().st_size // _RECORD.itemsize
    return Texts(source.name, folder, fields, np.arange(count))


def _store(examples: Iterable[Example], fields: int, folder: Path, title: str) -> None:
    files: dict[str, int] = {}
    sizes, count = [0] * fields, 0
    (folder / "records").touch()
    for field in range(fields):
        (folder / f"{field}.text").touch()
        append_array(folder / f"{field}.offsets", [0], np.int64)

    with progress(title, None) as update:
        for chunk in _in_chunks(examples):
            records = np.zeros(len(chunk), _RECORD)
            records["line"] = [example.line for example in chunk]
            records["file"] = [files.setdefault(example.file, len(files)) for example in chunk]
            records["continues"] = [example.continues for example in chunk]
            for field in range(fields):
                values = [example.values[field] for example in chunk]
                encoded = list(map(str.encode, values))
                records["blank"] |= [not value or value.isspace() for value in values]
                if field == 0:
                    hashes = (hashlib.blake2b(value, digest_size=8).digest() for value in encoded)
                    records["identity"] = np.frombuffer(b"".join(hashes), "<u8")
                ends = sizes[field] + np.cumsum(list(map(len, encoded)))
                sizes[field] = int(ends[-1])
                text = np.frombuffer(b"".join(encoded), np.uint8)
                append_array(folder / f"{field}.text", text, np.uint8)
                append_array(folder / f"{field}.offsets", ends, np.int64)
            append_array(folder / "records", records, _RECORD)
            count += len(chunk)
            update(count)
    (folder / "files.json").write_bytes(json.dumps(list(files)).encode())


def _in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk: list[Example] = []
    size = 0
    for example in examples:
        chunk.append(example)
        size += 1 + sum(map(len, example.values))
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
