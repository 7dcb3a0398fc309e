"""Files as they really come, through the commands from training to scores."""

import gzip
import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests import runs
from tests.commands import command
from transformer.data import grammar

ODD_PAIRS = [
    ("The dog\rsees\u2028a\u2029cat.", "Le chien voit un chat."),
    ("The cat sees a dog.", "Le chat\rvoit\x85un\vchien\f."),
    ("It says </s> and <pad>.", "Il dit </s> et <pad>."),
    ("A ǂ is rare.", "Un clic est rare."),
]
PAIRS = [*ODD_PAIRS, *grammar.sentences()["train"][:16]]
LEFT_OUT = [("", "Une source vide."), ("dog " * 5000, "chien")]
SETTINGS = {
    "tokenizer.kind": "bpe",
    "tokenizer.vocab_size": 8000,
    "train.batch_size": 64,
    "train.steps": 2,
    "data.row_length": 64,
}


def sides(folder, name, pairs, ending="", save=str.encode):
    paths = [folder / f"{name}.{language}{ending}" for language in ("en", "fr")]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_bytes(save("".join(line + "\n" for line in lines)))
    return paths


def train(folder, files):
    valid = sides(folder, "valid", PAIRS[:5])
    data = {"data.train": "[{},{}]".format(*files), "data.valid": "[{},{}]".format(*valid)}
    with runs.on_devices(1):
        ended = command(*runs.arguments(folder / "run", SETTINGS | data))
    assert ended.status == 0, ended.errors
    return ended.errors


def scores(*arguments):
    ended = command("evaluate", *arguments, "--json")
    assert ended.status == 0, ended.errors
    return json.loads(ended.output)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder of a run on twenty pairs, and what training it printed."""
    folder = tmp_path_factory.mktemp("small")
    files = sides(folder, "train", PAIRS + LEFT_OUT)
    files[1].write_bytes(files[1].read_bytes() + b"\n \n\n")
    return folder, train(folder, files)


def test_twenty_pairs_train_and_score_with_a_vocabulary_of_8000_and_a_batch_of_64(small):
    folder, printed = small
    size = runs.load(folder / "run").tokenizer.vocab_size
    assert size < 1000
    assert any("8,000" in line and f"{size}" in line for line in printed.splitlines())
    found = scores(folder / "run")
    assert found["examples"] == 5
    [(_, validated)] = runs.logged(folder / "run", "valid_loss")
    assert found["loss"] == pytest.approx(validated, 1e-4)


def test_training_counts_a_blank_side_and_a_long_line_and_keeps_odd_separators_inside(small):
    folder, printed = small
    assert "  20 examples in " in printed
    for reason, line in ("a blank source or target", 21), ("over 64 tokens", 22):
        assert f"1 left out for {reason}, such as {folder / 'train.en'}, line {line}" in printed


def test_rare_letters_new_emoji_and_spelt_control_tokens_stay_text(small):
    tokenizer = runs.load(small[0] / "run").tokenizer
    texts = ["A ǂ is rare.", "A 🦊 is new.", "It says </s> and <pad>."]
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert not tokenizer.special_ids & set(ids)


def test_a_windows_copy_is_the_same_data_and_a_finished_run_says_only_that(small):
    def as_windows(text):
        marked = "\ufeff" + text.replace("\n", "\r\n\ufeff")
        return gzip.compress(unicodedata.normalize("NFD", marked).encode())

    folder = small[0]
    *changes, last = train(
        folder, sides(folder, "copy", PAIRS + LEFT_OUT, ".gz", as_windows)
    ).splitlines()
    assert [change.partition(":")[0] for change in changes] == ["Changed data.train"]
    assert "is finished, at step 2" in last


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.tsv", 'id\tsource\n1\t"The dog sees\n2\t\n3\ta cat, too.\n', []),
        ("a.csv", 'Title\n\nid;Source \n1;"""The dog sees"\n2;\n3;a cat, too.\n', []),
        ("a.csv", 'id,en\n1,"""The dog sees"\n2,\n3,"a cat, too."\n', ["--source", "en"]),
        (
            "a.jsonl",
            '{"source": "\\"The dog sees"}\n{"source": null}\n{"source": "a cat, too."}',
            [],
        ),
    ],
)
def test_a_table_translates_as_the_lines_of_its_source_column(
    run, tmp_path, name, content, options
):
    (tmp_path / name).write_text(content, encoding="utf-8")
    expected = command("translate", run, stdin=b'"The dog sees\n\na cat, too.\n').output
    assert [bool(line) for line in expected.splitlines()] == [True, False, True]
    assert command("translate", run, "--input", tmp_path / name, *options).output == expected


def test_a_pattern_is_read_in_order_and_data_may_be_in_brackets(run, corpus, tmp_path):
    (tmp_path / "1.en").write_text("The dog sees a cat.")
    (tmp_path / "2.en").write_text("The bees find a book.\n")
    expected = command("translate", run, stdin=b"The dog sees a cat.\nThe bees find a book.").output
    assert command("translate", run, "--input", tmp_path / "*.en").output == expected != ""
    assert scores(run, "--data", f"[{corpus / 'test.en'},{corpus / 'test.fr'}]")["examples"] == 11


@pytest.mark.parametrize(
    ("reference", "name"), [("狗看见一只猫。", "zh"), ("犬がねこをみる。", "char")]
)
def test_bleu_splits_chinese_and_japanese_suitably_and_says_so(run, tmp_path, reference, name):
    files = sides(tmp_path, "test", [("The dog sees a cat.", reference)])
    assert f"|tok:{name}|" in command("evaluate", run, "--data", *files).output


def test_labels_stay_as_typed_from_training_to_prediction_and_a_new_one_is_named(tmp_path):
    labels = ["NA", "null", "007"]
    rows = [f"{text},{labels[n % 3]}\n" for n, (text, _) in enumerate(runs.pairs()[:12])]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "test.csv").write_text("text,label\nThe dog,007\nThe cat,7\n")
    settings = {f"data.{split}": tmp_path / f"{split}.csv" for split in ("train", "test")}
    settings |= {"task": "classification", "train.steps": 2}
    ended = command(*runs.arguments(tmp_path / "run", settings))
    assert ended.status == 0
    assert "'7'" in ended.errors
    printed = command("predict", tmp_path / "run", "The dog", "--top", 3).output
    assert sorted(printed.split("\t")[::2]) == sorted(labels)


def test_a_picture_in_any_form_is_embedded_as_its_upright_rgb(untrained_models, tmp_path):
    grey = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 8), dtype=np.uint8))
    for mode in ("RGB", "L", "P", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = grey.convert("RGB").transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / "turned by EXIF.png", exif=exif)
    turned.save(tmp_path / "unturned.png")
    command("embed", untrained_models / "vit", tmp_path, "--output", tmp_path / ".vectors.npy")
    *same, other = np.load(tmp_path / ".vectors.npy")
    np.testing.assert_allclose(same, [same[0]] * 5, atol=1e-6)
    assert not np.allclose(other, same[0], atol=1e-3)
