"""What every tokenizer promises, and text that streams out of one token by token."""

import copy
import hashlib
import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from etils import epath

Folder: TypeAlias = Path | epath.Path

SETTINGS_FILE = "tokenizer_settings.json"
CONTROL_NAMES = ("<pad>", "<s>", "</s>", "<mask>")
"""Ids 0 to 3 of every tokenizer that we train."""
REPLACEMENT = "\ufffd"


class Tokenizer(ABC):
    """Text to token ids and back. A subclass is rebuilt from `content` and `settings()`."""

    kind: ClassVar[str]
    file_name: ClassVar[str]

    content: bytes
    """The vocabulary file."""
    vocab_size: int
    pad_id: int
    start_id: int
    end_id: int
    mask_id: int | None
    special_ids: frozenset[int]
    """All control ids. `decode` drops them, and no text that spells one encodes to it."""
    unknown_id: int | None = None
    """What text becomes if the vocabulary cannot spell it. Ours can spell any."""
    chat_template: str | None = None
    starts_text: bool = True
    """Whether the model expects `start_id` in front of plain text. GPT-2 and T5 do not."""
    composes: ClassVar[bool] = True
    """Whether text goes through NFC first."""

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def control_name(self, token: int) -> str:
        """How a control token is written, such as `</s>`."""

    @abstractmethod
    def token_id(self, piece: str) -> int | None:
        """The id of a vocabulary entry, spelt as the vocabulary spells it."""

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end generated text."""
        return (self.end_id,)

    def fits(self, rows: int) -> bool:
        """Whether an embedding table of so many rows has one for each token that spells text."""
        return self.special_ids.issuperset(range(rows, self.vocab_size))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, after NFC if it `composes`. No control token is added."""
        if isinstance(texts, str):
            raise TypeError("encode takes a list of texts. For one, write encode([text])[0].")
        if self.composes:
            texts = [unicodedata.normalize("NFC", text) for text in texts]
        return self._encode(list(texts))

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text, so without the space that may open a text."""
        # NUL takes the opening space, and merges with nothing that follows it.
        lead, ids = self.encode(["\0", "\0" + text])
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode([text])[0]

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of a text that is given as its control ids, and the plain text between them."""
        encoded = iter(self.encode([part for part in parts if isinstance(part, str)]))
        return [n for part in parts for n in (next(encoded) if isinstance(part, str) else [part])]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, without control tokens."""
        kept = [token for token in map(int, ids) if token not in self.special_ids]
        if kept and not 0 <= min(kept) <= max(kept) < self.vocab_size:
            wrong = min(kept) if min(kept) < 0 else max(kept)
            raise ValueError(f"Token id {wrong} is outside the vocabulary of {self.vocab_size}.")
        return self._decode(kept)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text that each token adds, with its space, or its name if it is a control token.

        A character that spans several tokens goes to the last of them.
        """
        tokens = list(map(int, ids))
        places = [place for place, token in enumerate(tokens) if token not in self.special_ids]
        pieces = [self.control_name(token) if token in self.special_ids else "" for token in tokens]
        stream = TextStream(self, self.word_ids)
        for place in places:
            pieces[place] = stream.push(tokens[place])
        if places:
            pieces[places[-1]] += stream.flush()
            if "".join(pieces[place] for place in places) == " " + self.decode(tokens):
                pieces[places[0]] = pieces[places[0]].removeprefix(" ")
        return pieces

    @cached_property
    def word_ids(self) -> list[int]:
        """Some whole word. Tokens decode after it as they do in the middle of any text."""
        return self.encode(["a"])[0]

    @cached_property
    def blank_ids(self) -> tuple[int, ...]:
        """The tokens that spell nothing but white space."""
        ordinary = (token for token in range(self.vocab_size) if token not in self.special_ids)
        return tuple(token for token in ordinary if not self._decode([token]).strip())

    def settings(self) -> dict[str, Any]:
        """What the vocabulary file does not say."""
        return {} if self.chat_template is None else {"chat_template": self.chat_template}

    def with_chat_template(self, template: str | None) -> "Tokenizer":
        """A copy that has this template."""
        other = copy.copy(self)
        other.chat_template = template
        return other

    def save(self, folder: Folder) -> None:
        """Writes the files that `load_tokenizer` reads into a folder that exists."""
        (folder / self.file_name).write_bytes(self.content)
        (folder / SETTINGS_FILE).write_bytes(self._settings_json())

    def fingerprint(self) -> str:
        """Equal for tokenizers that save the same files."""
        return hashlib.sha256(self._settings_json() + self.content).hexdigest()

    def _settings_json(self) -> bytes:
        return json.dumps({"kind": self.kind, **self.settings()}, indent=2).encode()


class TextStream:
    """Decodes token by token. What it returns joins to the text that the ids add to the context.

    Only the last few tokens are decoded again for each new one, so time is linear.
    """

    # A run of broken characters is let go of in steps. No character spans over seven tokens, so
    # the last 64 tokens cover the last eight characters, and only those can still change.
    _KEPT_TOKENS = 64
    _OPEN_CHARACTERS = 8

    def __init__(self, tokenizer: Tokenizer, context_ids: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._settled: list[int] = []
        self._pending: list[int] = []
        self._returned = 0
        for token in context_ids:
            self.push(token)
        self.flush()

    def push(self, token: int) -> str:
        """The text that this token completes, which is empty in the middle of a character."""
        if int(token) in self._tokenizer.special_ids:
            return ""
        self._pending.append(int(token))
        text = self._tokenizer.decode(self._settled + self._pending)
        if not text.endswith(REPLACEMENT):
            return self._release(text, self._pending, held=0)
        if len(self._pending) < 2 * self._KEPT_TOKENS:
            return ""
        return self._release(text, self._pending[-self._KEPT_TOKENS :], self._OPEN_CHARACTERS)

    def flush(self) -> str:
        """What is still held back, such as a character that was never finished."""
        text = self._tokenizer.decode(self._settled + self._pending)
        rest, self._returned = text[self._returned :], len(text)
        return rest

    def _release(self, text: str, kept: list[int], held: int) -> str:
        new = text[self._returned : len(text) - held]
        # Decoders treat the start of a text apart, so a word stands in for what is dropped.
        self._settled = (self._tokenizer.word_ids if text else []) + kept
        self._pending = []
        self._returned = len(self._tokenizer.decode(self._settled)) - held
        return new
