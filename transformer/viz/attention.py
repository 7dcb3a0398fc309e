"""The record that `model.attention` returns, which shows and saves itself."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from transformer.data.output import replacing
from transformer.errors import UserError, look_up
from transformer.viz import page
from transformer.viz.maps import AttentionMap

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Attention:
    """Every attention map of a model on one input. A notebook displays it as a page.

    Attributes:
        maps: by name. `attention["cross"]` is short for `attention.maps["cross"]`.
        image: uint8 [H, W, 3], the picture that a Vision Transformer saw.
        grid: its patches, as (rows, columns). Token 0 is the class token, and the patches follow
            row by row.
    """

    maps: dict[str, AttentionMap]
    image: np.ndarray | None = field(default=None, repr=False)
    grid: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if not self.maps:
            raise UserError("This model has no attention to show.")
        if self.image is None and self.grid is None:
            return
        if self.image is None or self.grid is None:
            raise UserError("Give the image and its grid of patches together.")
        if self.image.dtype != np.uint8 or self.image.shape[2:] != (3,):
            found = f"{self.image.dtype} {list(self.image.shape)}"
            raise UserError(f"The image must be uint8 [H, W, 3], not {found}.")
        tokens = 1 + self.grid[0] * self.grid[1]
        if any(each.weights.shape[2:] != (tokens, tokens) for each in self.maps.values()):
            raise UserError(f"A grid of {self.grid} needs {tokens} tokens, with the class token.")

    def __getitem__(self, name: str) -> AttentionMap:
        return look_up(self.maps, name, "The attention map")

    def html(self, layers: Sequence[int] | None = None) -> str:
        """One self-contained page, of every layer or of those given, counted from 0."""
        return page.render(self.maps, layers, self.image, self.grid)

    def show(self, layers: Sequence[int] | None = None) -> page.Frame:
        """The page for these layers, as an object that a notebook displays."""
        return page.Frame(self.html(layers))

    def _repr_html_(self) -> str:
        try:
            return self.show()._repr_html_()
        except UserError as error:
            # The arrays are still good, so this is no occasion for a traceback.
            return f"<p>{html.escape(str(error))}</p>"

    def figure(
        self,
        name: str | None = None,
        *,
        layers: Sequence[int] | None = None,
        heads: Sequence[int] | Literal["mean"] | None = None,
        token: int = 0,
    ) -> "Figure":
        """A matplotlib figure with a panel for each layer and head.

        The defaults are cross-attention if there is any, the last layer, and every head. A panel
        is a heat map or, with an image, where `token` looks in it.
        """
        from transformer.viz import figure

        if name is None:
            name = "cross" if "cross" in self.maps else next(iter(self.maps))
        return figure.draw(self[name], layers, heads, token, self.image, self.grid)

    def save(
        self, path: str | Path, layers: Sequence[int] | None = None, inputs: Sequence[str] = ()
    ) -> None:
        """Writes the page to a .html file or the figure to a .png file, but never over `inputs`."""
        path = Path(path)
        if path.suffix.lower() == ".html":
            content = self.html(layers).encode()
        elif path.suffix.lower() == ".png":
            from transformer.viz.figure import png

            content = png(self.figure(layers=layers), dots_per_inch=200)
        else:
            raise UserError(f"Cannot write attention to {path}. End the name in .html or .png.")
        with replacing(path, inputs, binary=True) as file:
            file.write(content)
