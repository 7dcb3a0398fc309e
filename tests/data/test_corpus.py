import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.hub import examples as pretrained
from transformer.config.run import DataConfig, TokenizerConfig
from transformer.data import corpus as corpus_module
from transformer.data import encoding, examples, texts
from transformer.data.corpus import prepare
from transformer.data.encoding import encode_documents, encode_rows
from transformer.data.tokenizers import CharacterTokenizer
from transformer.errors import UserError

FIELDS = ("source", "target")
PAIRS = [(f"in {number}", f"out {number * 7}") for number in range(100)]
LETTERS = CharacterTokenizer.from_alphabet("abcdefghijklmnopqrstuvwxyz0123456789 :\n")


@pytest.fixture
def write(tmp_path):
    def write(pairs, name="train"):
        paths = tmp_path / f"{name}.en", tmp_path / f"{name}.de"
        for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
            path.write_text("\n".join(lines) + "\n")
        return tuple(map(str, paths))

    return write


def decoded(rows, tokenizer=LETTERS):
    """The text of every segment, in the order of the examples."""
    indices = np.arange(len(rows))
    sides, owners = rows.take(indices), rows.example_indices(indices)
    return [
        tuple(
            tokenizer.decode(side.tokens[row][side.segment_ids[row] == rank + 1]) for side in sides
        )
        for _, row, rank in sorted(
            (owner, *at) for at, owner in np.ndenumerate(owners) if owner >= 0
        )
    ]


def predicted_text(rows, tokenizer):
    [(tokens, segment_ids)] = rows.take(np.arange(len(rows)))
    return tokenizer.decode(tokens[:, 1:][segment_ids[:, 1:] > 0])


def test_rows_hold_every_pair_with_the_prefix_and_equal_those_made_in_memory(write, monkeypatch):
    monkeypatch.setattr(texts, "_CHUNK_BYTES", 50)
    data = DataConfig(train=write(PAIRS), valid=write(PAIRS[:3], "valid"), prefix="say: ")
    corpus = prepare(data, LETTERS, FIELDS, start=True)
    assert decoded(corpus.train) == [("say: " + source, target) for source, target in PAIRS]
    assert corpus.valid_examples() == PAIRS[:3]
    for tokens, segment_ids in corpus.train.take(np.array([0])):
        assert tokens[segment_ids == 1][[0, -1]].tolist() == [LETTERS.start_id, LETTERS.end_id]
    in_memory = encode_rows(LETTERS, PAIRS, corpus.row_length, start=True, prefix="say: ")
    assert in_memory.fingerprint() == corpus.train.fingerprint()


def test_the_summary_counts_what_is_left_out_and_the_overlap(write, capsys):
    pairs = [PAIRS[0], ("in", " "), ("x" * 40, "out"), *PAIRS[1:]]
    valid, test = write([("new", "neu"), PAIRS[5]], "valid"), write(PAIRS[:2], "test")
    data = DataConfig(train=write(pairs), valid=valid, test=test, row_length=16)
    corpus = prepare(data, LETTERS, FIELDS)
    assert decoded(corpus.train) == PAIRS
    for line in (
        "100 examples in 50 rows of 16 tokens",
        "tokens in a source: median 6, 90% up to 6, 99% up to 6, longest 41",
        f"1 left out for a blank source or target, such as {data.train[0]}, line 2",
        f"1 left out for over 16 tokens, such as {data.train[0]}, line 3",
        "1 of 2 validation examples have a source that is also in the training data",
        "2 of 2 test examples",
    ):
        assert line in corpus.summary
    assert corpus.summary in capsys.readouterr().err


def test_truncation_is_counted(write):
    files = write([("abcdefghij", "k"), ("l", "m")])
    corpus = prepare(DataConfig(files, files, row_length=4, truncate=True), LETTERS, FIELDS)
    assert decoded(corpus.train) == [("abc", "k"), ("l", "m")]
    assert "1 truncated for over 4 tokens" in corpus.summary
    assert decoded(corpus.valid) == [("abcdefghij", "k"), ("l", "m")]


def test_validation_rows_grow_to_the_longest_example_that_the_model_takes(write):
    valid = [("a" * 20, "b"), ("c", "d" * 99), ("e", "f")]
    data = DataConfig(train=write(PAIRS), valid=write(valid, "valid"), row_length=16)
    whole = prepare(data, LETTERS, FIELDS)
    assert (whole.valid.length, decoded(whole.valid)) == (112, valid)
    limited = prepare(data, LETTERS, FIELDS, longest=50)
    assert (limited.valid.length, decoded(limited.valid)) == (32, [valid[0], valid[2]])
    assert "1 left out for over 50 tokens" in limited.summary


@pytest.mark.parametrize(
    ("pairs", "settings", "message"),
    [
        ([("a", ""), ("b", " "), ("c", "d")], {}, "2 of 3 examples have a blank"),
        (PAIRS, {"row_length": 4}, "Raise data.row_length"),
        (PAIRS, {"row_length": 65}, "more than the 64 tokens that the model takes"),
    ],
)
def test_data_that_would_mostly_be_lost_is_refused(write, pairs, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(DataConfig(train=write(pairs), **settings), LETTERS, FIELDS, longest=64)


@pytest.mark.parametrize(
    ("letters", "longest", "expected"),
    [(5, None, 32), (15, None, 64), (15, 40, 40), (300, None, 512)],
)
def test_the_row_length_suits_the_corpus(write, letters, longest, expected):
    files = write([("a" * letters, "b")] * 3)
    assert (
        prepare(DataConfig(files, files), LETTERS, FIELDS, longest=longest).row_length == expected
    )


def test_the_hold_out_loses_nothing_shares_no_source_and_ignores_the_order_of_lines(write):
    pairs = PAIRS + [(source, "again") for source, _ in PAIRS] + [("yes", "ja")] * 200
    corpus = prepare(DataConfig(train=write(pairs)), LETTERS, FIELDS)
    train, valid = decoded(corpus.train), corpus.valid_examples()
    assert decoded(corpus.valid) == valid
    assert sorted(train + valid) == sorted(pairs)
    assert not dict(train).keys() & dict(valid).keys()
    assert "20 of the 400 examples are held out" in corpus.summary
    backwards = prepare(DataConfig(train=write(pairs[::-1])), LETTERS, FIELDS)
    assert backwards.valid_examples() == valid[::-1]


@pytest.mark.parametrize(
    ("count", "fraction", "sizes"),
    [(1, None, (1, 1)), (2, None, (1, 1)), (10, 0.3, (7, 3)), (10, 0.999, (1, 9))],
)
def test_few_examples_still_train_and_validate(write, count, fraction, sizes):
    data = DataConfig(train=write(PAIRS[:count]), valid_fraction=fraction)
    corpus = prepare(data, TokenizerConfig(), FIELDS)
    assert (corpus.train.examples, corpus.valid.examples) == sizes
    assert ("validation uses the training data" in corpus.summary) == (count == 1)


def test_the_vocabulary_is_learnt_from_training_text_alone(write):
    pairs = [(letter, "x") for letter in "αβγδεζηθ"]
    corpus = prepare(DataConfig(train=write(pairs)), TokenizerConfig(kind="character"), FIELDS)
    unknown = [pair for pair in pairs if corpus.tokenizer.token_id(pair[0]) is None]
    assert unknown == corpus.valid_examples() == decoded(corpus.valid, corpus.tokenizer)


def test_the_second_time_nothing_is_done_again_and_the_summary_is_the_same(write, monkeypatch):
    data = DataConfig(train=write(PAIRS))
    first = prepare(data, TokenizerConfig(), FIELDS)
    monkeypatch.delattr(texts, "_store")
    monkeypatch.delattr(encoding, "train_tokenizer")
    monkeypatch.delattr(encoding, "encode_side")
    monkeypatch.delattr(corpus_module, "pack")
    second = prepare(data, TokenizerConfig(), FIELDS)
    assert (second.fingerprint, second.summary) == (first.fingerprint, first.summary)
    assert second.train.fingerprint() == first.train.fingerprint()


def test_an_edit_that_keeps_size_and_time_is_noticed(write):
    data = DataConfig(train=write(PAIRS), valid=write(PAIRS[:2], "valid"))
    before, stamp = prepare(data, LETTERS, FIELDS), Path(data.train[1]).stat()
    write([("in 0", "out 9"), *PAIRS[1:]])
    os.utime(data.train[1], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = prepare(data, LETTERS, FIELDS)
    assert decoded(after.train)[0] == ("in 0", "out 9")
    assert after.fingerprint != before.fingerprint


def test_the_fingerprint_follows_the_rows_and_not_the_files(write):
    def fingerprint(train, valid=PAIRS[:2], name="train", **settings):
        data = DataConfig(write(train, name), write(valid, "valid"), row_length=16, **settings)
        return prepare(data, LETTERS, FIELDS).fingerprint

    same = [("", "blank"), ("long" * 9, "out"), *PAIRS]
    assert fingerprint(PAIRS) == fingerprint(same, name="moved", test=write(PAIRS, "test"))
    assert fingerprint(PAIRS) != fingerprint(PAIRS, valid=PAIRS[:3])
    assert fingerprint(PAIRS) != fingerprint(PAIRS, prefix="a")


def test_labels_stay_text_and_line_up_with_the_segments(tmp_path):
    lines = [f"text {number},{number:03}" for number in range(40)]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *lines]))
    corpus = prepare(DataConfig(str(tmp_path / "train.csv")), LETTERS, ("text",), labels=("label",))
    for rows, part in ((corpus.train, corpus.splits.train), (corpus.valid, corpus.splits.valid)):
        assert decoded(rows) == [(f"text {int(label)}",) for label in part.column("label")]


@pytest.mark.parametrize("kind", ["bpe", "character"])
@pytest.mark.parametrize("text", ["ab", "é😀😀", "One 😀 line.\n\n  And é another▁\n" * 40])
def test_a_document_in_pieces_is_predicted_whole_with_its_end_held_out(
    tmp_path, monkeypatch, kind, text
):
    monkeypatch.setattr(examples, "PIECE_CHARACTERS", 10)
    monkeypatch.setattr(texts, "_CHUNK_BYTES", 100)
    (tmp_path / "book.txt").write_text(text)
    data = DataConfig(train=str(tmp_path / "book.txt"), row_length=16)
    corpus = prepare(data, TokenizerConfig(kind), ("text",), documents=True)
    train, valid = (predicted_text(rows, corpus.tokenizer) for rows in (corpus.train, corpus.valid))
    assert train + valid == text
    assert corpus.valid_examples() == [(valid,)]
    assert corpus.splits.valid.size("text") == len(valid.encode())
    assert 0 <= corpus.splits.valid.size("text") - len(text.encode()) / 10 < 4
    assert (corpus.train.examples, corpus.train.length, corpus.row_length) == (1, 17, 16)


def test_whole_documents_are_held_out_and_rows_equal_those_made_in_memory(tmp_path):
    documents = [f"document\n{number}" for number in range(45)]
    lines = [json.dumps({"text": text}) for text in [" ", *documents]]
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    data = DataConfig(train=str(tmp_path / "train.jsonl"))
    corpus = prepare(data, LETTERS, ("text",), documents=True, longest=20)
    assert corpus.valid_examples() == [(text,) for text in documents[-4:]]
    assert corpus.train.fingerprint() == encode_documents(LETTERS, documents[:-4], 20).fingerprint()


@pytest.mark.skipif("TRANSFORMER_DATA" not in os.environ, reason="needs the public data")
def test_multi30k_packs_into_full_rows_of_64():
    stem = Path(os.environ["TRANSFORMER_DATA"], "multi30k", "tok")
    train, valid = (
        tuple(str(stem / f"{split}.lc.norm.tok.{language}") for language in ("en", "de"))
        for split in ("train", "val")
    )
    corpus = prepare(DataConfig(train, valid), TokenizerConfig(), FIELDS)
    assert (corpus.train.examples, corpus.valid.examples) == (29_000, 1014)
    assert (corpus.row_length, corpus.tokenizer.vocab_size) == (64, 8000)
    assert min(corpus.train.tokens) / (64 * len(corpus.train)) > 0.97


def test_text_that_a_given_tokenizer_cannot_spell_is_counted(write, capsys):
    files = write([("a b", "c 狗 猫"), ("b", "a")])
    prepare(DataConfig(train=files, valid=files), pretrained.tokenizer("t5"), FIELDS)
    notices = capsys.readouterr().err
    assert "cannot spell all of the target: 2 of its tokens (33.3%)" in notices
    assert "all of the source" not in notices
