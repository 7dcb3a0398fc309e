import dataclasses
import functools
import itertools
import os
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import transformer
from tests import own_attention, runs
from transformer.bundle import Usage
from transformer.config import DataConfig, loading
from transformer.data.encoding import encode_rows
from transformer.data.sources import open_split
from transformer.tasks import base, translation
from transformer.tasks.translation import FIELDS, recipe, scheduling, scores, search
from transformer.tasks.translation.batches import as_split
from transformer.training import plan

SOURCES, TARGETS = zip(*runs.pairs()[:11], strict=True)


@pytest.fixture(autouse=True)
def one_device():
    with runs.on_devices(1):
        yield


@functools.cache
def untrained():
    tokenizer = transformer.train_tokenizer(
        SOURCES + TARGETS, transformer.TokenizerConfig("character")
    )
    config = transformer.ModelConfig(
        vocab_size=tokenizer.vocab_size, width=16, heads=2, encoder_layers=1, decoder_layers=1
    )
    return transformer.init(config, jax.random.key(0)), config, tokenizer


def test_batches_from_strings_hold_each_pair_once_with_the_target_shifted():
    tokenizer, found = untrained()[2], []
    for batch in transformer.translation_batches(
        tokenizer, SOURCES, TARGETS, batch_size=3, row_length=48
    ):
        assert {x.shape for x in batch.values()} == {(3, 48)}
        for row in range(3):
            for segment in range(1, batch["target_segments"][row].max() + 1):
                source = batch["source_tokens"][row][batch["source_segments"][row] == segment]
                where = batch["target_segments"][row] == segment
                labels = batch["labels"][row][where]
                assert [*batch["target_tokens"][row][where]] == [tokenizer.start_id, *labels[:-1]]
                assert labels[-1] == source[-1] == tokenizer.end_id
                found.append((tokenizer.decode(source), tokenizer.decode(labels)))
    assert sorted(found) == sorted(zip(SOURCES, TARGETS, strict=True))


def test_a_loop_of_ones_own_gives_a_model_that_translates_and_saves(tmp_path):
    params, config, tokenizer = untrained()
    state = transformer.train_state(
        params, dataclasses.replace(config, dropout=0.0), optax.adam(0.01)
    )
    for batch in transformer.translation_batches(
        tokenizer, SOURCES[:3], TARGETS[:3], batch_size=3, epochs=150
    ):
        state, _ = transformer.train_step(state, batch)
    transformer.Model(state.params, config, tokenizer).save(tmp_path / "model")
    assert transformer.load(tmp_path / "model").translate(SOURCES[:3]) == list(TARGETS[:3])


@pytest.mark.parametrize(("rows", "devices"), [(1, 1), (4, 1), (16, 1), (4, 4), (16, 4)])
def test_each_of_eleven_examples_counts_once_in_any_batches_on_any_devices(rows, devices):
    params, config, tokenizer = untrained()
    split = as_split(
        encode_rows(tokenizer, list(zip(SOURCES, TARGETS, strict=True))), tokenizer.start_id
    )
    whole = split.take(np.arange(split.rows), None)
    expected = jax.jit(transformer.loss)(params, config, whole)
    with (
        runs.on_devices(devices),
        mock.patch.object(base, "tokens_at_once", lambda _: rows * split.length),
    ):
        model = transformer.Model(params, config, tokenizer)
        total, weight = base.total_loss(model, split)
    assert model.mesh.size == devices
    assert weight == sum(len(target) + 1 for target in TARGETS)
    assert total == pytest.approx(float(expected[0]), rel=1e-5)


def test_a_line_translates_the_same_alone_beside_a_long_one_and_on_four_devices():
    model = transformer.Model(*untrained())
    short, long = "The", "The dogs see the small red cats"
    alone = model.translate(short, beam=2)
    assert alone
    assert (
        model.translate([long, short], beam=2)[1]
        == alone
        == model.translate([short, long], beam=2)[0]
    )
    with runs.on_devices(4):
        assert transformer.Model(*untrained()).translate([short, long], beam=2)[0] == alone


def test_fifty_lengths_take_few_compilations():
    model, before = transformer.Model(*untrained()), scheduling._search._cache_size()
    assert all(model.translate("e" * length, beam=1) for length in range(1, 51))
    assert scheduling._search._cache_size() - before <= 3


@pytest.mark.parametrize("own", [own_attention.sliding_window, own_attention.LearnedBias()])
def test_an_attention_of_ones_own_trains_decodes_and_reloads(own, tmp_path, monkeypatch):
    places = own_attention.everywhere(own)
    settings = runs.write_corpus(tmp_path) | {f"model.{key}": own for key in places}
    model = runs.train(tmp_path / "run", settings)
    expected = model.translate(SOURCES[:2], n_best=1)
    if hasattr(own, "spec"):
        assert np.any(model.params["decoder"]["layers"]["0"]["cross"]["own"]["table"])
    model.save(tmp_path / "export")
    for folder in tmp_path / "run", tmp_path / "export":
        assert transformer.load(folder, **places).translate(SOURCES[:2], n_best=1) == expected
        with pytest.raises(transformer.UserError, match="attention of your own"):
            transformer.load(folder)
    monkeypatch.setitem(
        transformer.ATTENTIONS, loading.to_settings(model.config)["cross_attention"], own
    )
    assert transformer.load(tmp_path / "run").translate(SOURCES[:2], n_best=1) == expected


@pytest.mark.parametrize(
    ("reference", "output", "tokenizer"),
    [
        ("我们今天下午去公园散步了。", "我们今天下午去公园跑步了。", "zh"),
        ("私は今日の午後に公園へ行きました。", "私は今日の午後に学校へ行きました。", "char"),
        ("We went to the park in 北京 today.", "We went to the park in 北京 again.", "13a"),
    ],
)
def test_bleu_takes_a_tokenizer_that_suits_the_script(reference, output, tokenizer):
    found = scores.score([output], [reference])
    assert f"tok:{tokenizer}|" in found["bleu_signature"]
    assert 50 < found["bleu"] < 100


def test_the_bootstrap_tells_a_better_system_from_a_worse():
    references = [f"the {n} dogs run over the wide field" for n in range(40)]
    worse = [text.replace("run over", "sit in") for text in references]
    found = scores.compare(references, worse, references, "auto")
    assert found["against_bleu"] == pytest.approx(scores.score(worse, references)["bleu"])
    assert found["bleu_p_value"] < 0.01


def test_a_larger_corpus_gets_a_larger_model_and_fewer_epochs():
    small, large = (recipe.suited(tokens, 64) for tokens in (40_000, 130_000_000))
    assert small["model"]["width"] < large["model"]["width"]
    assert small["model"]["dropout"] > large["model"]["dropout"]
    assert small["train"]["epochs"] > large["train"]["epochs"]


@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("translate", {}, 1.5),
        ("translate", {"model.dropout": 0}, 0),
        ("translate", {"model.family": "recurrent"}, 0),
        ("wmt14_base", {"data.dataset": None, "data.source": "source", "data.target": "target"}, 0),
    ],
)
def test_a_small_corpus_gets_the_consistency_loss_where_it_helps(name, changes, wanted, tmp_path):
    changes = changes | runs.write_corpus(tmp_path) | {"tokenizer.kind": "character"}
    assert plan.begin(loading.read_settings(name, changes), None).config.train.consistency == wanted
    assert "consistency" not in recipe.suited(130_000_000, 64, consistent=True)["train"]


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("multi30k", 2e6, 3e6), ("wmt14_base", 62.4e6, 67.6e6), ("wmt14_big", 204.5e6, 221.5e6)],
)
def test_the_shipped_translators_have_their_stated_sizes(name, least, most):
    config = plan.resolve(loading.read_settings(name))
    model = dataclasses.replace(config.model, vocab_size=config.tokenizer.vocab_size)
    assert least <= transformer.count(transformer.spec(model)) <= most


@pytest.mark.parametrize(
    ("rival", "asked", "expected"),
    [
        (Usage(longest=32), None, ""),
        (Usage(longest=32), "Two ", "Two "),
        (Usage(longest=32, prefix="A "), None, "A "),
        (Usage(), None, "The "),
    ],
    ids=["trained with none", "asked for", "trained with its own", "pretrained"],
)
def test_a_rival_is_not_handed_a_prefix_that_it_never_saw(tmp_path, rival, asked, expected):
    (tmp_path / "test.tsv").write_text("source\ttarget\ndog\tchien\n")
    model = transformer.Model(*untrained(), Usage(longest=32, prefix="The "))
    other = transformer.Model(*untrained(), rival)
    with mock.patch.object(translation, "translate", wraps=search.translate) as called:
        model.evaluate(tmp_path / "test.tsv", beam=1, against=other, prefix=asked)
    prefixes = {call.args[0]: call.kwargs["prefix"] for call in called.call_args_list}
    assert prefixes == {model: asked or "The ", other: expected}


def test_evaluation_cuts_a_long_line_as_translation_does(tmp_path):
    line, path = "The The The The The The", tmp_path / "test.tsv"
    path.write_text(f"source\ttarget\n{line}\tLe chien.\n")
    params, config, tokenizer = untrained()
    model = transformer.Model(params, dataclasses.replace(config, max_length=16), tokenizer)
    found = model.evaluate(path, beam=1, truncate=True, output=tmp_path / "out")
    cut = model.translate(line, beam=1, truncate=True)
    assert (tmp_path / "out").read_text() == f"{cut}\n" != f"{model.translate(line, beam=1)}\n"
    path.write_text(f"source\ttarget\n{line[:15]}\tLe chien.\n")
    assert found["loss"] == model.evaluate(path, beam=1)["loss"]


def test_bytes_that_are_not_text_are_refused_in_a_line_and_in_a_prefix():
    model = transformer.Model(*untrained())
    for text, prefix in ("caf\udce9", ""), ("dog", "caf\udce9"):
        with pytest.raises(transformer.UserError, match="not UTF-8 text"):
            model.translate(text, prefix=prefix, beam=1)


@pytest.mark.peers
@pytest.mark.skipif("TRANSFORMER_DATA" not in os.environ, reason="needs the public data")
def test_t5_small_scores_what_its_peers_do_on_news():
    news = open_split(DataConfig(dataset="ntrex", source="en", target="de"), "test", FIELDS)
    sources, references = zip(*(x.values for x in itertools.islice(news, 128)), strict=True)
    model = transformer.load("google-t5/t5-small")
    outputs = model.translate(sources, beam=4, prefix="translate English to German: ")
    assert scores.score(outputs, references)["bleu"] == pytest.approx(25.46, abs=0.3)
