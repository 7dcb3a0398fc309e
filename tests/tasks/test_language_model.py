import json
import math

import numpy as np
import pytest

import transformer
from tests import tiny
from transformer import Model
from transformer.bundle import Usage
from transformer.config import loading
from transformer.data.encoding import encode_documents
from transformer.data.tokenizers import CharacterTokenizer
from transformer.tasks import language_model
from transformer.training import plan

TOKENIZER = CharacterTokenizer.from_alphabet("abcé ")
DOCUMENTS = ["abc", "é cab", "b"]


def make(**changes):
    config = tiny.config(family="decoder", vocab_size=TOKENIZER.vocab_size, **changes)
    return Model(tiny.params(config), config, TOKENIZER)


def planned(name, parent=None, **settings):
    return plan.begin(loading.read_settings(name, settings), parent)


@pytest.mark.parametrize("separate", [True, False])
def test_each_token_and_each_end_is_a_label_once_and_no_start_is(separate):
    split = language_model.as_split(encode_documents(TOKENIZER, DOCUMENTS, 4), separate)
    batch = split.take(np.array([*range(split.rows), -1]), None)
    expected = [n for ids in TOKENIZER.encode(DOCUMENTS) for n in [*ids, TOKENIZER.end_id]]
    assert batch["labels"][batch["weights"] == 1].tolist() == expected
    assert ("segment_ids" in batch) == separate


def test_scores_are_those_of_each_document_alone(tmp_path):
    model, nats = make(), 0.0
    for ids in TOKENIZER.encode(DOCUMENTS):
        tokens = np.array([([TOKENIZER.start_id, *ids] + [0] * 8)[:8]])
        logits = np.asarray(tiny.logits(model.params, model.config, {"tokens": tokens}))[0]
        logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        nats -= sum(logs[place, n] for place, n in enumerate([*ids, TOKENIZER.end_id]))
    path = tmp_path / "documents.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    scores = model.evaluate(path)
    assert (scores["documents"], scores["tokens"]) == (3, 12)
    assert scores["loss"] == pytest.approx(nats / 12, 1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / 12), 1e-4)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / 10, 1e-5)


def test_a_file_is_not_emptied_for_outputs_that_the_task_does_not_have(tmp_path):
    for name in "text.txt", "kept.txt":
        (tmp_path / name).write_text("abc")
    with pytest.raises(transformer.UserError, match="have outputs to save"):
        make().evaluate(tmp_path / "text.txt", output=tmp_path / "kept.txt")
    assert (tmp_path / "kept.txt").read_text() == "abc"


def test_less_text_than_one_window_trains_scores_and_generates(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be, that is it")
    settings = {"model.width": 16, "model.decoder_layers": 1, "model.max_length": 64}
    settings |= {"data.train": tmp_path / "text.txt", "tokenizer.kind": "character"}
    settings |= {"train.steps": 2, "train.validate_every": 2, "optimizer.name": "adamw"}
    model = transformer.train("language_model", settings, out=tmp_path / "run")
    validated = [line["valid_loss"] for line in model.metrics if "valid_loss" in line]
    assert model.evaluate()["loss"] == pytest.approx(validated[-1], 1e-5)
    assert model.generate("to", max_new_tokens=1, seed=0).tokens


def test_a_parent_keeps_its_vocabulary_and_its_huge_context_but_rows_stay_short(tmp_path):
    (tmp_path / "text.txt").write_text("abc " * 50)
    config = tiny.config(family="decoder", vocab_size=99, max_length=131_072)
    parent = Model({}, config, TOKENIZER)
    run = planned("language_model", parent, **{"data.train": tmp_path / "text.txt"})
    assert (run.config.model.vocab_size, run.config.model.max_length) == (99, 131_072)
    assert (run.prepared.train.length, run.prepared.usage) == (1024, Usage(longest=None))
    assert run.prepared.tokenizer is TOKENIZER


def test_the_shipped_configs_keep_to_their_budgets():
    def size(name, vocab_size):
        config = plan.resolve(loading.read_settings(name), facts={"model.vocab_size": vocab_size})
        return transformer.count(transformer.spec(config.model)), config

    parameters, config = size("shakespeare", 85)
    assert parameters <= 810_000
    assert (config.model.max_length, config.train.batch_size, config.train.steps) == (64, 12, 2000)
    assert size("gpt2_124m", 50257)[0] == 124_439_808
