"""A picture in any form, as upright 8-bit pixels of one size."""

import io
import os
from typing import Any

import numpy as np

from transformer import limits
from transformer.errors import UserError

FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
"""What is read, with its usual endings. Pillow knows more, and runs a program for some of them."""

Picture = Any
"""A path, a file's bytes, a Pillow image, or an array of `uint8` pixels."""


def read_pixels(picture: Picture, name: str, side: int, channels: int, resample: int) -> np.ndarray:
    """`uint8[side, side, channels]`, turned as EXIF says, with white behind what is transparent.

    Messages call the picture `name`, unless it is a path.
    """
    from PIL import Image

    if isinstance(picture, str | os.PathLike):
        name, picture = os.fspath(picture), os.path.expanduser(picture)  # noqa: PTH111
    elif isinstance(picture, bytes):
        picture = io.BytesIO(picture)
    elif isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.ndim in (2, 3):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    elif not isinstance(picture, Image.Image):
        raise UserError(f"{name} is not a path, a Pillow image or an array of uint8 pixels.")
    try:
        if isinstance(picture, Image.Image):
            image = _upright(picture, name)
        else:
            with Image.open(picture, formats=list(FORMATS)) as opened:
                image = _upright(opened, name)
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Image.UnidentifiedImageError:
        raise UserError(
            f"{name} is damaged, or is none of {', '.join(FORMATS)}. Replace it, or remove it."
        ) from None
    except Exception as error:  # Pillow's decoders have no one type for a damaged file.
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {name}: {reason}.") from None
        raise UserError(f"{name} is damaged ({error}). Replace it, or remove it.") from None
    resized = image.convert("L" if channels == 1 else "RGB").resize((side, side), resample)
    return np.atleast_3d(np.asarray(resized))


def _upright(image: Any, name: str) -> Any:
    """A copy in 8-bit RGB."""
    from PIL import Image, ImageOps

    if image.width * image.height > limits.IMAGE_PIXELS:
        raise _too_large(name)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns most 16-bit pictures white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise UserError(f"{name} has 32-bit pixels. Save it with 8 or 16 bits.")
        image = Image.fromarray(((values.astype(np.int32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _too_large(name: str) -> UserError:
    return UserError(f"{name} is over the limit of {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
