"""Opens saved tokenizers, and the user's own."""

import json
from pathlib import Path
from typing import Any

from transformer.data.tokenizers.base import SETTINGS_FILE, Folder, Tokenizer
from transformer.data.tokenizers.characters import CharacterTokenizer
from transformer.data.tokenizers.pretrained import PretrainedTokenizer
from transformer.data.tokenizers.subwords import SentencePieceTokenizer
from transformer.errors import UserError, look_up

KINDS: dict[str, Any] = {
    kind.kind: kind for kind in (SentencePieceTokenizer, CharacterTokenizer, PretrainedTokenizer)
}


def load_tokenizer(folder: Folder) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote there."""
    settings = json.loads(_read(folder, SETTINGS_FILE))
    kind = look_up(KINDS, settings.pop("kind"), f"The kind in {folder / SETTINGS_FILE}")
    template = settings.pop("chat_template", None)
    return kind(_read(folder, kind.file_name), **settings).with_chat_template(template)


def _read(folder: Folder, name: str) -> bytes:
    if not (folder / name).exists():
        raise UserError(f"{folder} holds no saved tokenizer: {name} is missing.")
    return (folder / name).read_bytes()


def open_tokenizer(path: str | Path) -> Tokenizer:
    """A SentencePiece model, a `tokenizer.json`, or a folder that a tokenizer was saved into."""
    path = Path(path).expanduser()
    remedy = "Set tokenizer.path to a SentencePiece .model file or a tokenizer.json."
    if (path / SETTINGS_FILE).exists():
        return load_tokenizer(path)
    if not path.is_file():
        raise UserError(f"{path} is not a file. {remedy}")
    content = path.read_bytes()
    if not content:
        raise UserError(f"{path} is empty. {remedy}")
    try:
        if path.suffix.lower() == ".json":
            return PretrainedTokenizer.from_usual_names(content)
        return SentencePieceTokenizer(content)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} is not a tokenizer. {remedy}") from error
