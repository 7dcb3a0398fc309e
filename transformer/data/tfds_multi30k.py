"""Multi30k as a TensorFlow Datasets builder. Importing this registers it as `multi30k`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from transformer.config import DataConfig
from transformer.data.datasets import multi30k
from transformer.errors import look_up


class Multi30k(tfds.core.GeneratorBasedBuilder):
    """Image descriptions in English with their German or French translations."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in ("en-de", "en-fr")]  # noqa: RUF012

    @property
    def languages(self) -> tuple[str, ...]:
        """The source language and the target language."""
        return tuple(self.builder_config.name.split("-"))

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Multi30k (Elliott et al. 2016 and 2017), task 1, tested on test2016.",
            features=tfds.features.Translation(languages=self.languages),
            supervised_keys=self.languages,
            homepage="https://github.com/multi30k/dataset",
            license="Non-commercial research and education.",
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        splits = {"train": "train", "validation": "valid", "test": "test"}
        return {name: self._generate_examples(split) for name, split in splits.items()}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, str]]]:
        data = DataConfig(source=self.languages[0], target=self.languages[1])
        for example in multi30k(data, split, ("source", "target"), False):
            yield example.line, dict(zip(self.languages, example.values, strict=True))


def prepare(root: Path, config: str | None = None) -> Path:
    """Prepares the set under `root`, with no TensorFlow, and gives its folder."""
    chosen = look_up(Multi30k.builder_configs, config or "en-de", "The config of tfds:multi30k")
    builder = Multi30k(data_dir=root, config=chosen, file_format="array_record")
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return Path(builder.data_dir)
