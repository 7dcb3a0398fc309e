"""Tokenizers: trained here, the user's own, or a pretrained model's."""

from transformer.data.tokenizers.base import TextStream, Tokenizer
from transformer.data.tokenizers.characters import CharacterTokenizer
from transformer.data.tokenizers.files import load_tokenizer, open_tokenizer
from transformer.data.tokenizers.pretrained import PretrainedTokenizer
from transformer.data.tokenizers.subwords import SentencePieceTokenizer
from transformer.data.tokenizers.training import train_tokenizer

__all__ = [
    "CharacterTokenizer",
    "PretrainedTokenizer",
    "SentencePieceTokenizer",
    "TextStream",
    "Tokenizer",
    "load_tokenizer",
    "open_tokenizer",
    "train_tokenizer",
]
