"""One token for each character."""

import json
import sys
from collections.abc import Iterable

from transformer.data.tokenizers.base import CONTROL_NAMES, REPLACEMENT, Tokenizer

# A character outside the alphabet is spelt as its code point in octal. The last digit has tokens
# of its own, so a decoder can tell where each character ends, wherever it starts to read.
_DIGIT = len(CONTROL_NAMES)
_LAST_DIGIT = _DIGIT + 8
_MOST_DIGITS = 7
RESERVED = _LAST_DIGIT + 8


class CharacterTokenizer(Tokenizer):
    """Four control tokens, 16 that spell unseen characters, and then the alphabet."""

    kind = "character"
    file_name = "characters.json"

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._alphabet: str = json.loads(content)
        self._ids = {letter: token for token, letter in enumerate(self._alphabet, RESERVED)}
        self.vocab_size = RESERVED + len(self._alphabet)
        self.pad_id, self.start_id, self.end_id, self.mask_id = range(len(CONTROL_NAMES))
        self.special_ids = frozenset(range(len(CONTROL_NAMES)))

    @classmethod
    def from_alphabet(cls, characters: Iterable[str]) -> "CharacterTokenizer":
        return cls(json.dumps("".join(sorted(set(characters)))).encode())

    def control_name(self, token: int) -> str:
        return CONTROL_NAMES[token]

    def token_id(self, piece: str) -> int | None:
        return CONTROL_NAMES.index(piece) if piece in CONTROL_NAMES else self._ids.get(piece)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [[token for letter in text for token in self._spell(letter)] for text in texts]

    def _spell(self, letter: str) -> list[int]:
        if letter in self._ids:
            return [self._ids[letter]]
        *digits, last = map(int, f"{ord(letter):o}")
        return [*(_DIGIT + digit for digit in digits), _LAST_DIGIT + last]

    def _decode(self, ids: list[int]) -> str:
        text: list[str] = []
        digits: list[int] = []
        for token in ids:
            if token >= RESERVED:
                text.append(REPLACEMENT * len(digits) + self._alphabet[token - RESERVED])
                digits = []
            elif token >= _LAST_DIGIT:
                digits.append(token - _LAST_DIGIT)
                code = int("".join(map(str, digits[-_MOST_DIGITS:])), 8)
                valid = code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF
                text.append(REPLACEMENT * (len(digits) - _MOST_DIGITS))
                text.append(chr(code) if valid else REPLACEMENT)
                digits = []
            else:
                digits.append(token - _DIGIT)
        return "".join(text) + REPLACEMENT * len(digits)
