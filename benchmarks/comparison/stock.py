"""The models that the cases load. What must be made or converted is made once, and cached."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from transformer.data import grammar
from transformer.data.cache import cached

PUBLISHED = {
    "t5": "google-t5/t5-small",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
}
CLASSES = 77

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_T5_SEARCH = {"task_specific_params": {"translation": {"early_stopping": True}}}
_TINY: dict[str, tuple[str, str, dict[str, Any]]] = {
    "t5": ("T5ForConditionalGeneration", "$A </s>", _T5 | _T5_SEARCH),
    "gpt2": ("GPT2LMHeadModel", "$A", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    "smollm2": ("LlamaForCausalLM", "$A", _SIZES),
    "minilm": ("BertModel", "<s> $A </s>", _SIZES),
    "bert": ("BertForMaskedLM", "<s> $A </s>", _SIZES),
}
"""Each stand-in's class, the control tokens around its texts, and its config."""
_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def _once(key: list[Any], build: Callable[[Path], None]) -> Path:
    return cached("benchmark", key, build)


@functools.cache
def model(name: str, tiny: bool) -> Path:
    """The folder of a published model, of a `classifier` made from MiniLM, or of the `demo`."""
    if name == "classifier":
        parent = model("minilm", tiny)
        return _once([name, str(parent)], functools.partial(_write_classifier, parent))
    if tiny and name != "demo":
        return _once([name, _TINY[name]], functools.partial(_write_tiny, name))
    if name != "demo":
        from huggingface_hub import snapshot_download

        files = ["*.json", "model.safetensors"]
        return Path(snapshot_download(PUBLISHED[name], allow_patterns=files))
    from transformer.data.locations import cache_dir

    run = cache_dir() / "benchmark" / ("tiny-demo" if tiny else "demo")
    if not (run / "scores.json").exists():
        shorter = ["train.steps=2", "model.width=16", "decode.beam=1"] * tiny
        command = [sys.executable, "-m", "transformer", "train", "demo", *shorter, "--out", run]
        subprocess.run(command, check=True)
    return run


def converted(source: Path, precision: str) -> Path:
    """The model in CTranslate2's format, with weights of this precision."""

    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(source)).convert(str(folder), quantization=precision, force=True)

    return _once([str(source), precision, metadata.version("ctranslate2")], convert)


def _write_classifier(parent: Path, folder: Path) -> None:
    """The head is random, and both sides load the same one."""
    import transformers

    transformers.set_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(parent, num_labels=CLASSES).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(parent).save_pretrained(folder)


def _write_tiny(name: str, folder: Path) -> None:
    import tokenizers
    import transformers

    architecture, frame, settings = _TINY[name]
    controls = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    library = tokenizers.ByteLevelBPETokenizer()
    texts = [text for pair in grammar.sentences()["valid"] for text in pair]
    library.train_from_iterator(texts, 400, special_tokens=controls, show_progress=False)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        frame, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    library.save(str(folder / "tokenizer.json"))
    roles = {"pad": 0, "bos": 1, "cls": 1, "eos": 2, "sep": 2, "unk": 3, "mask": 4}
    options = {f"{role}_token": controls[token] for role, token in roles.items()}
    options |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))

    transformers.set_seed(0)
    kind = getattr(transformers, architecture)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    config = kind.config_class(vocab_size=library.get_vocab_size(), **ids, **settings)
    kind(config).save_pretrained(folder)
