"""Arrays as short text for the page. `static/data.js` reads them back.

An array is rounded to whole numbers and deflated. Rounding to just what the page displays is what
makes it small: a row of 128 weights in thousandths takes about four bits a weight, at most.
"""

import base64
import zlib
from typing import TypedDict

import numpy as np

from transformer.errors import UserError

WEIGHT_DECIMALS = 3
VECTOR_LEVELS = 7
"""A component of a query, key or value is drawn in one of this many shades each side of zero."""


class Packed(TypedDict):
    size: int
    data: str


def pack(array: np.ndarray, units: float, what: str) -> Packed:
    """`array * units`, rounded to the nearest whole numbers."""
    rounded = np.rint(np.asarray(array, np.float64).ravel() * units)
    if not np.all(np.abs(rounded) < 2**30):
        raise UserError(f"The {what} hold NaN or huge numbers. Check the model for overflow.")
    signed = rounded.astype(np.int32)
    # With the sign in the lowest bit and the bytes in planes, the upper planes are runs of zeros.
    folded = ((signed << 1) ^ (signed >> 31)).astype("<u4")
    planes = max(1, (int(folded.max()).bit_length() + 7) // 8)
    raw = folded.view(np.uint8).reshape(-1, 4).T[:planes].tobytes()
    # These bytes repeat no phrases, so looking only for runs is both faster and smaller.
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflate.compress(raw) + deflate.flush()
    return {"size": signed.size, "data": base64.b64encode(data).decode()}


def pack_vectors(vectors: np.ndarray, what: str) -> Packed:
    """[heads, tokens, D] as shades. The darkest is three times the head's root mean square."""
    spread = 3 * np.sqrt(np.mean(np.square(vectors, dtype=np.float64), (1, 2), keepdims=True))
    with np.errstate(invalid="ignore"):
        shades = np.clip(vectors / np.where(spread == 0, 1, spread), -1, 1)
    return pack(shades, VECTOR_LEVELS, what)
