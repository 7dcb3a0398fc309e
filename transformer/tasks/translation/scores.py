"""BLEU and chrF, from sacreBLEU."""

import re
from collections.abc import Sequence
from typing import Any

from transformer.tasks.base import Scores

_HAN = re.compile(r"[\u3400-\u9fff]")
_OTHER_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")
"""Thai, Lao, Burmese, Khmer, and Japanese kana."""


def bleu_tokenizer(references: Sequence[str]) -> str:
    """The sacreBLEU tokenizer that suits the references' script."""
    text = "".join(references)
    if len(_OTHER_UNSPACED.findall(text)) > len(text) / 10:
        return "char"
    return "zh" if len(_HAN.findall(text)) > len(text) / 5 else "13a"


def score(outputs: Sequence[str], references: Sequence[str], tokenizer: str = "auto") -> Scores:
    """`bleu` and `chrf`, each with its signature."""
    scores: Scores = {}
    for name, metric in _metrics(references, tokenizer).items():
        scores[name] = metric.corpus_score(outputs, [references]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores


def compare(
    outputs: Sequence[str], others: Sequence[str], references: Sequence[str], tokenizer: str
) -> Scores:
    """The other system's scores, and the paired bootstrap's p-value for each difference."""
    from sacrebleu.significance import PairedTest

    metrics = _metrics(references, tokenizer)
    systems = [("other", others), ("this", outputs)]
    signatures, results = PairedTest(systems, metrics, [references], test_type="bs")()
    scores: Scores = {}
    for name, (shown, signature) in zip(metrics, signatures.items(), strict=True):
        other, this = results[shown]
        assert not isinstance(other, str) and not isinstance(this, str)
        scores[f"against_{name}"] = float(other.score)
        # The bootstrap counts strictly larger differences, and so calls a tie significant.
        scores[f"{name}_p_value"] = 1.0 if other.score == this.score else this.p_value
        scores[f"{name}_test_signature"] = str(signature)
    return scores


def _metrics(references: Sequence[str], tokenizer: str) -> dict[str, Any]:
    from sacrebleu import BLEU, CHRF

    chosen = bleu_tokenizer(references) if tokenizer == "auto" else tokenizer
    return {"bleu": BLEU(tokenize=chosen, force=chosen == "none"), "chrf": CHRF()}
