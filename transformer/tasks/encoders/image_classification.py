"""Classification of pictures, by a Vision Transformer."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from transformer.bundle import Bundle, ImageProcessing, Usage
from transformer.config import DataConfig, ModelConfig, RunConfig
from transformer.data.image_sets import Images, hold_out, read_images
from transformer.data.order import permutation
from transformer.data.sources import open_split
from transformer.models.losses import Batch
from transformer.report import log
from transformer.tasks.base import Evaluation, Prepared, Scores, Split, Task
from transformer.tasks.encoders import labels, recipe
from transformer.tasks.encoders.augmentation import augment
from transformer.tasks.encoders.inputs import image_processing, image_tokens, normalise

FIELDS = ("image", "label")
COLOUR_SAMPLE = 64

Change = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes pictures and a seed for each."""


def as_split(
    images: Images,
    names: tuple[str, ...],
    config: ModelConfig,
    processing: ImageProcessing,
    change: Change | None = None,
) -> Split:
    """One picture to a row."""
    classes = labels.numbered(images.labels, names)

    def take(indices: np.ndarray, seeds: np.ndarray) -> Batch:
        pixels = images.pixels(indices)
        return {
            "images": normalise(change(pixels, seeds) if change else pixels, processing),
            "labels": classes[indices],
            "weights": (indices >= 0).astype(np.float32),
        }

    return Split(len(images), image_tokens(config), take)


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Decodes the pictures at the model's size, and numbers their labels."""
    data, model, processing = config.data, config.model, image_processing(parent)
    train, valid = _training_splits(data, model, processing)
    test = _read(data, "test", model, processing)
    names = labels.choose(train.labels, valid.labels, parent)
    flip = _has_colour(train) if data.flip is None else data.flip
    change = functools.partial(augment, flip=flip) if data.augment else None
    validation = as_split(valid, names, model, processing)

    lines = [
        f"Training data ({train.name}): {len(train):,} pictures, {model.image_size} pixels a side",
        f"Validation data ({valid.name}): {len(valid):,} pictures",
    ]
    for split, images in ("validation", valid), ("test", test):
        if images and (seen := np.isin(images.identities, train.identities).sum()):
            lines.append(f"{seen:,} {split} pictures are also in the training data.")
    if data.augment:
        lines.append(f"Training pictures are turned, zoomed and shifted{', and mirrored' * flip}.")
    log.info("\n".join(lines))
    content = [(part.identities, labels.numbered(part.labels, names)) for part in (train, valid)]
    length = parent.config.max_length if parent else image_tokens(model)
    return Prepared(
        train=as_split(train, names, model, processing, change),
        valid=validation,
        tokenizer=None,
        usage=Usage(labels=names, images=_for_channels(processing, model.channels)),
        fingerprint=labels.fingerprint([names, data.augment, flip], *content[0], *content[1]),
        summary="\n".join([*lines, labels.summary(names, train.labels)]),
        facts={"model": {"classes": len(names), "max_length": length}},
        defaults=recipe.for_pictures(len(train), parent),
        tuning=recipe.tuning(parent, names),
        score=lambda bundle: labels.accuracy(bundle, validation),
    )


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """Loss, accuracy, macro F1 and the commonest confusions."""
    data, config, processing = options.data, bundle.config, image_processing(bundle)
    images = _read(data, "test", config, processing)
    images = images or _training_splits(data, config, processing)[1]
    logits = labels.split_logits(bundle, as_split(images, (), config, processing))
    return labels.report(bundle, images.name, images.labels.tolist(), logits, options)


def _read(
    data: DataConfig,
    split: Literal["train", "valid", "test"],
    config: ModelConfig,
    processing: ImageProcessing,
) -> Images | None:
    if (source := open_split(data, split, FIELDS)) is None:
        return None
    return read_images(source, config.image_size, config.channels, processing.resample)


def _training_splits(
    data: DataConfig, config: ModelConfig, processing: ImageProcessing
) -> tuple[Images, Images]:
    train = _read(data, "train", config, processing)
    assert train is not None, "open_split refuses a run with no training data"
    valid = _read(data, "valid", config, processing)
    return (train, valid) if valid else hold_out(train, data.valid_fraction)


def _has_colour(images: Images) -> bool:
    sample = images.pixels(permutation(len(images))[:COLOUR_SAMPLE])
    return bool((sample != sample[..., :1]).any())


def _for_channels(processing: ImageProcessing, channels: int) -> ImageProcessing:
    mean, deviation = processing.mean[:channels], processing.deviation[:channels]
    return ImageProcessing(mean, deviation, processing.resample)


TASK = Task(("vision",), FIELDS, prepare, evaluate, head="classifier", scores=("accuracy",))
