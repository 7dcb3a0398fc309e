"""Prepared TensorFlow Datasets, read without TensorFlow and without the network."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config import DataConfig
from transformer.data.columns import Wanted, locate, matches, wanted_columns
from transformer.data.examples import Example, Source, Stream, with_labels
from transformer.data.records import to_example
from transformer.errors import UserError
from transformer.report import log

BATCH_RECORDS = 1024
SPLITS = {"train": ["train"], "valid": ["validation", "valid", "val", "dev"], "test": ["test"]}
_NAME = re.compile(r"tfds:(\w+)(?:/(\w[\w.-]*))?(?::(\d+\.\d+\.\d+))?")


def open_tfds(
    data: DataConfig, split: str, fields: tuple[str, ...], documents: bool
) -> Source | None:
    """A split of `data.dataset`, which is `tfds:NAME[/CONFIG][:VERSION]`, if it has that split."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    folder = _find_prepared(data)
    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # TFDS has no one type for a folder that it cannot read.
        raise UserError(f"Cannot read the prepared set in {folder}: {error}") from None
    info = builder.info
    part = next((name for name in SPLITS[split] if name in info.splits), None)
    if part is None or not info.splits[part].num_examples:
        return None
    if tfds.core.FileFormat.ARRAY_RECORD not in info.available_file_formats():
        raise UserError(
            f"{folder} was prepared in a format that needs TensorFlow. "
            "Prepare it again with --file_format=array_record."
        )
    name = f"{data.dataset} ({part})"
    features = dict(_leaves(info.features, ""))
    wanted = _choose_features(data, fields, list(features), info.supervised_keys)
    _check_kinds(wanted, features, data.dataset)
    keys = {field: feature.replace(".", "/") for field, feature in wanted.items()}

    def read() -> Iterator[Example]:
        # Values are taken from the message, because TFDS would decode every feature.
        records = builder.as_data_source(
            part, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
        for start in range(0, len(records), BATCH_RECORDS):
            batch = records.__getitems__(range(start, min(start + BATCH_RECORDS, len(records))))
            for row, record in enumerate(batch, start + 1):
                stored = tf_example_pb2.Example.FromString(record).features.feature
                values = [_value(stored[keys[f]], features[wanted[f]], f) for f in fields]
                if "image" in fields:
                    yield Example((values[0], str(values[1])), name, row)
                else:
                    yield to_example(values, wanted, name, row, not documents)

    if split == "test" and "label" in fields and not next(read()).values[fields.index("label")]:
        log.info(f"{name} has no labels, so it is not scored.")
        return None
    files = [*map(str, info.splits[part].filepaths), *map(str, sorted(folder.glob("*labels.txt")))]
    return Stream(name, lambda: with_labels(read(), fields), files, (wanted, documents))


def _find_prepared(data: DataConfig) -> Path:
    """The folder of the newest prepared version. Looking up a builder could reach the network."""
    parsed = _NAME.fullmatch(data.dataset)
    if not parsed:
        raise UserError(f"data.dataset={data.dataset} is not tfds:NAME or tfds:NAME/CONFIG.")
    name, config, version = parsed.groups()
    usual = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = Path(os.path.expanduser(data.tfds_dir or usual))  # noqa: PTH111
    metadata = root / name / ".config" / "metadata.json"
    if not config and metadata.is_file():
        config = json.loads(metadata.read_bytes()).get("default_config_name")
    versions = (root / name / (config or "")).glob(f"{version or '*.*.*'}/dataset_info.json")
    # TFDS prepares in `incomplete.*` and renames that when it is done.
    folders = [v.parent for v in versions if re.fullmatch(r"\d+\.\d+\.\d+", v.parent.name)]
    if folders:
        return max(folders, key=lambda folder: [int(n) for n in folder.name.split(".")])
    if name == "multi30k" and not version:
        from transformer.data.tfds_multi30k import prepare

        return prepare(root, config)
    others = sorted({v.parents[1].name for v in (root / name).glob("*/*/dataset_info.json")})
    raise UserError(
        f"{data.dataset} is not prepared in {root}. "
        + (f"These configs of it are: {', '.join(others)}. " if others else "")
        + "Set data.tfds_dir, or prepare it where TensorFlow is installed: "
        f"tfds build {data.dataset.removeprefix('tfds:')} --file_format=array_record"
    )


def _leaves(features: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    from tensorflow_datasets.core.features.features_dict import FeaturesDict

    if isinstance(features, FeaturesDict):
        for name, feature in features.items():
            yield from _leaves(feature, f"{prefix}{name}.")
    else:
        yield prefix.removesuffix("."), features


def _choose_features(
    data: DataConfig, fields: tuple[str, ...], names: list[str], supervised: Any
) -> Wanted:
    """Those that the config names, or else the usual names, or else the set's input and output."""
    wanted = wanted_columns(fields, data)
    if fields == ("text",) and not data.text and data.source:
        wanted["text"] = data.source
    spare = [key for key in supervised or () if key in names and key not in wanted.values()]
    for field in fields:
        if spare and wanted[field] == field and not matches(field, names):
            wanted[field] = spare.pop(0)
            log.info(f"{data.dataset}: {wanted[field]} is taken as data.{field}.")
    positions = locate(wanted, names, data.dataset)
    return {field: names[position] for field, position in zip(fields, positions, strict=True)}


def _check_kinds(wanted: Wanted, features: dict[str, Any], dataset: str) -> None:
    import tensorflow_datasets as tfds

    for field, name in wanted.items():
        feature = features[name]
        is_single = isinstance(feature, tfds.features.Tensor) and feature.shape == ()
        fits = {
            "image": isinstance(feature, tfds.features.Image),
            "label": is_single,
            "messages": False,
        }.get(field, is_single and np.dtype(feature.np_dtype).kind in "OSU")
        if not fits:
            kind = type(feature).__name__
            raise UserError(f"The feature {name} of {dataset} is a {kind}, so it is no {field}.")


def _value(stored: Any, feature: Any, field: str) -> Any:
    (value,) = getattr(stored, stored.WhichOneof("kind")).value
    if field == "label" and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else ""
    return value
