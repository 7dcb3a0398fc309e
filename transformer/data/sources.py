"""The examples of a run's training, validation and test splits."""

from typing import Literal

from transformer.config import DataConfig
from transformer.data.datasets import DATASETS
from transformer.data.examples import Example, Source
from transformer.data.files import open_files
from transformer.data.tfds import open_tfds
from transformer.errors import UserError, look_up

__all__ = ["DATASETS", "Example", "Source", "open_files", "open_split"]


def open_split(
    data: DataConfig,
    split: Literal["train", "valid", "test"],
    fields: tuple[str, ...],
    *,
    documents: bool = False,
) -> Source | None:
    """The split's own files if it has any, or else that split of `data.dataset`, or else None.

    `data.train` replaces the named set altogether. A run with nothing to train on is refused.
    """
    if (files := getattr(data, split)) is not None:
        return open_files(files, fields, data, documents=documents)
    source = None
    if data.train is None and data.dataset is not None:
        if isinstance(data.dataset, str) and data.dataset.startswith("tfds:"):
            source = open_tfds(data, split, fields, documents)
        else:
            source = look_up(DATASETS, data.dataset, "data.dataset")(data, split, fields, documents)
    if source is None and split == "train":
        cause = f"{data.dataset} has no training split" if data.dataset else "No data is given"
        example = "[source.txt,target.txt]" if "target" in fields else "FILE"
        raise UserError(
            f"{cause}. Name your files with data.train={example}, or a set with data.dataset: "
            f"{', '.join(DATASETS)} or tfds:NAME."
        )
    return source
