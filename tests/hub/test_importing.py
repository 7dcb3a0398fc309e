import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.hub.examples import assert_same, bundle, edit_json, edit_tensors, tokenizer_file
from transformer import hub
from transformer.bundle import Bundle, ImageProcessing, Usage
from transformer.errors import UserError

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def saved(folder, kind, usage=None, **changes):
    original = bundle(kind, usage, **changes)
    hub.export(original, folder)
    return original


def refusal(folder):
    with pytest.raises(UserError) as caught:
        hub.load(folder)
    return str(caught.value)


def test_a_hand_made_gpt2_is_split_and_turned_into_our_layout(tmp_path):
    shapes = {"wte": (5, 2), "wpe": (3, 2), "lm_head": (5, 2), "ln_f": (2,)}
    shapes |= {"h.0.ln_1": (2,), "h.0.ln_2": (2,), "h.0.attn.c_attn": (2, 6)}
    shapes |= {"h.0.attn.c_proj": (2, 2), "h.0.mlp.c_fc": (2, 8), "h.0.mlp.c_proj": (8, 2)}
    tensors = {"h.0.attn.bias": np.ones((1, 1, 3, 3), bool)}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = np.arange(np.prod(shape), dtype=np.float16).reshape(shape)
        if name.startswith(("h.", "ln")):
            tensors[f"{name}.bias"] = np.arange(shape[-1], dtype=np.float16)
    save_file(tensors, tmp_path / "model.safetensors")
    sizes = {"vocab_size": 5, "n_positions": 3, "n_embd": 2, "n_head": 1, "n_layer": 1}
    edit_json(tmp_path / "config.json", model_type="gpt2", tie_word_embeddings=False, **sizes)

    loaded = hub.load(tmp_path)
    key = loaded.params["decoder"]["layers"]["0"]["attention"]["key"]
    assert key["weight"].tolist() == [[2, 3], [8, 9]]
    assert key["bias"].tolist() == [2, 3]
    assert loaded.params["output"]["weight"].tolist() == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    assert (loaded.config.activation, loaded.tokenizer) == ("gelu_tanh", None)


def test_bfloat16_weights_in_several_files_load_as_float32(folder):
    original = saved(folder, "llama")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: x.astype(jnp.bfloat16) for name, x in tensors.items() if files[name] == file}
        save_file(part, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=files)

    params = hub.load(folder).params
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), original.params)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), params, rounded)
    (folder / "part-1.safetensors").unlink()
    assert "lacks part-1.safetensors" in refusal(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    assert "outside its folder" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all: {name: all[name] for name in all if name != QUERY}, f"lack {QUERY}"),
        (lambda all: all | {"model.adapter": all[QUERY]}, "hold model.adapter"),
        (lambda all: all | {QUERY: all[QUERY][:4]}, f"{QUERY} the shape (4, 8) and not (8, 8)"),
        (lambda all: all | {QUERY: all[QUERY].astype(np.int8)}, f"{QUERY} is quantised"),
    ],
)
def test_every_tensor_is_accounted_for(folder, change, message):
    saved(folder, "llama")
    edit_tensors(folder, change)
    assert message in refusal(folder)


def test_a_stored_output_layer_is_tied_only_if_it_equals_the_table(folder):
    original = saved(folder, "t5")
    table = original.params["embedding"]["weight"]
    edit_tensors(folder, lambda all: all | {"lm_head.weight": table})
    edit_tensors(
        folder, lambda all: all | {"encoder.embed_tokens.weight": all.pop("shared.weight")}
    )
    assert_same(hub.load(folder), original)
    edit_tensors(folder, lambda all: all | {"lm_head.weight": 2 * table})
    np.testing.assert_array_equal(hub.load(folder).params["output"]["weight"], 2 * table.T)


def test_an_early_pretraining_checkpoint_of_bert_loads(folder):
    def early(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    original = saved(folder, "bert", head="masked_words")
    unused = {"bert.embeddings.position_ids": np.arange(9), "cls.seq_relationship.bias": np.ones(2)}
    edit_tensors(folder, lambda all: {early(name): x for name, x in all.items()} | unused)
    edit_json(folder / "config.json", architectures=["BertForPreTraining"])
    assert_same(hub.load(folder), original)


def test_labels_follow_their_numbers_and_not_the_order_in_the_file(folder):
    labels = tuple("lkjihgfedcba")
    saved(folder, "bert", Usage(labels), head="classifier", classes=12, pooling="first")
    edit_json(
        folder / "config.json", id2label=dict(sorted((str(n), x) for n, x in enumerate(labels)))
    )
    assert hub.load(folder).usage.labels == labels


@pytest.mark.parametrize(
    ("kind", "file", "key", "value"),
    [
        ("gpt2", "config.json", "model_type", "mamba"),
        ("gpt2", "config.json", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "config.json", "activation_function", "quick_gelu"),
        ("gpt2", "config.json", "n_embd", "wide"),
        ("gpt2", "config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("gpt2", "tokenizer_config.json", "auto_map", {"AutoTokenizer": "own.Tokenizer"}),
        ("gpt2", "config.json", "quantization_config", {"bits": 4}),
        ("llama", "config.json", "rope_scaling", {"type": "yarn", "factor": 2}),
        ("llama", "config.json", "rope_parameters", {"rope_type": "llama3"}),
        ("llama", "config.json", "partial_rotary_factor", 0.5),
        ("llama", "config.json", "mlp_bias", False),
        ("t5", "config.json", "dense_act_fn", "mish"),
        ("bert", "config.json", "position_embedding_type", "relative_key"),
        ("bert", "config.json", "architectures", ["BertForTokenClassification"]),
        ("bert", "config.json", "problem_type", "multi_label_classification"),
        ("bert", "1_Pooling/config.json", "pooling_mode", "lasttoken"),
        ("bert", "sentence_bert_config.json", "do_lower_case", True),
        ("bert", "config_sentence_transformers.json", "default_prompt_name", "query"),
        ("vit", "config.json", "image_size", [4, 8]),
        ("vit", "config.json", "qkv_bias", False),
        ("vit", "preprocessor_config.json", "do_center_crop", True),
        ("vit", "preprocessor_config.json", "size", {"shortest_edge": 4}),
    ],
)
def test_what_we_cannot_reproduce_is_refused_by_name(folder, kind, file, key, value):
    saved(folder, kind, Usage(images=ImageProcessing()))
    edit_json(folder / file, **{key: value})
    if key == "do_lower_case":
        content = (folder / "tokenizer.json").read_text()
        (folder / "tokenizer.json").write_text(content.replace('"c":', '"A":'))
    assert re.search(rf"\b{key}\b", refusal(folder).replace(str(folder), ""))


def test_a_sentence_model_with_a_further_layer_is_refused(folder):
    saved(folder, "bert")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense"}]))
    assert "Dense" in refusal(folder)


def test_pickled_weights_and_a_tokenizer_that_we_cannot_read_are_refused(folder):
    saved(folder, "gpt2")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only pickled weights" in refusal(folder)
    (folder / "tokenizer.json").rename(folder / "vocab.json")
    assert "no tokenizer.json" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    saved(folder, "gpt2")
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert re.search(f"{name} is (missing or )?damaged", refusal(folder))


def test_control_tokens_come_from_the_tokenizers_and_the_generation_config(folder):
    saved(folder, "llama")
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer.json").write_text(tokenizer_file("$A"))
    templates = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    options = {"eos_token": {"content": "<turn>"}, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    edit_json(folder / "generation_config.json", eos_token_id=[2, 5], pad_token_id=-1)
    assert hub.load(folder).tokenizer.settings() == {
        "pad_id": 5,
        "start_id": 1,
        "end_id": 5,
        "mask_id": None,
        "chat_template": "yes",
        "stop_ids": (5, 2),
        "starts_text": False,
    }


def test_a_tokenizer_with_more_words_than_the_table_is_refused(folder):
    with mock.patch.object(Bundle, "check"):  # Our own export would refuse to write it.
        saved(folder, "gpt2", vocab_size=7)
    assert "9 tokens" in refusal(folder)
