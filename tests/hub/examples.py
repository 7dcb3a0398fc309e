"""Tiny models of each architecture, and ways to change their folders."""

import json

import jax
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from transformer import models
from transformer.bundle import Bundle, Usage
from transformer.config import ModelConfig
from transformer.data.tokenizers import PretrainedTokenizer
from transformer.hub import ARCHITECTURES

WORDS = ["<pad>", "<s>", "</s>", "<mask>", "<unk>", "<turn>", "a", "b", "c"]
FRAMES = {"gpt2": "$A", "llama": "<s> $A", "t5": "$A </s>", "bert": "<s> $A </s>"}
SIZES = {"width": 8, "heads": 2, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 12}
PARTICULAR = {
    "bert": {"token_types": 2, "pooler": True},
    "vit": {"image_size": 4, "patch_size": 2, "max_length": 5},
}


def tokenizer_file(frame):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(WORDS[:6])
    library.post_processor = tokenizers.processors.TemplateProcessing(
        frame, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return library.to_str()


def tokenizer(kind):
    if kind == "vit":
        return None
    chat = {"chat_template": "{{ messages }} é\n", "stop_ids": [5]} if kind == "llama" else {}
    frame = FRAMES[kind]
    start = 0 if kind == "t5" else 1
    return PretrainedTokenizer(
        tokenizer_file(frame), 0, start, 2, 3, starts_text="<s>" in frame, **chat
    )


def bundle(kind, usage=None, **changes):
    """A model with every parameter random, so that no two can be swapped unseen."""
    fields = SIZES | ARCHITECTURES[kind].fixed | PARTICULAR.get(kind, {}) | changes
    config = ModelConfig(**fields)
    draw = np.random.default_rng(0).normal
    params = jax.tree.map(lambda x: draw(0, 0.4, x.shape).astype(np.float32), models.spec(config))
    return Bundle(params, config, tokenizer(kind), usage or Usage())


def assert_same(loaded, original):
    assert loaded.config == original.config
    assert loaded.usage == original.usage
    assert (loaded.tokenizer is None) == (original.tokenizer is None)
    if original.tokenizer is not None:
        assert loaded.tokenizer.settings() == original.tokenizer.settings()
        assert loaded.tokenizer.content == original.tokenizer.content
    jax.tree.map(np.testing.assert_array_equal, loaded.params, original.params)


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
