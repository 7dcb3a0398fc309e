import dataclasses
import errno

import jax
import pytest

from tests.hub.examples import assert_same, bundle, edit_json, tokenizer
from transformer import hub, sharding
from transformer.bundle import ImageProcessing, Usage
from transformer.config import DecodeConfig, RotaryScaling
from transformer.data.tokenizers import CharacterTokenizer
from transformer.errors import UserError
from transformer.hub import weights

CLASSIFIER = {"head": "classifier", "classes": 3, "pooling": "first"}
LABELS = Usage(labels=("zebra", "ant", "mole"))
PICTURES = dataclasses.replace(LABELS, images=ImageProcessing((0.1, 0.2, 0.3), (1.0, 2.0, 3.0), 3))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("kind", "usage", "changes"),
    [
        ("gpt2", None, {}),
        ("gpt2", None, {"tie_embeddings": False, "activation": "gelu_tanh"}),
        ("llama", None, {"key_value_heads": 1, "dropout": 0.2}),
        ("llama", None, {"rotary_scaling": RotaryScaling(2.0)}),
        ("llama", None, {"rotary_scaling": RotaryScaling(8.0, 16, 2.0, 3.0)}),
        ("t5", Usage(prefix="translate: ", decode=DecodeConfig(3, 0.6)), {"scale_outputs": True}),
        ("t5", None, {"gated_mlp": True, "tie_embeddings": False, "activation": "gelu"}),
        ("bert", Usage(max_tokens=7), {"pooling": "max", "unit_vectors": True}),
        ("bert", Usage(max_tokens=7), {"head": "masked_words", "tie_embeddings": False}),
        ("bert", LABELS, CLASSIFIER | {"unit_vectors": True}),
        ("bert", None, CLASSIFIER),
        ("vit", PICTURES, CLASSIFIER),
        ("vit", None, {"pooler": True, "channels": 1}),
    ],
)
def test_an_export_for_transformers_loads_back_the_same(tmp_path, kind, usage, changes):
    original = bundle(kind, usage, **changes)
    assert "Hugging Face's format" in hub.export(original, tmp_path / "out")
    assert not (tmp_path / "out/model.json").exists()
    assert_same(hub.load(tmp_path / "out"), original)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gpt2", {"scale_embeddings": True}, "GPT-2 in model.scale_embeddings"),
        ("gpt2", {"key_value_heads": 1}, "GPT-2 in model.key_value_heads"),
        ("llama", {"norm_position": "after"}, "Llama in model.norm_position"),
        ("llama", {"heads": 3, "head_size": 4}, "model.heads does not divide"),
        ("t5", {"positions": "sinusoidal"}, "T5 in model.positions"),
        ("t5", {"cross_attention": "mine"}, "T5 in model.cross_attention"),
        ("bert", CLASSIFIER | {"pooling": "mean"}, "BERT in model.pooling"),
        ("bert", {"token_types": 0}, "BERT in model.token_types"),
        ("vit", CLASSIFIER | {"pooler": True}, "ViT in model.pooler"),
    ],
)
def test_any_other_model_gets_our_format_and_a_reason(tmp_path, monkeypatch, kind, changes, reason):
    monkeypatch.setattr("transformer.layers.attention.ATTENTIONS", {"mine": print})
    original = bundle(kind, LABELS, **changes)
    sentence = hub.export(original, tmp_path / "out")
    assert "our own format" in sentence
    assert reason in sentence
    assert_same(hub.load(tmp_path / "out"), original)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (CharacterTokenizer.from_alphabet("ab"), "character tokenizer"),
        (tokenizer("t5"), "other control tokens"),
    ],
)
def test_a_tokenizer_that_transformers_would_change_means_our_format(tmp_path, other, reason):
    original = dataclasses.replace(bundle("gpt2", vocab_size=22), tokenizer=other)
    assert reason in hub.export(original, tmp_path / "out")
    assert_same(hub.load(tmp_path / "out"), original)


def test_an_edit_to_the_config_wins_over_our_notes(tmp_path):
    hub.export(bundle("llama", head_size=None), tmp_path / "out")
    edit_json(tmp_path / "out/config.json", rope_theta=5.0)
    assert hub.load(tmp_path / "out").config.rotary_base == 5.0


@pytest.mark.parametrize("changes", [{}, {"scale_embeddings": True}])
def test_weights_load_into_their_shards_and_export_from_them(tmp_path, changes):
    original, mesh = bundle("gpt2", **changes), sharding.make_mesh(fsdp=4, tensor=2)
    hub.export(original, tmp_path / "first")
    loaded = hub.load(tmp_path / "first", mesh=mesh)
    query = loaded.params["decoder"]["layers"]["0"]["attention"]["query"]["weight"]
    assert query.addressable_shards[0].data.shape == (2, 4)
    assert loaded.mesh == mesh
    hub.export(loaded, tmp_path / "second")
    assert_same(hub.load(tmp_path / "second"), original)


def test_an_earlier_export_is_replaced_whole_even_through_a_link(tmp_path):
    hub.export(bundle("bert"), tmp_path / "out")
    (tmp_path / "link").symlink_to("out")
    later = bundle("gpt2", scale_embeddings=True)
    hub.export(later, tmp_path / "link")
    assert_same(hub.load(tmp_path / "out"), later)
    assert not (tmp_path / "out/config.json").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "out"]


@pytest.mark.parametrize("name", ["notes.txt", "1_Pooling/notes.txt", "model.safetensors"])
def test_a_folder_that_holds_anything_else_is_left_as_it_is(tmp_path, name):
    hub.export(bundle("bert"), tmp_path / "out")
    (tmp_path / "out" / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="which no export wrote"):
        hub.export(bundle("gpt2"), tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_export_and_nothing_else(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.export(bundle("bert"), tmp_path / "out")
    before = contents(tmp_path)
    monkeypatch.setattr(weights, "save_file", fail)
    for name in ("out", "new"):
        with pytest.raises(UserError, match="No space left"):
            hub.export(bundle("gpt2"), tmp_path / name)
    assert contents(tmp_path) == before


def test_a_file_or_the_working_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="new folder inside it"):
        hub.export(bundle("gpt2"), ".")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UserError, match="is a file"):
        hub.export(bundle("gpt2"), "file")


def test_parameters_that_the_config_does_not_name_are_not_dropped(tmp_path):
    original = bundle("gpt2")
    params = original.params | {"adapter": {"weight": jax.numpy.ones(2)}}
    with pytest.raises(UserError, match="adapter/weight"):
        hub.export(dataclasses.replace(original, params=params), tmp_path / "out")
