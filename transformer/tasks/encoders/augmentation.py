"""Small random changes to training pictures."""

import math

import numpy as np

from transformer.data.order import draws

TURN_DEGREES, ZOOM, SHIFT = 10, 0.1, 0.08
"""The most, in either direction. A shift is a share of the side."""


def augment(pixels: np.ndarray, seeds: np.ndarray, flip: bool) -> np.ndarray:
    """Turns, zooms and shifts each picture as its seed says. `flip` mirrors half of them."""
    from PIL import Image

    side = pixels.shape[1]
    # The border is repeated outwards, so that no black corner tells training from use.
    margin = math.ceil(side / 4)
    padded = np.pad(pixels, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "edge")
    turn, zoom, across, down, mirror = 2 * draws(seeds, 5).T - 1
    angle, scale = np.radians(TURN_DEGREES * turn), 1 + ZOOM * zoom
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    sign = np.where(flip & (mirror < 0), -1, 1)
    maps = []
    for by_x, by_y, shift in ((sign * cos, -sin, across), (sign * sin, cos, down)):
        maps += [by_x, by_y, margin + side * ((1 - by_x - by_y) / 2 + SHIFT * shift)]
    changed = [
        Image.fromarray(picture.squeeze()).transform(
            (side, side), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR
        )
        for picture, affine in zip(padded, np.transpose(maps).tolist(), strict=True)
    ]
    return np.stack(list(map(np.asarray, changed))).reshape(pixels.shape)
