"""Learns a vocabulary that loses no character."""

import io
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

import sentencepiece

from transformer.config.run import TokenizerConfig
from transformer.data.tokenizers import characters
from transformer.data.tokenizers.base import CONTROL_NAMES, Tokenizer
from transformer.data.tokenizers.subwords import SPACE_MARK, SentencePieceTokenizer
from transformer.errors import UserError
from transformer.report import log

SAMPLE_CHARACTERS, SAMPLE_LINES = 32_000_000, 1_000_000
"""Subwords are learnt from at most this much text."""

_SIZE_BELOW_CHARACTERS = {1e5: 1024, 5e5: 2048, 2e6: 4096, 3e7: 8000, 1.5e8: 16000}
_LARGEST_SIZE = 32000
_RESERVED = len(CONTROL_NAMES) + 1 + 256
_FEWEST_LEARNT = 4
# SentencePiece skips lines of over 4,192 bytes, so longer ones are cut, at a space if there is one.
_LINE_CHARACTERS = 1000
_LINE = re.compile(rf"(.{{1,{_LINE_CHARACTERS}}})(?: |\Z)|(.{{1,{_LINE_CHARACTERS}}})", re.DOTALL)
# It also skips lines that hold U+2585, its own mark for an unknown character.
_UNLEARNABLE = {SPACE_MARK, "\u2585", "\0"}


def train_tokenizer(texts: Iterable[str], config: TokenizerConfig | None = None) -> Tokenizer:
    """A tokenizer of `config.kind`. The same texts always give the same one."""
    config = config or TokenizerConfig()
    texts = (unicodedata.normalize("NFC", text) for text in texts)
    reserved = characters.RESERVED if config.kind == "character" else _RESERVED
    if config.vocab_size is not None and config.vocab_size < reserved + _FEWEST_LEARNT:
        raise UserError(
            f"tokenizer.vocab_size={config.vocab_size} is too small: {reserved} tokens are reserved"
            f" so that any text can be spelt. Give at least {reserved + _FEWEST_LEARNT}."
        )
    if config.kind == "character":
        room = config.vocab_size and config.vocab_size - reserved
        alphabet = [letter for letter, _ in _count_characters(texts).most_common(room)]
        return characters.CharacterTokenizer.from_alphabet(alphabet)

    lines, total = _sample(_short_lines(texts))
    counts = _count_characters(lines)
    size = config.vocab_size or suitable_vocab_size(total, len(counts))
    tokenizer = _train_subwords(lines, counts, config.kind, size)
    if tokenizer.vocab_size < size:
        log.info(
            f"The vocabulary shrinks from {size:,} to {tokenizer.vocab_size:,} tokens,"
            " which is all that this text supports."
        )
    return tokenizer


def suitable_vocab_size(text_length: int, alphabet: int) -> int:
    """A size for a text of so many characters, of which `alphabet` are distinct."""
    for below, size in _SIZE_BELOW_CHARACTERS.items():
        if text_length < below and size >= 3 * alphabet:
            return size
    return _LARGEST_SIZE


def _count_characters(texts: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return counts


def _short_lines(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        if len(text) <= _LINE_CHARACTERS:
            yield text
        else:
            yield from (to_space or cut for to_space, cut in _LINE.findall(text))


def _sample(lines: Iterable[str]) -> tuple[list[str], int]:
    """An even, seeded sample of bounded size, and the number of characters in all the lines."""
    draw = random.Random(0).random
    sample: list[str] = []
    share, size, total = 1.0, 0, 0
    for line in lines:
        total += len(line)
        if draw() < share:
            sample.append(line)
            size += len(line)
            if size > SAMPLE_CHARACTERS or len(sample) > SAMPLE_LINES:
                sample = [line for line in sample if draw() < 0.75]
                share, size = share * 0.75, sum(map(len, sample))
    return sample, total


def _train_subwords(
    lines: list[str], counts: Counter[str], kind: str, size: int
) -> SentencePieceTokenizer:
    # An alphabet as large as Chinese must leave room for longer pieces. The rest become bytes.
    common = {letter for letter, _ in counts.most_common((size - _RESERVED) * 3 // 4)}
    if as_bytes := counts.keys() - (common - _UNLEARNABLE):
        spaces = dict.fromkeys(map(ord, as_bytes), " ")
        lines = [line.translate(spaces) for line in lines]

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([line for line in lines if line.strip()] or [" "]),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        pad_id=0,
        bos_id=1,
        eos_id=2,
        control_symbols=[CONTROL_NAMES[3]],
        unk_id=4,
        # Sums depend on how the text is shared out, so the count is not that of the machine.
        num_threads=4,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())
