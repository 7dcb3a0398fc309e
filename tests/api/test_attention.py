"""`model.attention` and `transformer attention` show the model's own weights."""

import json
import re

import jax
import numpy as np
import pytest
from PIL import Image

import transformer
from tests import runs, tiny
from tests.tiny import assert_close
from transformer import cli, limits, sharding
from transformer.api import attention as glue
from transformer.bundle import Usage
from transformer.config import DecodeConfig, TokenizerConfig
from transformer.viz.packing import WEIGHT_DECIMALS, pack

PICTURE = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
VISION = {"family": "vision", "image_size": 8, "patch_size": 4, "channels": 1}


@pytest.fixture(autouse=True)
def one_device():
    with runs.on_devices(1):
        yield


@pytest.fixture(scope="module")
def make():
    tokenizer = transformer.train_tokenizer(["abc de"], TokenizerConfig(kind="character"))

    def make(usage=None, **changes):
        config = tiny.config(vocab_size=tokenizer.vocab_size, **changes)
        return transformer.Model(tiny.params(config), config, tokenizer, usage or Usage())

    return make


def own_maps(model, *inputs):
    run = jax.jit(lambda params: transformer.apply(params, model.config, *inputs, return_maps=True))
    return run(model.params).maps


def ids(model, text, start=False, end=False):
    tokenizer = model.tokenizer
    first, last = [tokenizer.start_id] * start, [tokenizer.end_id] * end
    return np.array([first + tokenizer.encode([text])[0] + last])


def command(*arguments):
    with pytest.raises(SystemExit) as leaving:
        cli.main(["attention", *map(str, arguments)])
    return leaving.value.code


def test_a_translator_shows_three_maps_with_its_prefix_and_the_given_target(make):
    model = make(Usage(prefix="d "), decoder_layers=2)
    found = model.attention("abc", "ed")
    expected = own_maps(model, ids(model, "d abc", end=True), ids(model, "ed", start=True))
    assert list(found.maps) == ["encoder", "decoder", "cross"]
    for name, each in found.maps.items():
        assert_close(each.weights, expected[name].weights[:, 0])
    assert found["cross"].key_tokens == [*"d abc", "</s>"]
    assert found["cross"].query_tokens == ["e", "d", "</s>"]
    assert found["decoder"].query_tokens == ["<s>", "e", "d"]
    np.testing.assert_array_equal(found["decoder"].visible, [np.tri(3)] * 2)


@pytest.mark.parametrize("kind", ["additive", "dot"])
def test_a_recurrent_model_shows_one_head_with_queries_only_for_a_dot_product(make, kind):
    model = make(family="recurrent", recurrent_attention=kind)
    found = model.attention("abc", "ed")
    expected = own_maps(model, ids(model, "abc", end=True), ids(model, "ed", start=True))
    assert list(found.maps) == ["cross"]
    assert_close(found["cross"].weights, expected["cross"].weights[:, 0])
    assert (found["cross"].queries is None) == (found["cross"].keys is None) == (kind != "dot")
    assert found.html().startswith("<!")


def test_without_a_target_a_translator_follows_its_own_translation(make):
    usage = Usage(decode=DecodeConfig(beam=1))
    model = make(usage, family="recurrent", recurrent_attention="dot", max_length=64)
    written = model.attention("abc")["cross"].query_tokens
    assert "".join(written) == model.translate("abc") + "</s>" != "</s>"


def test_grouped_keys_and_values_are_repeated_for_the_heads_that_use_them(make):
    model = make(family="decoder", key_value_heads=2, positions="rotary")
    found = model.attention("abc")["decoder"]
    expected = own_maps(model, ids(model, "abc", start=True))["decoder"]
    assert_close(found.weights, expected.weights[:, 0])
    assert_close(found.queries @ found.keys.swapaxes(-1, -2) / 2, found.scores)
    assert_close(found.values[0], expected.values[0, 0].swapaxes(0, 1)[np.array([0, 0, 1, 1])])


def test_maps_are_float32_even_on_an_accelerator_unless_less_is_asked_for(make, monkeypatch):
    def maps(precision):
        return make(family="decoder", precision=precision).attention("abc")["decoder"].weights

    exact = maps("float32")
    assert 1e-4 < np.abs(maps("bfloat16") - exact).max() < 0.01
    monkeypatch.setattr(sharding, "platform", lambda: "gpu")
    assert_close(maps("auto"), exact)


def test_an_encoder_reads_masks_and_pairs(make):
    model = make(family="encoder", token_types=2)
    found = model.attention(("a[MASK]", "b"))["encoder"]
    assert found.query_tokens == ["<s>", "a", "<mask>", "</s>", "b", "</s>"]
    a, b = ids(model, "ab")[0]
    expected = own_maps(model, np.array([[1, a, 3, 2, b, 2]]), None, np.array([[0] * 4 + [1] * 2]))
    assert_close(found.weights, expected["encoder"].weights[:, 0])


def test_a_picture_is_shown_as_the_model_saw_it(make):
    model = make(**VISION)
    found = model.attention(PICTURE)
    expected = own_maps(model, PICTURE[None, :, :, None] / np.float32(127.5) - 1)
    assert_close(found["encoder"].weights, expected["encoder"].weights[:, 0])
    assert found.grid == (2, 2)
    np.testing.assert_array_equal(found.image, np.stack([PICTURE] * 3, axis=-1))


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["a" * 16], "The text has 17 tokens, and the model takes 16. Shorten it.$"),
        ({}, ["a", "a" * 16], "The target has 17 tokens"),
        ({"usage": Usage(longest=8)}, ["a" * 8], "the model takes 8"),
        ({"family": "decoder"}, ["a" * 16], "has 17 tokens"),
        ({"family": "encoder"}, ["a" * 15], "has 17 tokens, and the model takes 16. Shorten it.$"),
        ({"family": "decoder"}, ["a" * 15], "1,024 attention weights, and the limit is 1,000"),
        ({"family": "decoder"}, ["a", "b"], "Only a translator"),
        ({"family": "decoder"}, [" "], "not blank"),
        ({"family": "decoder"}, [["a", "b"]], "needs one text"),
        ({"family": "encoder"}, ["a\udcff"], "not UTF-8"),
        ({"family": "recurrent"}, ["a"], "These do: translate"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_computed(
    make, monkeypatch, changes, arguments, message
):
    monkeypatch.setattr(limits, "ATTENTION_WEIGHTS", 1000)
    monkeypatch.setattr(glue.sharding, "fetch", pytest.fail)
    with pytest.raises(transformer.UserError, match=message):
        make(**changes).attention(*arguments)


def test_the_command_writes_the_weights_of_the_chosen_layers_into_the_page(make, tmp_path):
    model = make(family="decoder", decoder_layers=3)
    model.save(tmp_path / "model")
    page = tmp_path / "page.html"
    assert command(tmp_path / "model", "abc", "--output", page, "--layers", "0,2") == 0
    [shown] = json.loads(re.search(r'\{"maps":.*?(?=</script>)', page.read_text())[0])["maps"]
    weights = np.asarray(own_maps(model, ids(model, "abc", start=True))["decoder"].weights)
    assert shown["queryTokens"] == ["<s>", *"abc"]
    assert [(layer["number"], layer["weights"]) for layer in shown["layers"]] == [
        (n, pack(weights[n, 0], 10**WEIGHT_DECIMALS, "weights")) for n in (0, 2)
    ]


def test_the_command_draws_a_picture_but_never_over_it(make, tmp_path, capsys):
    model, picture = tmp_path / "model", tmp_path / "picture.png"
    make(**VISION).save(model)
    Image.fromarray(PICTURE).save(picture)
    assert command(model, picture, "--output", tmp_path / "figure.png") == 0
    with Image.open(tmp_path / "figure.png") as figure:
        assert figure.width > 100
    for options, message in [
        (["--output", picture], "also an input"),
        (["--output", tmp_path / "a.pdf"], ".html or .png"),
        (["--output", tmp_path / "a.html", "--layers", "0-2"], "such as 0,5"),
        (["--output", tmp_path / "a.html", "--layers", "1"], "from 0 to 0"),
    ]:
        assert command(model, picture, *options) == 2
        assert message in capsys.readouterr().err
    with Image.open(picture) as kept:
        np.testing.assert_array_equal(kept, PICTURE)
