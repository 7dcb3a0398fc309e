"""One kind of attention through every layer and head, and what the page and the figure share."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from transformer.errors import UserError

_AXES = {
    "weights": "layers heads T S",
    "scores": "layers heads T S",
    "queries": "layers heads T D",
    "keys": "layers heads S D",
    "values": "layers heads S V",
    "visible": "layers T S",
}


@dataclass(frozen=True, eq=False, repr=False)
class AttentionMap:
    """How T query tokens attend to S key tokens. Only the weights are required.

    Attributes:
        name: "encoder", "decoder" or "cross".
        query_tokens, key_tokens: readable text, with no tokenizer markers.
        weights: [layers, heads, T, S].
        queries, keys: [layers, heads, T or S, D]. Left out if the scores are no dot product.
        values: [layers, heads, S, V].
        scores: [layers, heads, T, S], scaled and with any position bias, before the mask.
        visible: the mask, true where a query may look. Given as [T, S] or [layers, T, S], and
            held as the second.
    """

    name: str
    query_tokens: list[str]
    key_tokens: list[str]
    weights: np.ndarray
    queries: np.ndarray | None = None
    keys: np.ndarray | None = None
    values: np.ndarray | None = None
    scores: np.ndarray | None = None
    visible: np.ndarray | None = None

    def __post_init__(self) -> None:
        sizes = {"T": len(self.query_tokens), "S": len(self.key_tokens)}
        if not all(sizes.values()):
            raise UserError(f"The {self.name} attention has no tokens. Give some text.")
        for field, axes in _AXES.items():
            if getattr(self, field) is None:
                continue
            array = np.asarray(getattr(self, field), bool if field == "visible" else np.float32)
            if field == "visible" and array.ndim == 2:
                array = np.broadcast_to(array, (sizes["layers"], *array.shape))
            names = axes.split()
            sizes = dict(zip(names, array.shape, strict=False)) | sizes
            if array.shape != tuple(sizes.get(name) for name in names):
                wanted = ", ".join(f"{name}={sizes.get(name, 'any')}" for name in names)
                raise UserError(f"The {self.name} {field} must be [{wanted}], not {array.shape}.")
            object.__setattr__(self, field, array)

    def __repr__(self) -> str:
        return f"AttentionMap({self.name!r}, weights={list(self.weights.shape)})"


def choose_layers(
    maps: Mapping[str, AttentionMap], layers: Sequence[int] | None
) -> dict[str, list[int]]:
    """Which of `layers` each map has; all of its own for None. A map with none is left out."""
    deepest = max(len(each.weights) for each in maps.values())
    wanted = choose("layers", layers, deepest)
    chosen = {name: [n for n in wanted if n < len(each.weights)] for name, each in maps.items()}
    return {name: numbers for name, numbers in chosen.items() if numbers}


def choose(what: str, numbers: Sequence[int] | None, count: int) -> list[int]:
    """`numbers` in order and without repeats, checked against `count`; all of them for None."""
    if numbers is None:
        return list(range(count))
    if len(numbers) == 0 or any(number not in range(count) for number in numbers):
        raise UserError(f"Choose {what} from 0 to {count - 1}, not {list(numbers)}.")
    return sorted(set(map(int, numbers)))


def label(token: str) -> str:
    """The token as typed, with a sign for what would otherwise be invisible."""
    text = token.strip(" ") or "␣" * len(token) or "∅"
    text = text.translate({ord("\n"): "↵", ord("\t"): "⇥"})
    return "".join(
        code_point(char) if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in text
    )


def code_point(char: str) -> str:
    return f"<U+{ord(char):04X}>"
