"""Writes each case's input files. It is a process of its own, so that the runner stays small."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config import DataConfig
from transformer.data import grammar
from transformer.data.sources import open_split

from . import stock
from .cases import CT2, CT2_INT8, FAMILIES, PROMPT_TOKENS, VOCABULARY, Case

FIRST_NEWS_LINE = 1000
"""Settings are tuned on NTREX's first lines, so timings begin after this many."""
VALIDATION_EXAMPLES, PICTURES, ROW_LENGTH = 64, 320, 64
MESSAGES = [
    "Explain how a rainbow forms.",
    "Now describe how a telescope works.",
    "Write a long story about both of them.",
]

Pairs = list[tuple[str, str]]


@functools.cache
def examples(name: str, split: str, tiny: bool) -> Pairs:
    """Texts with their translations or labels, one line each. A rehearsal's are generated."""
    has_labels = name == "banking77"
    if tiny:
        pairs = grammar.sentences()["train"]
        return [(a, a.split()[0]) for a, _ in pairs] if has_labels else pairs
    fields = ("text", "label") if has_labels else ("source", "target")
    source = open_split(DataConfig(dataset=name), split, fields)
    assert source is not None
    return [(" ".join(a.split()), " ".join(b.split())) for a, b in (x.values for x in source)]


def write_lines(path: str, lines: Iterable[str]) -> str:
    Path(path).write_text("".join(line + "\n" for line in lines), "utf-8")
    return path


def prompts(case: Case, texts: Iterable[str]) -> Iterator[str]:
    """Openings of one length, since CTranslate2 reads at once only as much as the shortest has."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(case.model, "tokenizer.json")))
    for text in texts:
        encoded = tokenizer.encode(text)
        if text.isascii() and len(encoded.ids) > PROMPT_TOKENS + 4:
            opening = text[: encoded.offsets[PROMPT_TOKENS - 1][1]]
            if len(tokenizer.encode(opening.strip()).ids) == PROMPT_TOKENS:
                yield opening


def texts_of(case: Case) -> Pairs:
    """The lines of `input.txt`, each with its reference if it has one."""
    if case.feature == "demo":
        return grammar.sentences()["test"]
    if case.feature == "chat":
        return [(message, "") for message in MESSAGES]
    if case.feature in ("predict", "embed"):
        return examples("banking77", "test", case.tiny)
    if case.feature in ("prepare", "train"):
        is_labelled = case.options.get("family") == "classifier"
        return examples("banking77" if is_labelled else "multi30k", "train", case.tiny)
    news = examples("ntrex", "test", case.tiny)[FIRST_NEWS_LINE:]
    if case.feature == "generate":
        return [(prompt, "") for prompt in prompts(case, (text for text, _ in news))]
    return news


def write_split(case: Case, task: str, name: str, pairs: Pairs) -> str | list[str]:
    """Writes a split in the form that the task reads, and returns its value in a config."""
    if task == "translation":
        sides = enumerate(zip(*pairs, strict=True))
        return [write_lines(case.path(f"{name}-{n}.txt"), lines) for n, lines in sides]
    if task == "image_classification":
        return write_pictures(case.path(name), min(len(pairs), PICTURES))
    if task == "classification":
        records: Any = ({"text": text, "label": label} for text, label in pairs)
    elif task == "chat":
        records = (
            {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
            for a, b in pairs
        )
    else:
        return write_lines(case.path(f"{name}.txt"), (text for text, _ in pairs))
    return write_lines(case.path(f"{name}.jsonl"), map(json.dumps, records))


def write_pictures(folder: str, count: int) -> str:
    """Noise, in ten classes."""
    from PIL import Image

    pictures = np.random.default_rng(count).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    for number, pixels in enumerate(pictures):
        path = Path(folder, str(number % 10), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def config_of(case: Case, pairs: Pairs) -> dict[str, Any]:
    """A run with what the peer has too: AdamW, float32, and one validation and save at the end."""
    shape = {"family": "translation", "width": 16, "layers": 1, "rows": 2, "steps": 1}
    shape |= case.options
    task, architecture = FAMILIES[shape["family"]]
    width, steps = shape["width"], shape["steps"]
    model = {"width": width, "heads": max(2, width // 64), "mlp_width": 4 * width, "dropout": 0.1}
    model |= {"encoder_layers": shape["layers"], "decoder_layers": shape["layers"]}
    data = {
        "train": write_split(case, task, "train", pairs),
        "valid": write_split(case, task, "valid", pairs[:VALIDATION_EXAMPLES]),
        "row_length": None if case.feature == "prepare" else ROW_LENGTH,
        "separate_documents": False,
        "augment": False,
    }
    plain = {"label_smoothing": 0, "consistency": 0, "average_fraction": 0, "best_by": "loss"}
    return {
        "task": task,
        "data": data,
        "tokenizer": {"vocab_size": VOCABULARY},
        "model": model | architecture | {"precision": "float32"},
        "optimizer": {"name": "adamw"},
        "train": plain | {"steps": steps, "validate_every": steps, "batch_size": shape["rows"]},
    }


def set_up(case: Case) -> None:
    """Finds the case's models and writes its inputs."""
    if case.model:
        model, peers = stock.model(case.model, case.tiny), [peer for _, peer in case.rows]
        wanted = [name for name, peer in (("float32", CT2), ("int8", CT2_INT8)) if peer in peers]
        converted = {precision: str(stock.converted(model, precision)) for precision in wanted}
        options = case.options | {"converted": converted}
        case = dataclasses.replace(case, model=str(model), options=options)
    pairs = texts_of(case)[: case.count]
    assert len(pairs) == case.count, f"{case.name} has only {len(pairs)} lines of input"
    write_lines(case.path("input.txt"), (text for text, _ in pairs))
    write_lines(case.path("references.txt"), (reference for _, reference in pairs))
    if case.feature in ("prepare", "train"):
        Path(case.path("config.yaml")).write_text(json.dumps(config_of(case, pairs)))
    case.write()


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        set_up(Case.read(folder))
