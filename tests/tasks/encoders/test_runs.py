import json

import numpy as np
import pytest
from PIL import Image

import transformer
from tests.tasks.encoders import untrained
from transformer import UserError
from transformer.config.loading import read_settings
from transformer.training import plan
from transformer.training.trainer import Trainer

TINY = {"model.width": 16, "model.encoder_layers": 1, "optimizer.name": "adamw"}
BRIEF = {"train.steps": 2, "train.validate_every": 2, "model.precision": "float32"}


def table(folder, labels, header="text,label", name="train.csv"):
    rows = [f"{'cat dog'[: n % 7 + 1]},{labels[n % len(labels)]}" for n in range(14)]
    (folder / name).write_text("\n".join([header, *rows]))
    return {"data.train": str(folder / name), "data.row_length": 16}


def begin(settings, parent=None, config="classify"):
    return plan.begin(read_settings(config, settings), parent)


def validations(model):
    return [(x["valid_loss"], x["valid_accuracy"]) for x in model.metrics if "valid_loss" in x]


def test_labels_stay_as_typed_and_the_batch_suits_eight_devices(tmp_path):
    run = begin(table(tmp_path, ["null", "NA", "007", "7"]))
    assert run.prepared.usage.labels == ("007", "7", "NA", "null")
    assert (run.config.model.classes, run.config.train.batch_size) == (4, 8)
    assert begin(table(tmp_path, ["NA", "null", "007", "7"])).record != run.record
    with pytest.raises(UserError, match="Every example has the label 'NA'"):
        begin(table(tmp_path, ["NA"]))


def test_a_column_of_second_texts_makes_pairs(tmp_path):
    records = [{"text": "a" * n, "text_pair": "b", "label": n % 2} for n in range(1, 9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    for settings, pairs in [
        ({"data.train": str(tmp_path / "pairs.jsonl")}, True),
        (table(tmp_path, ["a,x", "b,y"], "text,Text Pair,label", "1.csv"), True),
        (table(tmp_path, ["a,x", "b,y"], "text,b,label", "2.csv") | {"data.text_pair": "b"}, True),
        (table(tmp_path, ["a,x", "b,y"], "text,b,label", "3.csv"), False),
    ]:
        run = begin(settings)
        assert (run.prepared.usage.pairs, run.config.model.token_types) == (pairs, 2 * pairs)
        assert ("token_types" in Trainer(run).first_batch) == pairs


def test_the_parents_labels_and_head_are_kept_only_if_they_cover_the_data(tmp_path):
    parent = untrained.model()
    for given, labels in (
        (["007", "zebra"], untrained.LABELS),
        (["a", "b", "007"], ("007", "a", "b")),
    ):
        run = begin(table(tmp_path, given), parent)
        params = Trainer(run).initial_state(parent).params
        same = [
            np.array_equal(params[n]["weight"], parent.params[n]["weight"])
            for n in ("embedding", "classifier")
        ]
        assert run.prepared.usage.labels == labels
        assert run.config.optimizer.name == ("adamw" if labels == untrained.LABELS else "muon")
        assert same == [True, labels == untrained.LABELS]


@pytest.mark.parametrize(
    ("parent", "head"),
    [
        ({"pooler": True}, ("first", True)),
        ({"pooler": True, "unit_vectors": True}, ("mean", False)),
        ({"head": "masked_words"}, ("mean", False)),
        ({"head": "classifier", "pooler": True, "pooling": "max"}, ("max", True)),
    ],
)
def test_a_classifier_pools_as_its_parents_kind_does(tmp_path, parent, head):
    model = begin(table(tmp_path, "ab"), untrained.model(**{"head": "none"} | parent)).config.model
    assert (model.pooling, model.pooler) == head


@pytest.mark.parametrize("config", ["bert_pretrain", "classify", "classify_images"])
def test_a_child_starts_at_its_parents_score_which_evaluate_gives_too(tmp_path, config, capsys):
    settings, sizes = table(tmp_path, "ab"), TINY
    if config == "classify_images":
        settings, sizes = {"data.train": str(tmp_path / "photos")}, TINY | {"model.image_size": 16}
        for n in range(10):
            (tmp_path / "photos" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (5, 7), (20 * n, 0, 99)).save(
                tmp_path / f"photos/{'ab'[n % 2]}/{n}.png"
            )
    settings |= BRIEF | {"data.valid_fraction": 0.4}
    parent = transformer.train(config, settings | sizes, out=tmp_path / "parent")
    capsys.readouterr()
    settings |= {"optimizer.learning_rate": 1e-9, "train.best_by": "accuracy"}
    child = transformer.train(
        config, settings | {"init_from": str(parent.folder)}, out=tmp_path / "child"
    )
    assert "those of step 2" in capsys.readouterr().err, "of equal accuracies, the latest wins"
    scores = parent.evaluate()
    assert validations(child)[0] == validations(parent)[-1]
    assert (scores["loss"], scores["accuracy"]) == pytest.approx(validations(parent)[-1], 1e-5)


def test_test_pictures_are_checked_before_training(tmp_path, capsys):
    for split, count in ("train", 6), ("test", 2):
        for n in range(count):
            (folder := tmp_path / split / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (5, 7), (20 * n, 0, 99)).save(folder / f"{n}.png")
    settings = {f"data.{split}": str(tmp_path / split) for split in ("train", "test")}
    settings["data.valid"] = settings["data.test"]
    begin(settings, config="classify_images")
    assert "2 test pictures are also in the training data" in capsys.readouterr().err
    (tmp_path / "test/a/0.png").write_text("no picture")
    with pytest.raises(UserError, match=r"0\.png is damaged"):
        begin(settings | {"data.valid": None}, config="classify_images")
