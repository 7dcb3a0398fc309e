import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.config import DataConfig, ModelConfig, RotaryScaling, RunConfig, loading
from transformer.config.loading import (
    Settings,
    build,
    dump_yaml,
    flatten,
    key_table,
    merge,
    parse_yaml,
    read_settings,
    shipped_names,
    to_settings,
)
from transformer.errors import UserError


@pytest.fixture
def save(tmp_path):
    def save(text, name="mine.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return save


def test_a_value_takes_the_type_of_its_key(save, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    path = save(
        "\ufeffdata:\r\n  source: no\r\n  target: 007\r\n  truncate: yes\r\n  prefix: '~/'\r\n"
        "  train: [~/my files/a.en, 2024]\r\noptimizer: {learning_rate: 1e-3, clip_norm: null}\r\n"
        "train.steps: 10_000\r\nmodel.dropout: .5\r\ndecode:\r\n"
    )
    assert flatten(read_settings(path).user) == {
        "data.source": "no",
        "data.target": "007",
        "data.truncate": True,
        "data.prefix": "~/",
        "data.train": ("/home/me/my files/a.en", "2024"),
        "optimizer.learning_rate": 0.001,
        "optimizer.clip_norm": None,
        "train.steps": 10_000,
        "model.dropout": 0.5,
    }


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.train=[a b.en, *.de]", ("a b.en", "*.de")),
        ("data.train=['a,b.en',\"c.de\"]", ("a,b.en", "c.de")),
        ("data.train=[ab] #1: x=y.tsv", "[ab] #1: x=y.tsv"),
        ("data.prefix=translate: ", "translate: "),
        ("data.prefix=[null]", "[null]"),
        ("data.prefix=null", "null"),
        ("data.prefix=", ""),
        ("data.valid=null", None),
        ("model.positions=none", "none"),
        ("model.channels=1", 1),
        ("model.bias=False", False),
        ("model.rotary_scaling.factor=8", 8.0),
        ("train.steps=1e5", 100_000),
        ("train.epochs=2", 2.0),
    ],
)
def test_an_override_is_read_as_typed(override, value):
    (read,) = flatten(read_settings({}, [override]).user).values()
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", "no key train.epoch. Did you mean train.epochs"),
        ("trian.epochs=1", "Did you mean train.epochs"),
        ("train.learning_rate=1", "Did you mean optimizer.learning_rate"),
        ("batch-size=1", "Did you mean train.batch_size"),
        ("decode.zzz=1", "Choose from: beam, bleu_tokenizer, early_stopping, length_penalty"),
        ("train.steps.x=1", "no key train.steps.x"),
        ("optimizer.name=Adam", "optimizer.name cannot be 'Adam'.*Did you mean adamw"),
        ("train.steps=1.5", "train.steps cannot be '1.5'. It takes a whole number"),
        ("train.steps=inf", "train.steps cannot"),
        ("train.epochs=0,5", "train.epochs cannot"),
        ("train.epochs=nan", "train.epochs cannot"),
        ("train.epochs=null", "train.epochs cannot"),
        ("model.dropout=10", r"\(at least 0, below 1\)"),
        ("decode.beam=129", "at most 128"),
        ("model.bias=maybe", "true or false"),
        ("model=big", "keys of its own"),
        ("train.steps", "is not key=value"),
    ],
)
def test_a_wrong_override_names_the_key_and_the_remedy(override, message):
    with pytest.raises(UserError, match=message):
        read_settings({}, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  seed: 2\n", "line 3: the key seed is repeated"),
        ("train: {seed: 1}\ntrain.seed: 2\n", "train.seed is repeated"),
        ("task: !!python/object/apply:builtins.int []", "remove the tag"),
        ("task: [a]", "task cannot be"),
        ("data: {train: [[a]]}", "data.train cannot be"),
        ("train:\n\tseed: 1", "line 2, is not valid YAML"),
        ("task: \0", "is not valid YAML"),
        ('task: "\\UFFFFFFFF"', "is not valid YAML"),
        ("train.seed=1", "is not a config"),
        ("extends: mine.yaml", "extends itself"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(save, text, message):
    with pytest.raises(UserError, match=rf"mine\.yaml.*{message}"):
        read_settings(save(text))


def test_shipped_values_are_kept_apart_from_the_users(save, monkeypatch):
    save("train: {seed: 1, steps: 1}", "shipped/base.yaml")
    demo = save("extends: base\ntrain: {steps: 2}", "shipped/demo.yaml")
    monkeypatch.setattr(loading, "SHIPPED", demo.parent)
    shipped = {"train": {"seed": 1, "steps": 2}}
    assert read_settings(None) == read_settings(demo) == Settings("demo", shipped, {})

    save("extends: demo\ntrain: {seed: 3, epochs: 3}", "own/common.yaml")
    mine = save("extends: common.yaml\ntrain: {epochs: 4, patience: 4}", "own/mine.yaml")
    user = {"train": {"seed": 3, "epochs": 4.0, "patience": 6}}
    overrides = ["train.patience=5", "train.patience=6"]
    assert read_settings(mine, overrides) == Settings("mine", shipped, user)
    assert read_settings({"extends": "demo", **user}) == Settings("demo", shipped, user)
    with pytest.raises(UserError, match="Did you mean demo"):
        read_settings("dmeo")


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_config_builds(name):
    settings = read_settings(name)
    assert (settings.name, settings.user) == (name, {})
    config = build(settings.shipped)
    assert build(to_settings(config)) == config


@dataclass(frozen=True)
class Window:
    size: int
    score: object = None


def test_python_values_are_converted_and_a_users_object_passes_through():
    window = Window(3)
    overrides = {
        "data.train": [Path("a.en"), "a.de"],
        "model": ModelConfig(encoder_attention=window, rotary_scaling=RotaryScaling(2.0)),
        "train": {"steps": np.int64(5)},
    }
    config = build(read_settings({}, overrides).user)
    assert config.model.encoder_attention is window
    assert config.model == overrides["model"]
    assert (config.data.train, config.train.steps) == (("a.en", "a.de"), 5)


def test_a_users_object_is_saved_as_a_name_without_its_address():
    model = ModelConfig(
        encoder_attention=merge,
        decoder_attention=Window(3, merge),
        cross_attention=functools.partial(merge),
    )
    saved = json.loads(json.dumps(to_settings(model)))
    assert saved["encoder_attention"] == "merge"
    assert saved["decoder_attention"] == "Window(size=3, score=<function merge>)"
    assert build(saved, ModelConfig).cross_attention == "partial"


def test_fields_are_checked_against_each_other_only_when_built():
    settings = read_settings({}, ["model.heads=7"]).user
    with pytest.raises(UserError, match="does not divide"):
        build(settings)
    assert build(merge(settings, {"model": {"width": 14}})).model.head_width == 2
    with pytest.raises(UserError, match=r"model\.width cannot be 0"):
        build({"width": 0}, ModelConfig)


def test_merging_is_deep_and_leaves_its_layers_alone():
    first = {"a": {"b": 1, "c": 2}, "d": {"e": 3}}
    assert merge(first, {"a": {"c": 4}, "d": None}) == {"a": {"b": 1, "c": 4}, "d": None}
    assert first == {"a": {"b": 1, "c": 2}, "d": {"e": 3}}


def test_a_dumped_config_reads_back_equal(save):
    tricky = ["no", "null", "~", "1e-3", "007", "true", "", " a: ", "\x85", "a\nb", "<<", "é"]

    def round_trip(text):
        config = RunConfig(data=DataConfig(train=("a", "b"), prefix=text, source=text))
        dumped = dump_yaml(to_settings(config))
        assert parse_yaml(dumped, "dump") == to_settings(config)
        assert build(read_settings(save(dumped)).user) == config

    for text in tricky:
        round_trip(text)
    given(st.text())(round_trip)()


def test_the_reference_page_is_current():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
    assert page.endswith(key_table()), "Run: python -m transformer.config.reference docs/config.md"
