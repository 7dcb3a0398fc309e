import collections
import functools
import hashlib
import http.server
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from transformer.config import DataConfig
from transformer.data import grammar
from transformer.data.downloads import Published
from transformer.data.examples import Stream, numbered
from transformer.data.sources import open_split
from transformer.errors import UserError

PAIR, SPLITS = ("source", "target"), ("train", "valid", "test")
public = pytest.mark.skipif("TRANSFORMER_DATA" not in os.environ, reason="needs the public data")


def values(split, fields=PAIR, documents=False, **keys):
    source = open_split(DataConfig(**keys), split, fields, documents=documents)
    return source and [example.values for example in source]


def test_own_training_files_replace_the_set_and_other_files_replace_one_split(tmp_path):
    own = tmp_path / "own.tsv"
    own.write_text("a b\tc d\n")
    replaced = [values(split, dataset="grammar", train=str(own)) for split in SPLITS]
    assert replaced == [[("a b", "c d")], None, None]
    sizes = [len(values(split, dataset="grammar", valid=str(own))) for split in SPLITS]
    assert sizes == [6000, 1, 500]


def test_a_users_own_function_is_a_set():
    def own(data, split, fields, documents):
        return Stream("own", lambda: numbered([(split, "b")], "own"), [], split)

    assert values("valid", dataset=own) == [("valid", "b")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"data.train=\[source.txt,target.txt\]"),
        ({"dataset": "multi30K"}, "Did you mean multi30k"),
        ({"dataset": "ntrex"}, "ntrex has no training split"),
        ({"dataset": "banking77"}, "has text and label, and this task needs source and target"),
        ({"dataset": "multi30k/tok", "target": "fr"}, "data.target cannot be 'fr'.*de, en"),
        ({"dataset": "grammar", "source": "en", "target": "en"}, "both en"),
    ],
)
def test_a_wrong_set_is_explained(keys, message):
    with pytest.raises(UserError, match=message):
        values("train", **keys)


@public
@pytest.mark.parametrize(
    ("keys", "fields", "counts"),
    [
        ({"dataset": "multi30k"}, PAIR, [29_000, 1014, 1000]),
        ({"dataset": "multi30k", "source": "fr"}, ("text",), [29_000, 1014, 1000]),
        ({"dataset": "multi30k/tok"}, PAIR, [29_000, 1014, 1000]),
        ({"dataset": "banking77"}, ("text", "label"), [10_003, None, 3080]),
        ({"dataset": "banking77"}, ("text",), [10_003, None, 3080]),
    ],
)
def test_public_sets_have_their_published_counts(keys, fields, counts):
    splits = [values(split, fields, **keys) for split in SPLITS]
    assert [rows and len(rows) for rows in splits] == counts
    assert all(len(row) == len(fields) and all(row) for row in splits[0])


@public
def test_the_quirks_of_the_public_files_are_read_rightly():
    assert sum("\t" in german for _, german in values("train", dataset="multi30k")) == 1
    assert (
        len({label for _, label in values("train", ("text", "label"), dataset="banking77")}) == 77
    )
    for target in ("de", "zh"):
        news = values("test", dataset="ntrex", target=target)
        assert len(news) == 1997
        assert not any("\r" in text for pair in news for text in pair)


@public
def test_shakespeare_is_cut_at_nine_tenths_of_its_characters():
    train, valid = (
        "".join(text for (text,) in values(split, ("text",), True, dataset="shakespeare"))
        for split in SPLITS[:2]
    )
    assert (len(train), len(valid)) == (1_003_854, 111_540)
    assert (
        train + valid == Path(os.environ["TRANSFORMER_DATA"], "shakespeare/input.txt").read_text()
    )


def test_a_fifth_of_each_digit_is_held_out():
    train, valid, test = (values(s, ("image", "label"), dataset="digits") for s in SPLITS)
    assert (len(train), valid, len(test)) == (1438, None, 359)
    held, kept = (collections.Counter(label for _, label in rows) for rows in (test, train))
    assert all(abs(held[d] - (held[d] + kept[d]) / 5) <= 1 for d in "0123456789")
    images = np.stack([image for image, _ in train])
    assert (images.shape[1:], images.dtype, images.max()) == ((8, 8, 1), np.uint8, 255)


def test_generated_sentences_are_distinct_and_test_words_are_seen_in_training(capsys):
    train, valid, test = (values(split, dataset="grammar") for split in SPLITS)
    assert "generated" in capsys.readouterr().err
    for side in (0, 1):
        assert len({pair[side] for pair in train + valid + test}) == 6700
        seen = {word for pair in train for word in pair[side].split()}
        assert {word for pair in test for word in pair[side].split()} <= seen
    assert test[0] == (
        "The small green hen likes a white hat.",
        "La petite poule verte aime un chapeau blanc.",
    )


def test_french_agrees_elides_and_places_its_adjectives():
    nouns = {noun.english: noun for noun in grammar.ANIMALS + grammar.THINGS}
    small, white = grammar.BEFORE[0], grammar.AFTER[1]
    for noun, *form, english, french in [
        ("bee", False, True, None, white, "the white bee", "l'abeille blanche"),
        ("bee", False, True, small, None, "the small bee", "la petite abeille"),
        ("bird", True, False, small, white, "two small white birds", "deux petits oiseaux blancs"),
        ("apple", False, False, None, None, "an apple", "une pomme"),
    ]:
        assert grammar.noun_phrase(nouns[noun], *form) == (english, french)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A set of one file, published on loopback from the folder `site`."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a.txt").write_bytes(b"text")
    monkeypatch.setenv("TRANSFORMER_DATA", str(tmp_path / "own"))
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        hashes = {"a.txt": hashlib.sha256(b"text").hexdigest()}
        yield Published("set", f"http://127.0.0.1:{server.server_port}", hashes)
        server.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_is_fetched_again(publisher, tmp_path):
    cached = Path(publisher.fetch("a.txt"))
    cached.write_bytes(b"damaged")
    assert Path(publisher.fetch("a.txt")).read_bytes() == b"text"
    (tmp_path / "site/a.txt").unlink()
    assert publisher.fetch("a.txt") == str(cached) == str(tmp_path / "cache/downloads/set/a.txt")


def test_a_wrong_or_failed_download_is_refused_and_not_kept(publisher, tmp_path):
    (tmp_path / "site/a.txt").write_bytes(b"other")
    with pytest.raises(UserError, match="wrong SHA-256"):
        publisher.fetch("a.txt")
    (tmp_path / "site/a.txt").unlink()
    with pytest.raises(UserError, match=r"404.*TRANSFORMER_DATA/set/a\.txt"):
        publisher.fetch("a.txt")
    assert not list((tmp_path / "cache/downloads/set").iterdir())


def test_the_users_copy_comes_first_and_is_checked_too(publisher, tmp_path):
    own = tmp_path / "own/set/a.txt"
    own.parent.mkdir(parents=True)
    own.write_bytes(b"text")
    assert publisher.fetch("a.txt") == str(own)
    own.write_bytes(b"edited")
    with pytest.raises(UserError, match="differs from the published file"):
        publisher.fetch("a.txt")
