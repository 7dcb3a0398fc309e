"""How a sentence-transformers model turns an encoder's outputs into one vector."""

import dataclasses
from pathlib import Path
from typing import Any

from transformer.config import ModelConfig
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.hub.architectures.base import refuse, require
from transformer.hub.sources import CONFIG, Source, write_json

_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS: dict[str, Any] = {"cls_token": "first", "mean_tokens": "mean", "max_tokens": "max"}
_SHORT_NAMES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}
_OPTIONS = "sentence_bert_config.json"


def read(
    source: Source, config: ModelConfig, tokenizer: Tokenizer | None
) -> tuple[ModelConfig, int | None]:
    """`config` with the model's own pooling, and the length at which it cuts a text."""
    modules = source.json("modules.json", list[dict[str, Any]])
    if not modules:
        return config, None
    kinds = tuple(module["type"].rpartition(".")[2] for module in modules)
    if kinds not in (_MODULES, _MODULES[:2]):
        raise refuse("modules.json", kinds, (_MODULES, _MODULES[:2]))

    name = str(Path(modules[1]["path"], CONFIG))
    pooling = source.json(name)
    if not pooling:
        raise UserError(f"It lacks {name}. Copy or download it again.")
    modes = [
        key.removeprefix("pooling_mode_")
        for key, chosen in pooling.items()
        if key.startswith("pooling_mode_") and chosen
    ]
    mode = str(pooling.get("pooling_mode") or "+".join(modes))
    mode = _SHORT_NAMES.get(mode, mode)
    if mode not in _POOLINGS:
        raise refuse("pooling_mode", mode, _POOLINGS)

    options = source.json(_OPTIONS)
    if tokenizer is not None and tokenizer.encode(["A"]) != tokenizer.encode(["a"]):
        require(options, {"do_lower_case": (False,)})
    require(source.json("config_sentence_transformers.json"), {"default_prompt_name": (None,)})
    length = options.get("max_seq_length") or source.json("tokenizer_config.json").get(
        "model_max_length"
    )
    config = dataclasses.replace(config, pooling=_POOLINGS[mode], unit_vectors=kinds == _MODULES)
    return config, length if length and length < config.max_length else None


def write(folder: Path, config: ModelConfig, max_tokens: int | None) -> None:
    """Writes what `read` reads."""
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(_MODULES if config.unit_vectors else _MODULES[:2])
    ]
    pooling = {f"pooling_mode_{mode}": ours == config.pooling for mode, ours in _POOLINGS.items()}
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling" / CONFIG, {"word_embedding_dimension": config.width} | pooling)
    write_json(folder / "modules.json", modules)
    write_json(folder / _OPTIONS, {"max_seq_length": max_tokens or config.max_length})
