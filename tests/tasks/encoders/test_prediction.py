import csv
import io
import json

import jax
import numpy as np
import pytest
import tokenizers
from PIL import Image
from sklearn import metrics

from tests import tiny
from tests.hub import examples
from tests.tasks.encoders import untrained
from tests.tasks.encoders.untrained import LABELS
from transformer import Model, UserError, api, cli
from transformer.cli import process
from transformer.data.tokenizers import PretrainedTokenizer
from transformer.tasks.base import format_scores
from transformer.tasks.encoders import inputs, labels
from transformer.tasks.encoders.inputs import image_inputs, text_inputs

TEXTS = ["cat", "the cat sat on", "a", "dog ran", "zzz", "q"]
VISION = {"family": "vision", "image_size": 4, "patch_size": 2}


def alone(model, texts, **options):
    return untrained.forward(model.params, model.config, text_inputs(model, texts, **options))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command on a model in memory, and returns its standard output."""
    monkeypatch.setattr(process, "prepare", lambda: None)
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)

    def run(name, model, *arguments, stdin="", status=0):
        monkeypatch.setattr(api, "load", lambda *_, **__: model)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ended:
            cli.main([name, "MODEL", *map(str, arguments)])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_labels_come_ranked_and_in_the_order_of_the_inputs():
    model = untrained.model()
    found = model.predict([*TEXTS, " "], top=9)
    assert found.pop() == []
    for ranking, chances in zip(found, jax.nn.softmax(alone(model, TEXTS).logits), strict=True):
        assert [label for label, _ in ranking] == [LABELS[n] for n in np.argsort(-chances)]
        tiny.assert_close(np.array([p for _, p in ranking]), np.sort(chances)[::-1])
    assert model.predict(TEXTS[1]) == [(found[1][0].label, pytest.approx(found[1][0][1], 1e-4))]


@pytest.mark.parametrize(
    ("head", "pooling"), [("classifier", "first"), ("masked_words", "mean"), ("none", "max")]
)
def test_texts_that_share_rows_give_what_each_gives_alone(head, pooling, monkeypatch):
    monkeypatch.setattr(inputs, "tokens_at_once", lambda _: 64)
    monkeypatch.setattr(inputs, "PACKED_LENGTH", 16)
    model = untrained.model(head, pooling=pooling, max_length=32, positions="learned")
    texts = [*TEXTS, ("a", "cat"), "", "the cat sat on the mat", ("dog", "q")] * 3
    batches = list(inputs.packed_batches(model, inputs.encode_texts(model, texts)))
    assert ["places" in batch for _, batch in batches][:2] == [False, True]
    expected = alone(model, texts)
    tiny.assert_close(model.embed(texts), expected.pooled)
    if head == "classifier":
        found = [(n, best.probability) for n, x in enumerate(model.predict(texts)) for best in x]
        rows, chances = map(np.array, zip(*found, strict=True))
        tiny.assert_close(chances, jax.nn.softmax(expected.logits).max(1)[rows])


def test_vectors_are_the_models_own_pooling():
    model = untrained.model("none", unit_vectors=True)
    vectors, hidden = model.embed(TEXTS), np.asarray(alone(model, TEXTS).hidden)
    means = np.stack([hidden[n, : len(text) + 2].mean(0) for n, text in enumerate(TEXTS)])
    tiny.assert_close(vectors, means / np.linalg.norm(means, axis=1, keepdims=True))
    assert model.embed("cat").shape == (16,) and model.embed([]).shape == (0, 16)
    with pytest.raises(UserError, match=r"predict does not fit this model\. These do: embed"):
        model.predict("cat")


def test_many_lengths_need_few_compilations():
    model, before = untrained.model(max_length=64), labels.batch_logits._cache_size()
    for size in range(1, 51):
        model.predict("a" * size)
    assert labels.batch_logits._cache_size() - before == 3


def test_a_long_text_is_refused_or_cut_and_counted(capsys):
    model = untrained.model()
    with pytest.raises(UserError, match="Input 2 has 17 tokens, and the model takes 16"):
        model.predict(["a" * 14, "a" * 15])
    whole, cut = model.predict(["a" * 14, "a" * 14 + "zzz"], truncate=True)
    assert cut == whole
    assert "truncated to 16 tokens: 1, such as input 2" in capsys.readouterr().err


def test_each_mask_gets_its_likeliest_words_and_never_a_control_token():
    model, text = untrained.model("masked_words"), "[MASK]he c[MASK]t"
    chances = np.array(jax.nn.softmax(alone(model, [text], masks=True).logits[0, [1, 6], :]))
    chances[:, list(model.tokenizer.special_ids)] = 0
    for ranking, expected in zip(model.predict(text, top=10_000), chances, strict=True):
        assert len(ranking) == np.count_nonzero(expected)
        assert ranking[0].label == model.tokenizer.decode([expected.argmax()])
        assert ranking[0].probability == pytest.approx(expected.max(), 1e-4)
    with pytest.raises(UserError, match=r"Input 1 has no \[MASK\]"):
        model.predict("the cat")
    with pytest.raises(UserError, match=r"would drop a \[MASK\]"):
        model.predict("a" * 20 + "[MASK]", truncate=True)


def test_a_mask_stands_for_a_word_with_its_space_and_is_text_elsewhere():
    model = untrained.model("masked_words", kind="bpe", max_length=64)
    mask, [cat] = model.tokenizer.mask_id, model.tokenizer.encode(["cat"])[0]
    plain = text_inputs(model, ["cat sat on the cat mat"])["tokens"]
    masked = text_inputs(model, ["[MASK] sat on the [MASK] mat"], masks=True)["tokens"]
    assert masked.tolist() == np.where(plain == cat, mask, plain).tolist()
    assert mask not in text_inputs(model, ["the [MASK] <mask>"])["tokens"]


def test_a_model_of_pairs_takes_only_pairs(command):
    model = untrained.model(pairs=True)
    [(label, probability)] = model.predict(("cat", "dog"))
    assert command("predict", model, stdin="cat\tdog\n\n") == f"{label}\t{probability:.4f}\n\n"
    assert "a tab between them" in command("predict", model, "cat", status=2)
    with pytest.raises(UserError, match="classifies pairs of texts, and input 1"):
        model.predict(["cat", "dog"])


def test_scores_equal_scikit_learns_and_a_new_label_is_named(tmp_path, capsys):
    model, truths = untrained.model(pooling="max"), ["zebra", "007", "NA", "=1+1", "007", "007"]
    rows = ["text,label", f"{'a' * 30},007", *map(",".join, zip(TEXTS, truths, strict=True))]
    (tmp_path / "test.csv").write_text("\n".join(rows))
    scores = model.evaluate(tmp_path / "test.csv", output=tmp_path / "out.txt")
    found = model.predict(TEXTS, top=3)
    guesses = [ranking[0].label for ranking in found]
    assert (tmp_path / "out.txt").read_text().splitlines() == ["", *guesses]
    assert scores["accuracy"] == metrics.accuracy_score(truths, guesses)
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(truths, guesses, average="macro"))
    chances = [dict(r)[truth] for r, truth in zip(found, truths, strict=True) if truth != "NA"]
    assert scores["loss"] == pytest.approx(-np.log(chances).mean(), 1e-4)
    confused = [
        (c["label"], c["predicted"]) for c in scores["confusions"] for _ in range(c["count"])
    ]
    assert sorted(confused) == sorted(p for p in zip(truths, guesses, strict=True) if p[0] != p[1])
    assert (scores["examples"], scores["unknown_labels"]) == (6, ["NA"])
    notices = capsys.readouterr().err
    assert "lacks: 'NA'" in notices and "left out (--truncate scores them): 1" in notices


def test_confusions_are_shown_as_a_table():
    confusions = [{"count": 12, "label": "a\nb", "predicted": "007"}]
    assert format_scores({"loss": 0.5, "confusions": confusions}).splitlines() == [
        "loss        0.5000",
        "confusions  count  label  predicted",
        "            12     a b    007",
    ]


def test_labels_stay_text_in_each_kind_of_output(command, tmp_path):
    model, table = untrained.model(), tmp_path / "in.csv"
    table.write_text('id,question\n1,"a,\nb"\n')
    ranking = model.predict("a,\nb", top=3)
    arguments = ("--input", table, "--text", "question", "--top", 3)
    names = [label for label, _ in ranking]
    assert command("predict", model, *arguments).split("\t")[::2] == names
    record = json.loads(command("predict", model, *arguments, "--json"))
    assert record == {"input": "a,\nb", "predictions": [each._asdict() for each in ranking]}
    command("predict", model, *arguments, "--output", tmp_path / "out.csv")
    [cells] = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert cells[::2] == [name.replace("=", "'=") for name in names]


def test_embed_writes_a_row_for_each_line_or_nothing(command, tmp_path, monkeypatch):
    model, file = untrained.model(), tmp_path / "vectors.npy"
    monkeypatch.setattr(cli.items, "AT_ONCE", 2)
    command("embed", model, "--output", file, stdin="cat\n\ndog\n")
    assert "Input 3 has" in command(
        "embed", model, "--output", file, stdin="\n\n" + "a" * 30, status=2
    )
    tiny.assert_close(np.load(file), model.embed(["cat", "", "dog"]))


def test_a_picture_gives_one_result_as_a_file_an_image_or_an_array(command, tmp_path):
    model, path = untrained.model(**VISION), tmp_path / "a.png"
    pixels = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    inputs = image_inputs(model, [path])
    tiny.assert_close(inputs["images"][0], pixels / 127.5 - 1)
    chances = jax.nn.softmax(untrained.forward(model.params, model.config, inputs).logits[0])
    expected = [(LABELS[chances.argmax()], pytest.approx(float(chances.max()), 1e-4))]
    assert model.predict([str(path), Image.fromarray(pixels), pixels]) == [expected] * 3
    assert model.predict(path) == model.predict(pixels) == expected
    line = f"{path}\t{expected[0][0]}\t{chances.max():.4f}\n"
    assert command("predict", model, tmp_path) == command("predict", model, "--input", path) == line
    assert "Cannot read gone.png" in command("predict", model, stdin="gone.png\n", status=2)


@pytest.mark.parametrize("rows", [9, 14])
def test_only_words_fill_a_mask_whether_the_table_or_the_tokenizer_is_larger(rows):
    library = tokenizers.Tokenizer.from_str(examples.tokenizer_file("<s> $A </s>"))
    library.add_special_tokens(["<added>"])
    bert = examples.bundle("bert", head="masked_words", vocab_size=rows)
    model = Model(bert.params, bert.config, PretrainedTokenizer(library.to_str(), 0, 1, 2, 3))
    [words] = model.predict("a [MASK]", top=20)
    assert sorted(word.label for word in words) == ["a", "b", "c"]


def test_parts_that_do_not_belong_together_are_refused_and_give_no_nan():
    model, small = untrained.model(), untrained.model(vocab_size=24, max_length=4)
    with pytest.raises(UserError, match="the model's vocab_size is 24"):
        small.embed("zz")
    with pytest.raises(UserError, match="do not fit the model's config: see embedding/weight"):
        Model(small.params, model.config, model.tokenizer).embed("zz")
