"""A `tokenizer.json`, as pretrained models ship it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from transformer.data.tokenizers.base import CONTROL_NAMES, Tokenizer

_USUAL_NAMES = {
    "pad_id": ("<pad>", "[PAD]", "<|pad|>", "<|endoftext|>"),
    "start_id": ("<s>", "[CLS]", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"),
    "end_id": ("</s>", "[SEP]", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "mask_id": ("<mask>", "[MASK]"),
}


class _Model(msgspec.Struct):
    unk_id: int | None = None
    unk_token: str | None = None


class _File(msgspec.Struct):
    """What the library does not tell us. Reading no more spares a copy of the vocabulary."""

    model: _Model


class PretrainedTokenizer(Tokenizer):
    """Built from the file's text and the ids that the model gives a role. Roles may share an id."""

    kind = "pretrained"
    file_name = "tokenizer.json"
    composes = False  # The file has its own normaliser.

    def __init__(
        self,
        content: str | bytes,
        pad_id: int,
        start_id: int,
        end_id: int,
        mask_id: int | None = None,
        chat_template: str | None = None,
        stop_ids: Sequence[int] = (),
        starts_text: bool = True,
    ) -> None:
        import tokenizers

        self.content = content.encode() if isinstance(content, str) else content
        self._library = library = tokenizers.Tokenizer.from_buffer(self.content)
        library.no_padding()
        library.no_truncation()
        library.encode_special_tokens = True

        added = library.get_added_tokens_decoder()
        self.vocab_size = max([_last_id(library), *added]) + 1
        self.pad_id, self.start_id, self.end_id, self.mask_id = pad_id, start_id, end_id, mask_id
        self.chat_template, self.starts_text = chat_template, starts_text
        self._stop_ids = tuple(dict.fromkeys([end_id, *stop_ids]))

        marked = [token for token, entry in added.items() if entry.special]
        roles = [token for token in (pad_id, start_id, end_id, mask_id) if token is not None]
        self.special_ids = frozenset(marked + roles)
        model = msgspec.json.decode(self.content, type=_File).model
        self.unknown_id = library.token_to_id(model.unk_token) if model.unk_token else model.unk_id
        self._never_text = self.special_ids - {self.unknown_id}

    @classmethod
    def from_usual_names(cls, content: bytes) -> "PretrainedTokenizer":
        """Finds each role by its usual name, and adds a pad, start or end token that is missing."""
        import tokenizers

        library = tokenizers.Tokenizer.from_buffer(content)
        roles: dict[str, Any] = {}
        for (role, names), ours in zip(_USUAL_NAMES.items(), CONTROL_NAMES, strict=True):
            name = next((name for name in names if library.token_to_id(name) is not None), ours)
            if role != "mask_id" and library.token_to_id(name) is None:
                library.add_special_tokens([name])
            roles[role] = library.token_to_id(name)
        return cls(library.to_str(), **roles)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self._stop_ids

    def settings(self) -> dict[str, Any]:
        names = (*_USUAL_NAMES, "chat_template", "stop_ids", "starts_text")
        return {name: getattr(self, name) for name in names}

    def control_name(self, token: int) -> str:
        return self._library.id_to_token(token) or f"<{token}>"

    def token_id(self, piece: str) -> int | None:
        return self._library.token_to_id(piece)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
        return [self._as_text(encoding.ids) for encoding in encodings]

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        # A file may treat spaces beside a control token in its own way, which shows only when it
        # reads the whole text. That is safe if it finds the controls that were given and no more.
        text = "".join(p if isinstance(p, str) else self.control_name(p) for p in parts)
        [whole] = self._finding_controls.encode_batch_fast([text], add_special_tokens=False)
        found = [token for token in whole.ids if token in self.special_ids]
        given = [part for part in parts if not isinstance(part, str)]
        return whole.ids if found == given else super().encode_parts(parts)

    @cached_property
    def _finding_controls(self) -> Any:
        library = type(self._library).from_buffer(self.content)
        library.no_padding()
        library.no_truncation()
        return library

    def _as_text(self, ids: list[int]) -> list[int]:
        """Spells control tokens out. Some vocabularies, such as T5's, match them as pieces."""
        if self._never_text.isdisjoint(ids):
            return ids
        spelt: list[int] = []
        for token in ids:
            if token in self._never_text:
                for letter in self.control_name(token):
                    spelt += [piece.id for piece in self._library.model.tokenize(letter)]
            else:
                spelt.append(token)
        return spelt

    def _decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)


def _last_id(library: Any) -> int:
    """The highest id but for added tokens. `get_vocab` copies every entry, so it is for gaps."""
    size = library.get_vocab_size(with_added_tokens=False)
    if all(library.model.id_to_token(token) is not None for token in range(size)):
        return size - 1
    return max(library.get_vocab().values())
