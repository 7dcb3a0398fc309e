"""Prepared TensorFlow Datasets, read without TensorFlow and without the network."""

from transformer.config import DataConfig
from transformer.data.examples import Source


def open_tfds(
    data: DataConfig, split: str, fields: tuple[str, ...], documents: bool
) -> Source | None:
    raise NotImplementedError
