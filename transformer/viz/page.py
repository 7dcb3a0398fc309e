"""Puts the maps and the files in `static/` together as one page."""

import base64
import html
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from transformer import limits
from transformer.errors import UserError
from transformer.viz.maps import AttentionMap, choose_layers, label
from transformer.viz.packing import VECTOR_LEVELS, WEIGHT_DECIMALS, pack, pack_vectors

SCRIPTS = ("data.js", "widgets.js", "views.js", "steps.js", "page.js")
SCORE_STEPS = (0.01, 0.1, 0.5)
"""Scores are rounded to the first of these that keeps the data within COMFORTABLE_BYTES."""
COMFORTABLE_BYTES = 5_800_000


@dataclass(frozen=True)
class Frame:
    """A page in a notebook. Its own frame keeps its names and styles apart from all others."""

    page: str = field(repr=False)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 0; border-radius: 8px"
        return (
            f'<iframe title="Attention" style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'
        )


def render(
    maps: Mapping[str, AttentionMap],
    layers: Sequence[int] | None,
    image: np.ndarray | None,
    grid: tuple[int, int] | None,
) -> str:
    """The page's HTML. It loads nothing, and its content policy forbids it to."""
    chosen = [(maps[name], numbers) for name, numbers in choose_layers(maps, layers).items()]
    _check_size(chosen)
    data: dict[str, Any] = {
        "maps": [_describe(each, numbers) for each, numbers in chosen],
        "picture": None if image is None else {"url": _data_url(image), "grid": grid},
        "weightDecimals": WEIGHT_DECIMALS,
        "vectorLevels": VECTOR_LEVELS,
    }
    for step in SCORE_STEPS:
        data["scoreStep"] = step
        for (each, _), described in zip(chosen, data["maps"], strict=True):
            if each.scores is not None:
                for layer in described["layers"]:
                    scores = each.scores[layer["number"]]
                    layer["scores"] = pack(scores, 1 / step, f"{each.name} scores")
        text = json.dumps(data, separators=(",", ":"))
        if len(text) <= COMFORTABLE_BYTES:
            break
    return Template(_static("page.html")).substitute(
        style=_static("page.css"),
        script="\n".join(map(_static, SCRIPTS)),
        # With no "<" left, a token can neither end the script element nor open a comment in it.
        data=text.replace("<", "\\u003c"),
    )


def _check_size(chosen: list[tuple[AttentionMap, list[int]]]) -> None:
    total = sum(each.weights[0].size * len(numbers) for each, numbers in chosen)
    if total <= limits.ATTENTION_PAGE_WEIGHTS:
        return
    fit = limits.ATTENTION_PAGE_WEIGHTS // sum(each.weights[0].size for each, _ in chosen)
    remedy = (
        f"Choose at most {fit} of the layers, as in --layers 0 or .show(layers=[0])."
        if fit
        else "Even one layer is too much: shorten the input."
    )
    raise UserError(
        f"The page would hold {total:,} attention weights, and the limit is "
        f"{limits.ATTENTION_PAGE_WEIGHTS:,}. {remedy}"
    )


def _describe(attention: AttentionMap, numbers: list[int]) -> dict[str, Any]:
    """Each layer is packed apart, so that the page unpacks only what is being looked at."""

    def layer(number: int) -> dict[str, Any]:
        weights = pack(attention.weights[number], 10**WEIGHT_DECIMALS, f"{attention.name} weights")
        packed = {"number": number, "weights": weights}
        if attention.visible is not None:
            packed["visible"] = pack(attention.visible[number], 1, "masks")
        for part in ("queries", "keys", "values"):
            if (vectors := getattr(attention, part)) is not None:
                packed[part] = pack_vectors(vectors[number], f"{attention.name} {part}")
        return packed

    return {
        "name": attention.name,
        "queryTokens": list(map(label, attention.query_tokens)),
        "keyTokens": list(map(label, attention.key_tokens)),
        "heads": attention.weights.shape[1],
        "layers": list(map(layer, numbers)),
    }


def _data_url(image: np.ndarray) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _static(name: str) -> str:
    return (resources.files("transformer.viz") / "static" / name).read_text("utf-8")
