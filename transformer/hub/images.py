"""A ViT's `preprocessor_config.json`."""

from pathlib import Path
from typing import Any

from transformer.bundle import ImageProcessing
from transformer.config import ModelConfig
from transformer.hub.architectures.base import require
from transformer.hub.sources import Source, write_json

_FILE = "preprocessor_config.json"
_CLASSES = (
    "ViTImageProcessor",
    "ViTImageProcessorFast",
    "ViTImageProcessorPil",
    "ViTFeatureExtractor",
)


def read(source: Source, config: ModelConfig) -> ImageProcessing | None:
    """The model's own preprocessing. Anything but resizing and normalising is refused by name."""
    if not (options := source.json(_FILE)):
        return None
    side = config.image_size
    options = {"size": 224, "image_mean": 0.5, "image_std": 0.5} | options
    supported = {
        "image_processor_type": _CLASSES,
        "feature_extractor_type": _CLASSES,
        "size": (side, [side, side], {"height": side, "width": side}),
        "resample": tuple(range(6)),
        "do_resize": (True,),
        "do_rescale": (True,),
        "rescale_factor": (1 / 255,),
        "do_center_crop": (False,),
        "do_pad": (False,),
    }
    require(options, supported)
    normalises = options.get("do_normalize", True)
    given: Any = (options["image_mean"], options["image_std"]) if normalises else (0, 1)
    mean, deviation = (
        tuple(map(float, x if isinstance(x, list) else [x] * config.channels)) for x in given
    )
    return ImageProcessing(mean, deviation, options.get("resample", ImageProcessing.resample))


def write(folder: Path, images: ImageProcessing, config: ModelConfig) -> None:
    """Writes what `read` reads."""
    options = {
        "image_processor_type": _CLASSES[0],
        "size": {"height": config.image_size, "width": config.image_size},
        "resample": images.resample,
        "image_mean": images.mean,
        "image_std": images.deviation,
        "do_convert_rgb": config.channels == 3,
    }
    write_json(folder / _FILE, options)
