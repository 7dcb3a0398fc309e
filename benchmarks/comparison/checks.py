"""Whether two sides did the same work, judged by what they wrote."""

import json
import statistics
from pathlib import Path
from typing import Any

from .cases import Case

AMOUNTS = ("lines", "characters", "tokens", "labels", "parameters", "weights", "bytes", "loss")
"""Facts that must be nearly equal on both sides."""
TOLERANCE = 0.05
LEAST_COSINE = 0.98


def facts(case: Case, output: Path) -> dict[str, float]:
    """How much a side wrote, and its scores."""
    if case.feature == "embed":
        return {"lines": len(_vectors(output))}
    lines = _lines(output)
    if case.feature == "generate":
        return {"lines": len(lines), "tokens": sum(json.loads(x)["tokens"] for x in lines)}
    if case.feature == "predict":
        return {"lines": len(lines)}
    if case.feature == "chat":
        return {"characters": sum(map(len, lines))}
    if case.feature in ("translate", "demo"):
        import sacrebleu

        bleu = sacrebleu.corpus_bleu(lines, [case.lines("references.txt")]).score
        return {"lines": len(lines), "characters": sum(map(len, lines)), "bleu": round(bleu, 2)}
    return {name: x for name, x in json.loads(lines[0]).items() if isinstance(x, int | float)}


def agreement(case: Case, ours: Path, theirs: Path) -> dict[str, float]:
    """The share of answers that are the same, or the least cosine between vectors."""
    if case.feature == "embed":
        a, b = _vectors(ours), _vectors(theirs)
        cosines = (a * b).sum(1) / ((a * a).sum(1) * (b * b).sum(1)) ** 0.5
        return {"least_cosine": float(cosines.min())}
    answer = {
        "translate": str.split,
        "chat": str.split,
        "generate": lambda line: json.loads(line)["text"],
        "predict": lambda line: line.partition("\t")[0],
    }.get(case.feature)
    if answer is None:
        return {}
    pairs = zip(_lines(ours), _lines(theirs), strict=False)
    return {"same_answers": statistics.fmean(answer(a) == answer(b) for a, b in pairs)}


def differences(ours: dict[str, float], theirs: dict[str, float]) -> list[str]:
    """In words, each way in which the work was not the same."""
    found = [
        f"{name} {ours[name]:,.6g} against {theirs[name]:,.6g}"
        for name in AMOUNTS
        if name in ours.keys() & theirs.keys()
        and not abs(ours[name] - theirs[name]) <= TOLERANCE * theirs[name]
    ]
    if not ours.get("least_cosine", 1) >= LEAST_COSINE:
        found.append(f"a cosine of {ours['least_cosine']:.3f}")
    return found


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def _vectors(path: Path) -> Any:
    import numpy as np

    return np.load(path)
