"""Attention as a matplotlib figure. It uses no pyplot, so it needs no display and leaks nothing."""

import io
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from transformer import limits
from transformer.errors import UserError
from transformer.report import log
from transformer.viz.maps import AttentionMap, choose, code_point, label

TOKEN_INCHES = 0.16
FIGURE_INCHES = 24
LABEL_LETTERS = 24


class _DisplayedFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return png(self, dots_per_inch=100)


def png(figure: Figure, dots_per_inch: int) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dots_per_inch, bbox_inches="tight")
    return file.getvalue()


def draw(
    attention: AttentionMap,
    layers: Sequence[int] | None,
    heads: Sequence[int] | Literal["mean"] | None,
    token: int,
    image: np.ndarray | None,
    grid: tuple[int, int] | None,
) -> Figure:
    """One panel for each layer and head, all on one colour scale."""
    panels = _panels(attention, layers, heads)
    if grid is not None:
        choose("a token", [token], len(attention.query_tokens))
        panels = {title: weights[token, 1:].reshape(grid) for title, weights in panels.items()}
    every = np.stack(list(panels.values()))
    if not np.isfinite(every).all():
        raise UserError(f"The {attention.name} weights are not finite. Check for overflow.")
    scale = Normalize(min(0, every.min()), every.max())

    columns = min(len(panels), max(4, math.isqrt(len(panels))))
    rows = math.ceil(len(panels) / columns)
    longest = max(every.shape[1:])
    side = min(max(2.2, longest * TOKEN_INCHES), 9, FIGURE_INCHES / max(rows, columns))
    height, width = (max(1.2, side * size / longest) for size in every.shape[1:])
    figure = _DisplayedFigure(
        (columns * width + 1.6, rows * (height + 0.3) + 0.8), layout="compressed"
    )
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(panels))]

    for panel, (title, weights) in zip(axes, panels.items(), strict=True):
        panel.set_title(title, fontsize=9)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_color("0.8")
        if image is None:
            shown = panel.imshow(weights, cmap="Blues", norm=scale, interpolation="nearest")
        else:
            extent = (0, image.shape[1], image.shape[0], 0)
            panel.imshow(image.mean(axis=-1), cmap="gray", vmin=0, vmax=255, extent=extent)
            shown = panel.imshow(weights, cmap="inferno", norm=scale, alpha=0.7, extent=extent)
    if image is None:
        _label_tokens(axes[::columns], axes[-columns:], attention, points=72 * side / longest)
    bar = figure.colorbar(shown, ax=axes, shrink=0.8 if rows == 1 else 0.5)
    bar.set_label(f"{attention.name} attention weight", fontsize=9, parse_math=False)
    bar.ax.tick_params(labelsize=8)
    return figure


def _panels(
    attention: AttentionMap,
    layers: Sequence[int] | None,
    heads: Sequence[int] | Literal["mean"] | None,
) -> dict[str, np.ndarray]:
    weights = attention.weights
    numbers = [len(weights) - 1] if layers is None else choose("layers", layers, len(weights))
    if isinstance(heads, str) and heads == "mean":
        return {f"Layer {n}, mean of heads": weights[n].mean(axis=0) for n in numbers}
    chosen = choose("heads", heads, weights.shape[1])
    if len(numbers) * len(chosen) > limits.ATTENTION_FIGURE_PANELS:
        raise UserError(
            f"The figure would have {len(numbers) * len(chosen)} panels, and the limit is "
            f"{limits.ATTENTION_FIGURE_PANELS}. Choose fewer layers or heads."
        )
    return {f"Layer {n}, head {head}": weights[n, head] for n in numbers for head in chosen}


def _label_tokens(
    left: list[Axes], bottom: list[Axes], attention: AttentionMap, points: float
) -> None:
    """Names every token if each has enough `points` of room, and evenly spaced ones if not."""
    stride = math.ceil(6 / points)
    sides = [
        [_shorten(label(token)) for token in tokens[::stride]]
        for tokens in (attention.query_tokens, attention.key_tokens)
    ]
    families, missing = _fonts_for(set("".join(sides[0] + sides[1])))
    if missing:
        log.warning(
            f"No font that matplotlib knows has {len(missing)} of the characters, so the figure "
            "gives their code points. Install a font such as Noto, and delete matplotlib's cache."
        )
    spelt_out = {ord(char): code_point(char) for char in missing}
    queries, keys = ([text.translate(spelt_out) for text in side] for side in sides)
    style: dict[str, Any] = {
        "fontfamily": families,
        "fontsize": min(8, 0.85 * points * stride),
        "parse_math": False,
        "usetex": False,
    }
    for panel in left:
        panel.set_yticks(stride * np.arange(len(queries)), queries, **style)
    for panel in bottom:
        panel.set_xticks(stride * np.arange(len(keys)), keys, rotation=90, **style)
    for panel in left + bottom:
        panel.tick_params(length=0)


def _shorten(text: str) -> str:
    return text if len(text) <= LABEL_LETTERS else text[: LABEL_LETTERS - 1] + "…"


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """The default family and others that fill its gaps, then the characters that none can draw."""
    # Last Resort claims every character, and draws a box for each.
    installed = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
    }
    default = font_manager.FontProperties().get_name()
    families: list[str] = []
    for family in [default, *sorted(installed, key=lambda name: ("Sans" not in name, name))]:
        if not characters:
            break
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(path)
        if drawn := {char for char in characters if font.get_char_index(ord(char))}:
            families.append(family)
            characters = characters - drawn
    return [default, *(family for family in families if family != default)], characters
