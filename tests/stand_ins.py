"""Small generated files, in place of those that the manual's examples name."""

import numpy as np
from PIL import Image

from tests.runs import pairs
from transformer.data.examples import Stream, numbered

PUBLISHED = ("multi30k", "multi30k/tok", "shakespeare", "banking77")


def columns():
    english, french = zip(*pairs()[:80], strict=True)
    labels = [f"{len(text.split())} words" for text in english]
    return {"source": english, "target": french, "text": english, "label": labels}


def named_set(data, split, fields, documents):
    """Stands in for any of the `PUBLISHED` sets."""
    part = {"train": slice(70), "valid": slice(70, 76), "test": slice(76, 80)}[split]
    rows = list(zip(*(columns()[field][part] for field in fields), strict=True))
    return Stream(split, lambda: numbered(rows, split), files=[], options=rows)


def write_files(folder):
    english, french, _, labels = columns().values()
    table = ["text,label", *map(",".join, zip(english, labels, strict=True))]
    texts = {
        ("train.en", "medical.en", "my files/a.en", "names.txt", "books/one.txt"): english,
        ("train.fr", "medical.fr", "my files/a.de"): french,
        ("test.en", "news.en", "questions.txt", "article.txt"): english[-4:],
        ("test.fr",): french[-4:],
        ("reviews.csv",): table,
        ("test.csv",): table[:5],
    }
    for names, lines in texts.items():
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")

    photos = [f"photos/{kind}/{n}.png" for kind in ("cat", "dog") for n in range(10)]
    chance = np.random.default_rng(0)
    for name in [*photos, "new.jpg", "more_photos/one.png"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(chance.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / name)
