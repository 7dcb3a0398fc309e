"""Labelled pictures, decoded once into the cache, where any of them is a slice of a mapped file."""

import hashlib
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from transformer.data.cache import append_array, cached, map_array
from transformer.data.encoding import on_all_cores
from transformer.data.examples import Example, Source
from transformer.data.holdout import MOST_EXAMPLES
from transformer.data.images import read_pixels
from transformer.data.order import permutation
from transformer.report import progress

HELD_OUT_SHARE = 0.1
_CHUNK = 32


@dataclass(frozen=True, eq=False)
class Images:
    """Some of the pictures of a split."""

    name: str
    stored: np.ndarray
    """`uint8[pictures, side, side, channels]`: all pictures of the split."""
    indices: np.ndarray
    """Which of the stored pictures these are."""
    labels: np.ndarray
    """Each one's label, as a Python string."""
    identities: np.ndarray
    """A hash of each one's pixels, by which duplicates are known."""

    def __len__(self) -> int:
        return len(self.indices)

    def pixels(self, places: np.ndarray) -> np.ndarray:
        """A copy of the pictures at these places."""
        return self.stored[self.indices[places]]

    def select(self, which: np.ndarray) -> "Images":
        """The pictures that a mask picks."""
        parts = {name: getattr(self, name)[which] for name in ("indices", "labels", "identities")}
        return replace(self, **parts)


def read_images(source: Source, side: int, channels: int, resample: int) -> Images:
    """The source's pictures at one size. They are decoded on all cores, the first time only."""

    def decode(chunk: list[Example], _: int) -> list[tuple[np.ndarray, str]]:
        return [
            (read_pixels(picture, f"{file}, row {row:,},", side, channels, resample), label)
            for (picture, label), file, row, _ in chunk
        ]

    def build(folder: Path) -> None:
        examples = iter(source)
        chunks = iter(lambda: list(itertools.islice(examples, _CHUNK)), [])
        labels: list[str] = []
        with progress(f"Decoding {source.name}", None) as update:
            for part in on_all_cores(decode, chunks):
                pictures, names = zip(*part, strict=True)
                hashes = (hashlib.blake2b(p.tobytes(), digest_size=8).digest() for p in pictures)
                append_array(folder / "pixels", pictures, np.uint8)
                append_array(folder / "identities", np.frombuffer(b"".join(hashes), "<u8"), "<u8")
                labels += names
                update(len(labels))
        (folder / "labels.json").write_bytes(json.dumps(labels).encode())

    folder = cached("images", [source.fingerprint(), side, channels, resample], build)
    stored = map_array(folder / "pixels", np.uint8).reshape(-1, side, side, channels)
    labels = np.array(json.loads((folder / "labels.json").read_bytes()), object)
    identities = map_array(folder / "identities", "<u8")
    return Images(source.name, stored, np.arange(len(stored)), labels, identities)


def hold_out(images: Images, fraction: float | None) -> tuple[Images, Images]:
    """Training and validation pictures, which are the same ones if there are too few to part.

    Each class gives the same share and keeps a picture. Duplicates stay together.
    """
    share = fraction or min(HELD_OUT_SHARE, MOST_EXAMPLES / len(images))
    distinct = np.sort(np.unique(images.identities, return_index=True)[1])
    distinct = distinct[permutation(len(distinct))]
    _, classes, sizes = np.unique(images.labels[distinct], return_inverse=True, return_counts=True)
    rank = np.empty(len(distinct))
    rank[np.argsort(classes, kind="stable")] = np.concatenate([np.arange(n) for n in sizes])
    spare = rank < sizes[classes] - 1
    order = np.argsort(((rank + 0.5) / sizes[classes])[spare], kind="stable")
    chosen = distinct[spare][order][: max(1, round(share * len(distinct)))]
    held = np.isin(images.identities, images.identities[chosen])
    if not held.any():
        return images, images
    name = f"held out from {images.name}"
    return images.select(~held), replace(images.select(held), name=name)
