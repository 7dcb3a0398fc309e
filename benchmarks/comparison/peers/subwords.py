"""Preparing data with SentencePiece alone: learn a vocabulary, encode both sides, and save."""

import itertools
import sys

import numpy as np
import sentencepiece

from .. import side
from ..cases import VOCABULARY, Case


def prepare(case: Case) -> side.Call:
    names = "input.txt", "references.txt"

    def call() -> dict[str, int]:
        sentencepiece.SentencePieceTrainer.train(
            input=[case.path(name) for name in names],
            model_prefix="pieces",
            model_type="bpe",
            vocab_size=VOCABULARY,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            num_threads=side.CORES,
            minloglevel=2,
        )
        model, total = sentencepiece.SentencePieceProcessor("pieces.model"), 0
        for name in names:
            encoded = model.encode(case.lines(name), add_eos=True, num_threads=side.CORES)
            tokens = np.fromiter(itertools.chain.from_iterable(encoded), np.uint16)
            np.savez(name, tokens=tokens, lengths=list(map(len, encoded)))
            total += len(tokens)
        return {"tokens": total, "vocabulary": model.vocab_size()}

    return call


if __name__ == "__main__":
    side.run_peer({"prepare": prepare}, sys.argv[1])
