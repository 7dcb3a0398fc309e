"""A pretrained model's tokenizer files, and the ids that its configs give a role."""

from pathlib import Path
from typing import Any

from transformer.config import ModelConfig
from transformer.data.tokenizers import PretrainedTokenizer, Tokenizer
from transformer.errors import UserError
from transformer.hub.architectures.base import Architecture, Settings
from transformer.hub.sources import Source, write_json

_OPTIONS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_OTHER_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def arguments(
    source: Source, architecture: Architecture, settings: Settings, config: ModelConfig
) -> Settings | None:
    """What `build` needs, if the model has a tokenizer. `settings` is its `config.json`."""
    source.json(_OPTIONS)
    if path := source.find("tokenizer.json"):
        return {"content": path.read_bytes()} | _roles(path, source, architecture, settings, config)
    if other := next(filter(source.has, _OTHER_VOCABULARIES), None):
        raise UserError(
            f"It has {other} and no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    return None


def build(arguments: Settings, config: ModelConfig) -> Tokenizer:
    """The model's tokenizer, which must spell text with rows of its embedding table."""
    tokenizer = PretrainedTokenizer(**arguments)
    if not tokenizer.fits(config.vocab_size):
        raise UserError(
            f"Its tokenizer has {tokenizer.vocab_size:,} tokens and its vocab_size is "
            f"{config.vocab_size:,}. Use the tokenizer that was saved with these weights."
        )
    return tokenizer


def check_fit(tokenizer: Tokenizer, config: ModelConfig) -> None:
    """Raises unless `transformers` would give the model the ids that we give it."""
    import tokenizers

    if not isinstance(tokenizer, PretrainedTokenizer):
        raise UserError(f"transformers would not reproduce its {tokenizer.kind} tokenizer")
    before = [tokenizer.start_id] if tokenizer.starts_text else []
    after = [] if config.family == "decoder" else [tokenizer.end_id]
    if _frame(tokenizers.Tokenizer.from_buffer(tokenizer.content)) != (before, after):
        raise UserError("transformers would put other control tokens around a text")


def write(folder: Path, tokenizer: Tokenizer, config: ModelConfig) -> Settings:
    """Writes the tokenizer's files, and returns the ids that belong in `config.json`."""
    assert isinstance(tokenizer, PretrainedTokenizer)
    is_encoder = config.family == "encoder"
    roles = {"pad_token": tokenizer.pad_id, "mask_token": tokenizer.mask_id}
    roles["sep_token" if is_encoder else "eos_token"] = tokenizer.end_id
    if config.family != "encoder_decoder":
        roles["cls_token" if is_encoder else "bos_token"] = tokenizer.start_id
    roles["unk_token"] = tokenizer.unknown_id
    inputs = ["input_ids", *["token_type_ids"] * is_encoder, "attention_mask"]
    options = {
        # The general class runs tokenizer.json as it is. A model's own class rebuilds parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": inputs,
        "model_max_length": config.max_length,
        "clean_up_tokenization_spaces": False,
    } | {role: tokenizer.control_name(n) for role, n in roles.items() if n is not None}
    (folder / "tokenizer.json").write_bytes(tokenizer.content)
    write_json(folder / _OPTIONS, options)
    if tokenizer.chat_template is not None:
        (folder / _TEMPLATE).write_bytes(tokenizer.chat_template.encode())

    ids: Settings = {"pad_token_id": tokenizer.pad_id}
    if not is_encoder:
        stops = tokenizer.stop_ids
        start = "bos_token_id" if config.family == "decoder" else "decoder_start_token_id"
        ids |= {start: tokenizer.start_id, "eos_token_id": stops if stops[1:] else stops[0]}
        write_json(folder / "generation_config.json", ids)
    return ids


def _roles(
    path: Path, source: Source, architecture: Architecture, settings: Settings, config: ModelConfig
) -> Settings:
    """The arguments of `PretrainedTokenizer` for the `tokenizer.json` at `path`."""
    import tokenizers

    try:
        library = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error
    options = source.json(_OPTIONS)
    names = {**architecture.tokens, **source.json("special_tokens_map.json"), **options}
    if config.family != "encoder":
        settings = settings | source.json("generation_config.json")

    def ids(*keys: str) -> list[int]:
        """The usable ids under these keys, best first. A key names a token or gives ids."""
        found: list[Any] = []
        for key in keys:
            value = settings.get(key) if key.endswith("_id") else names.get(key)
            value = value.get("content") if isinstance(value, dict) else value
            value = library.token_to_id(value) if isinstance(value, str) else value
            found += value if isinstance(value, list) else [value]
        return [n for n in found if n in range(config.vocab_size) and library.id_to_token(n)]

    before, after = _frame(library)
    if config.family == "encoder":
        starts, ends, stops = ids("cls_token"), ids("sep_token"), []
    else:
        stops = ids("eos_token_id")
        starts, ends = ids("bos_token", "bos_token_id"), ids("eos_token") + stops
    if config.family == "encoder_decoder":
        starts = ids("decoder_start_token_id", "pad_token")
    else:
        starts = before + starts
    if not (ends := ends + after):
        raise UserError("Its tokenizer has no end token. Set eos_token in tokenizer_config.json.")
    return {
        "pad_id": (ids("pad_token", "pad_token_id") + ends)[0],
        "start_id": (starts + ends)[0],
        "end_id": ends[0],
        "mask_id": next(iter(ids("mask_token")), None),
        "chat_template": _chat_template(source, options),
        "stop_ids": stops,
        "starts_text": bool(before),
    }


def _frame(library: Any) -> tuple[list[int], list[int]]:
    """The control tokens that the file puts before and after a text."""
    library.no_padding()
    library.no_truncation()
    encoding = library.encode("a")
    added = [*encoding.special_tokens_mask, 0]
    start = added.index(0)
    return encoding.ids[:start], encoding.ids[start + added.count(0) - 1 :]


def _chat_template(source: Source, options: Settings) -> str | None:
    if path := source.find(_TEMPLATE):
        return path.read_bytes().decode()
    template = options.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template
