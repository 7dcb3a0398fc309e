"""The named sets. Each is a function of `(data, split, fields, documents)`."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from transformer.config import DataConfig
from transformer.data import downloads, grammar
from transformer.data.examples import Example, Source, Stream, numbered, pieces
from transformer.data.files import open_files
from transformer.data.lines import read_blocks, split_lines
from transformer.errors import UserError, look_up
from transformer.report import log

Side = TypeVar("Side")
Fields = tuple[str, ...]
Dataset = Callable[[DataConfig, str, Fields, bool], Source | None]
"""Gives the examples of `train`, `valid` or `test`, or None if the set has no such split."""

_PARALLEL = (("source", "target"), ("source",), ("text",))
_MULTI30K_SPLITS = {"train": "train", "valid": "val", "test": "test_2016_flickr"}


def multi30k(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source:
    """Image descriptions in English, German and French, as they were written."""
    names = {code: f"{_MULTI30K_SPLITS[split]}.{code}.gz" for code in ("en", "de", "fr")}
    return _parallel("multi30k", downloads.MULTI30K_RAW, names, data, split, fields)


def multi30k_tokenised(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source:
    """Multi30k in English and German, lower-cased and tokenised as for published scores."""
    names = {code: f"{_MULTI30K_SPLITS[split]}.lc.norm.tok.{code}" for code in ("en", "de")}
    return _parallel("multi30k/tok", downloads.MULTI30K_TOKENISED, names, data, split, fields)


def ntrex(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source | None:
    """News in English, German and Chinese, for testing only."""
    if split != "test":
        return None
    parts = {"en": "src.eng", "de": "ref.deu", "zh": "ref.zho-CN"}
    names = {code: f"newstest2019-{part}.txt" for code, part in parts.items()}
    return _parallel("ntrex", downloads.NTREX, names, data, split, fields)


def shakespeare(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source | None:
    """Plays. The first nine tenths of the characters train and the rest validate."""
    _require("shakespeare", fields, ("text",))
    if split == "test":
        return None
    path = downloads.SHAKESPEARE.fetch("input.txt")

    def read() -> Iterator[Example]:
        text = "".join(read_blocks(path, "utf-8"))
        cut = len(text) * 9 // 10
        part, line = (
            (text[:cut], 1) if split == "train" else (text[cut:], text.count("\n", 0, cut) + 1)
        )
        if documents:
            return pieces([part], path, line)
        return numbered(zip(map(str.strip, split_lines(part))), path, line)

    return Stream(f"shakespeare ({split})", read, [path], (split, documents))


def banking77(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source | None:
    """Customers' questions to a bank, in 77 classes."""
    _require("banking77", fields, ("text", "label"), ("text",))
    if split == "valid":
        return None
    path = downloads.BANKING77.fetch(f"{split}.csv")
    return replace(
        open_files(path, fields, DataConfig(label="category")), name=f"banking77 ({split})"
    )


def digits(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source | None:
    """Handwritten digits, as uint8 of shape (8, 8, 1). Each class's every fifth one is for test."""
    _require("digits", fields, ("image", "label"))
    if split == "valid":
        return None
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("The set `digits` needs scikit-learn: pip install scikit-learn") from None
    pixels, labels = load_digits(return_X_y=True)
    images = np.round(pixels * 255 / 16).astype(np.uint8).reshape(-1, 8, 8, 1)
    is_test = np.zeros(len(labels), bool)
    is_test[np.argsort(labels, kind="stable")[4::5]] = True
    examples = [
        Example((images[index], str(labels[index])), "digits", int(index) + 1)
        for index in np.flatnonzero(is_test == (split == "test"))
    ]
    content = hashlib.sha256(images.tobytes() + labels.tobytes()).hexdigest()
    return Stream(f"digits ({split})", lambda: examples, [], (content, split))


def generated_grammar(data: DataConfig, split: str, fields: Fields, documents: bool) -> Source:
    """English and French sentences from a small grammar."""
    sides = _sides("grammar", {"en": 0, "fr": 1}, data, fields, default_target="fr")
    if split == "train":
        log.info("This data is generated from a small grammar. It is not real text.")
    rows = [tuple(pair[side] for side in sides) for pair in grammar.sentences()[split]]
    name = f"grammar ({split})"
    return Stream(name, functools.partial(numbered, rows, name), [], rows)


DATASETS: dict[str, Dataset] = {
    "multi30k": multi30k,
    "multi30k/tok": multi30k_tokenised,
    "ntrex": ntrex,
    "shakespeare": shakespeare,
    "banking77": banking77,
    "digits": digits,
    "grammar": generated_grammar,
}


def _require(name: str, fields: Fields, *offered: Fields) -> None:
    if fields not in offered:
        raise UserError(
            f"The set {name} has {' and '.join(offered[0])}, and this task needs "
            f"{' and '.join(fields)}. Choose another data.dataset, or give data.train."
        )


def _sides(
    name: str, languages: dict[str, Side], data: DataConfig, fields: Fields, default_target: str
) -> list[Side]:
    """What `languages` holds for each field. A lone text is in the source language."""
    _require(name, fields, *_PARALLEL)
    source = data.source or ("en" if data.target != "en" else default_target)
    target = data.target or (default_target if source == "en" else "en")
    if source == target and len(fields) == 2:
        raise UserError(f"data.source and data.target are both {source}. Change one of them.")
    codes = {"source": source, "target": target}
    return [look_up(languages, codes[key], f"For {name}, data.{key}") for key in codes][
        : len(fields)
    ]


def _parallel(
    name: str,
    published: downloads.Published,
    files: dict[str, str],
    data: DataConfig,
    split: str,
    fields: Fields,
) -> Source:
    paths = [published.fetch(file) for file in _sides(name, files, data, fields, "de")]
    return replace(open_files(paths, fields, DataConfig()), name=f"{name} ({split})")
