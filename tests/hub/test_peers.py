"""Against `transformers`: tiny random models for the variants, and the published models."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from tests.hub import examples
from transformer import hub, models, sharding
from transformer.layers import stack
from transformer.models import decoder, encoder_decoder
from transformer.training.step import train_state, train_step

pytestmark = pytest.mark.peers

GPT2 = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 40, "max_position_embeddings": 32}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2}
VIT = SIZES | {"image_size": 8, "patch_size": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 0.5, "high_freq_factor": 4.0, "rope_theta": 50.0}
UNTIED = {"tie_word_embeddings": False}
VARIANTS = [
    ("GPT2LMHeadModel", GPT2),
    ("GPT2LMHeadModel", GPT2 | UNTIED | {"n_inner": 20, "activation_function": "gelu"}),
    ("GPT2LMHeadModel", GPT2 | {"scale_attn_weights": False, "layer_norm_epsilon": 0.1}),
    ("GPT2LMHeadModel", GPT2 | {"activation_function": "gelu_fast"}),
    ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2, "head_dim": 6, "rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", TEXT | {"attention_bias": True, "mlp_bias": True, "rope_theta": 7.0}),
    ("LlamaForCausalLM", TEXT | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("LlamaForCausalLM", TEXT | {"rope_parameters": LLAMA3, "head_dim": 16}),
    ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}),
    ("T5ForConditionalGeneration", T5 | {"num_decoder_layers": 1, "feed_forward_proj": "gelu"}),
    ("T5ForConditionalGeneration", T5 | UNTIED | {"feed_forward_proj": "gated-gelu"}),
    (
        "T5ForConditionalGeneration",
        T5 | {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"},
    ),
    (
        "T5ForConditionalGeneration",
        T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
    ),
    ("BertModel", TEXT | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForMaskedLM", TEXT),
    ("BertForMaskedLM", TEXT | UNTIED | {"hidden_act": "relu"}),
    ("BertForPreTraining", TEXT),
    ("BertForSequenceClassification", TEXT | {"id2label": {0: "z", 1: "a", 2: "m"}}),
    ("ViTModel", VIT | {"num_channels": 1}),
    ("ViTForImageClassification", VIT | {"num_labels": 3}),
]
PUBLISHED = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google/flan-t5-small": "T5ForConditionalGeneration",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google/vit-base-patch16-224": "ViTForImageClassification",
}
SENTENCES = ["The capital of France is Paris, which lies on the Seine.", "Hello there"]
AWKWARD = [
    "",
    "  two  spaces\tand a tab\r\nand a line",
    "naïve cafe\u0301 ½ ﬁn Ｗｉｄｅ İ ß",
    "日本語 한국어 العربية 👩‍👩‍👧 \u200b\u00a0x \x00",
    "it's 1234567.89 --> don't!!! " + "x" * 150,
]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("transformers")


def load(name):
    return hub.load(name, mesh=sharding.make_mesh(devices=jax.devices()[:1]))


def framed(model, texts):
    tokenizer = model.tokenizer
    after = [] if model.config.family == "decoder" else [tokenizer.end_id]
    return [
        [tokenizer.start_id] * tokenizer.starts_text + x + after for x in tokenizer.encode(texts)
    ]


def make_batch(model):
    """Two rows, of which the second is padded."""
    config, random = model.config, np.random.default_rng(0)
    if config.family == "vision":
        shape = (2, config.image_size, config.image_size, config.channels)
        return {"images": random.uniform(-1, 1, shape).astype(np.float32)}
    rows = [random.integers(1, config.vocab_size, size).tolist() for size in (14, 5)]
    rows = framed(model, SENTENCES) if config.vocab_size > 100 else rows
    tokens = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows], np.int32)
    real = np.array([np.arange(len(rows[0])) < len(row) for row in rows], np.int32)
    if config.family == "encoder_decoder":
        sources = {"source_tokens": tokens, "source_segments": real}
        return sources | {
            "target_tokens": tokens[::-1].copy(),
            "target_segments": real[::-1].copy(),
        }
    types = {"token_types": tokens % 2} if config.family == "encoder" else {}
    return {"tokens": tokens, "segment_ids": real} | types


def difference(model, theirs):
    """The largest difference in logits, or in hidden states if there is no head."""
    import torch

    batch = make_batch(model)
    names = {"tokens": "input_ids", "segment_ids": "attention_mask"}
    names |= {"source_tokens": "input_ids", "source_segments": "attention_mask"}
    names |= {"target_tokens": "decoder_input_ids", "target_segments": "decoder_attention_mask"}
    names |= {"token_types": "token_type_ids"}
    if "images" in batch:
        inputs = {"pixel_values": torch.tensor(batch["images"]).permute(0, 3, 1, 2)}
    else:
        inputs = {names[name]: torch.tensor(x).long() for name, x in batch.items()}
    with torch.no_grad():
        expected = theirs.eval()(**inputs)[0].numpy()
    output = jax.jit(models.apply)(model.params, model.config, **batch)
    ours = np.asarray(output.hidden if output.logits is None else output.logits)
    assert ours.shape == expected.shape
    real = batch.get("target_segments", batch.get("segment_ids"))
    return np.abs(ours - expected)[... if real is None or ours.ndim == 2 else real == 1].max()


def exported(peer, model, folder):
    """The model as `transformers` loads our export, with no weight left at random."""
    assert "Hugging Face's format" in hub.export(model, folder)
    [name] = peer.AutoConfig.from_pretrained(folder).architectures
    theirs, report = getattr(peer, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert all("pooler" in key for key in report["unexpected_keys"])
    return theirs


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_each_variant_gives_the_same_logits_in_both_directions(peer, tmp_path, name, settings):
    import torch

    torch.manual_seed(0)
    kind = getattr(peer, name)
    theirs = kind(kind.config_class(**settings))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, 1.0 * (parameter.ndim == 1), 0.4)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    model = load(tmp_path / "theirs")
    assert difference(model, theirs) < 1e-4
    assert difference(model, exported(peer, model, tmp_path / "ours")) < 1e-4


@pytest.mark.parametrize("kind", hub.ARCHITECTURES)
def test_a_fine_tuned_model_gives_our_logits_in_transformers(peer, tmp_path, kind):
    head = {"head": "classifier", "classes": 2, "pooling": "first"}
    start = examples.bundle(kind, **(head if kind in ("bert", "vit") else {}))
    batch = make_batch(start)
    tokens = batch.get("target_tokens", batch.get("tokens"))
    batch["labels"] = np.arange(2) if start.config.classes else np.roll(tokens, -1, 1)
    state = train_state(start.params, start.config, optax.adam(0.02))
    for _ in range(3):
        state, _ = train_step(state, batch)
    tuned = dataclasses.replace(start, params=state.params)
    theirs = exported(peer, tuned, tmp_path / "out")
    assert difference(tuned, theirs) < 1e-4
    assert difference(start, theirs) > 1e-2


@pytest.fixture(scope="module", params=PUBLISHED)
def published(request, peer):
    model = load(request.param)
    theirs = getattr(peer, PUBLISHED[request.param]).from_pretrained(request.param, dtype="float32")
    return request.param, model, theirs


def their_tokenizer(peer, name):
    """AutoTokenizer drops the splitting of digits from SmolLM2's file, which changes ` ½`."""
    kind = peer.PreTrainedTokenizerFast if "SmolLM2" in name else peer.AutoTokenizer
    return kind.from_pretrained(name)


def greedy(model, prompt, count):
    params, config = model.params, model.config
    if config.family == "decoder":
        step, tokens = decoder.step, np.array([prompt])
        state = stack.empty_cache(config, 1, len(prompt) + count)
    else:
        step, tokens = encoder_decoder.step, np.array([[model.tokenizer.start_id]])
        start = jax.jit(functools.partial(encoder_decoder.start, length=count))
        state = start(params, config, np.array([prompt]), None)
    step, chosen = jax.jit(step), []
    for _ in range(count):
        logits, state = step(params, config, state, tokens)
        scores = np.array(logits[0, -1])
        scores[list(model.tokenizer.stop_ids)] = -np.inf
        chosen.append(int(scores.argmax()))
        tokens = np.array([chosen[-1:]])
    return chosen


def test_a_published_model_gives_the_same_logits_ids_and_greedy_tokens(peer, published):
    import torch

    name, model, theirs = published
    largest = difference(model, theirs)
    print(f"{name}: {largest:.1e}")
    assert largest < 1e-3
    if model.config.head == "classifier":
        assert dict(enumerate(model.usage.labels)) == theirs.config.id2label
    if model.tokenizer is not None:
        usual = peer.AutoTokenizer.from_pretrained(name)
        assert framed(model, SENTENCES) == usual(SENTENCES).input_ids
        assert framed(model, AWKWARD) == their_tokenizer(peer, name)(AWKWARD).input_ids
    if "decoder" in model.config.family:
        [prompt] = framed(model, ["translate English to German: " + " ".join(SENTENCES * 2)])
        lengths = {"min_new_tokens": 64, "max_new_tokens": 64}
        expected = theirs.generate(torch.tensor([prompt]), do_sample=False, **lengths)
        assert greedy(model, prompt, 64) == expected[0, -64:].tolist()


def test_a_published_models_export_keeps_all_that_transformers_reads(peer, published, tmp_path):
    name, model, original = published
    folder = tmp_path / "out"
    theirs = exported(peer, model, folder)
    assert all(x.equal(original.state_dict()[key]) for key, x in theirs.state_dict().items())
    examples.assert_same(load(folder), model)
    if model.tokenizer is None:
        from PIL import Image

        noise = np.random.default_rng(0).integers(0, 256, (90, 300, 3), np.uint8)
        picture, recipe = Image.fromarray(noise), model.usage.images
        pixels = np.asarray(picture.resize((224, 224), recipe.resample)) / 255
        for place in (name, folder):
            expected = peer.ViTImageProcessorPil.from_pretrained(place)(picture).pixel_values[0]
            ours = ((pixels - recipe.mean) / recipe.deviation).transpose(2, 0, 1)
            np.testing.assert_allclose(ours, expected, atol=1e-6)
        return
    before, after = their_tokenizer(peer, name), peer.AutoTokenizer.from_pretrained(folder)
    assert after(AWKWARD).data == before(AWKWARD).data
    assert after(*SENTENCES).data == before(*SENTENCES).data
    assert before.special_tokens_map.keys() <= after.special_tokens_map.keys() | {"unk_token"}
    assert (after.eos_token_id, after.chat_template) == (before.eos_token_id, before.chat_template)
    if theirs.can_generate():
        for key in ("eos_token_id", "decoder_start_token_id"):
            assert getattr(theirs.generation_config, key) == getattr(
                original.generation_config, key
            )
