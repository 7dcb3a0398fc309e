"""A SentencePiece model, ours or the user's."""

import sentencepiece

from transformer.data.tokenizers.base import CONTROL_NAMES, Tokenizer

SPACE_MARK = "\u2581"


class SentencePieceTokenizer(Tokenizer):
    """A model that lacks a pad, start or end token gets one after its last id."""

    kind = "sentencepiece"
    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocab_size = model.vocab_size()
        self._names = {
            token: model.id_to_piece(token)
            for token in range(self.vocab_size)
            if model.is_control(token)
        }
        own_ids = (model.pad_id(), model.bos_id(), model.eos_id())
        self.pad_id, self.start_id, self.end_id = (
            token if token >= 0 else self._add_control(name)
            for token, name in zip(own_ids, CONTROL_NAMES, strict=False)
        )
        self._controls = {name: token for token, name in self._names.items()}
        self.mask_id = self._controls.get("<mask>", self._controls.get("[MASK]"))

        mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        self._mark_bytes = mark if model.is_byte(mark[0]) else None
        if self._mark_bytes:
            # With bytes to fall back on, the unknown token stands for no text.
            self._names[model.unk_id()] = model.id_to_piece(model.unk_id())
        else:
            self.unknown_id = model.unk_id()
        self.special_ids = frozenset(self._names)

    def _add_control(self, name: str) -> int:
        self._names[self.vocab_size] = name
        self.vocab_size += 1
        return self.vocab_size - 1

    def control_name(self, token: int) -> str:
        return self._names[token]

    def token_id(self, piece: str) -> int | None:
        token = self._model.piece_to_id(piece)
        return token if self._model.id_to_piece(token) == piece else self._controls.get(piece)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._model.encode(texts, num_threads=1)
        if self._mark_bytes:
            # SentencePiece reads its own mark for a space as a space. As bytes it survives.
            for place in [place for place, text in enumerate(texts) if SPACE_MARK in text]:
                first, *rest = texts[place].split(SPACE_MARK)
                encoded[place] = self._model.encode(first)
                for part in rest:
                    encoded[place] += self._mark_bytes + self.encode_continuation(part)
        return encoded

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids) if ids else ""
