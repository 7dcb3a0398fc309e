"""Loads a model from a folder or from Hugging Face."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jax.sharding import Mesh

from transformer import models, sharding
from transformer.bundle import DESCRIPTION, Bundle, Usage, read_description
from transformer.config import DecodeConfig, ModelConfig, loading
from transformer.config.model import NARROW
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.hub import configs, images, sentences, vocabulary, weights
from transformer.hub.architectures.base import Architecture, Settings
from transformer.hub.sources import CONFIG, Source, open_source
from transformer.hub.weights import WEIGHTS, Tensor
from transformer.report import log

NOTES = "transformer_notes"
"""The key of `config.json` under which an export keeps what only we read."""

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    **changes: Any,
) -> Bundle:
    """The model in an export or a Hugging Face folder, or at a Hub `id` or `id@revision`.

    Its weights are float32, in their shards on `mesh`, which is data parallel if left out.
    `changes` replace fields of its config. If they ask for narrower weights, which are all that
    the devices will need, the float32 ones stay on the host.
    """
    is_narrow = changes.get("precision") in NARROW
    mesh = mesh or (None if is_narrow else sharding.make_mesh())
    try:
        source = open_source(os.fspath(name), revision)
        read = _read_ours if (source.folder / DESCRIPTION).is_file() else _read_theirs
        bundle = read(source, mesh, changes)
    except UserError as error:
        raise UserError(f"Cannot load {name}. {error}") from error
    except OSError as error:
        raise UserError(f"Cannot load {name}. {error}.") from error
    if source.unchecked:
        log.warning(
            f"The Hub cannot be reached, so {name} loads from the cache, as if it had no "
            f"{weights.listed(set(source.unchecked))}."
        )
    return bundle


def _read_ours(source: Source, mesh: Mesh | None, changes: dict[str, Any]) -> Bundle:
    config, tokenizer, usage = read_description(source.folder)
    config = dataclasses.replace(config, **changes)
    specs = models.spec(config)
    with weights.open_tensors([source.folder / WEIGHTS]) as tensors:
        params = weights.read_params(tensors, weights.own_links(specs), specs, mesh)
    return Bundle(params, config, tokenizer, usage)


def _read_theirs(source: Source, mesh: Mesh | None, changes: dict[str, Any]) -> Bundle:
    if not (settings := source.json(CONFIG)):
        raise UserError(
            f"It holds neither {CONFIG} nor {DESCRIPTION}. Give a run folder, an export, or a "
            "model saved by transformers."
        )
    # The small files come first, so that a model is refused before its weights are downloaded.
    with _well_formed():
        architecture = configs.architecture_of(settings)
        config, _ = _with_usage(source, settings, configs.read(settings), None)
        reads_text = config.family != "vision"
        words = vocabulary.arguments(source, architecture, settings, config) if reads_text else None
        files = _weight_files(source)

    with weights.open_tensors(files) as stored:
        tensors = _current_names(stored, architecture)
        base = architecture.base * any(name.startswith(architecture.base) for name in tensors)
        parts = [
            part
            for part in configs.HEAD_PARTS
            if part in architecture.names
            and architecture.tensor_name(f"{part}/weight", base) in tensors
        ]
        config = configs.read(settings, parts)
        if (layers := max(config.encoder_layers, config.decoder_layers)) > max(len(tensors), 100):
            raise UserError(f"Its config has {layers:,} layers, and its weights far fewer.")
        if reads_text:
            config = _drop_copies(tensors, architecture, base, config)
        links = architecture.links(config, base)
        params = weights.read_params(tensors, links, models.spec(config), mesh)

    # Built last, the tokenizer does not add to the peak of reading the embedding table.
    with _well_formed():
        tokenizer = vocabulary.build(words, config) if words else None
        config, usage = _with_usage(source, settings, config, tokenizer)
    return Bundle(params, dataclasses.replace(config, **changes), tokenizer, usage)


@contextlib.contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"One of its JSON files has a missing or mistyped field ({error}). "
            "Copy or download it again."
        ) from error


def _with_usage(
    source: Source, settings: Settings, config: ModelConfig, tokenizer: Tokenizer | None
) -> tuple[ModelConfig, Usage]:
    """Adds what the files beside the config say, and what our own export noted."""
    notes = settings.get(NOTES, {})
    config = configs.restore(config, notes.get("model", {}))
    usage = Usage()
    if config.head == "classifier":
        usage = Usage(labels=configs.labels(settings))
    elif config.family == "encoder":
        config, max_tokens = sentences.read(source, config, tokenizer)
        usage = Usage(max_tokens=max_tokens)
    elif config.family == "encoder_decoder":
        usage = Usage(decode=_translation_settings(settings))
    if config.family == "vision":
        usage = dataclasses.replace(usage, images=images.read(source, config))
    return config, msgspec.convert(loading.to_settings(usage) | notes.get("usage", {}), Usage)


def _translation_settings(settings: Settings) -> DecodeConfig:
    """The search that a model's publisher gives for translation, if any."""
    by_task = settings.get("task_specific_params") or {}
    given: Settings = next((x for task, x in by_task.items() if task.startswith("translation")), {})
    names = {
        "num_beams": "beam",
        "length_penalty": "length_penalty",
        "early_stopping": "early_stopping",
    }
    return loading.build(
        {ours: given[name] for name, ours in names.items() if name in given}, DecodeConfig
    )


def _weight_files(source: Source) -> list[Path]:
    if path := source.find(WEIGHTS):
        return [path]
    names = sorted(set(source.json(f"{WEIGHTS}.index.json").get("weight_map", {}).values()))
    found = {name: source.find(name) for name in names or [WEIGHTS]}
    if not (missing := [name for name, path in found.items() if path is None]):
        return [path for path in found.values() if path]
    if set(missing) & set(source.unchecked):
        raise UserError(
            "Its weights are not in the cache, and the Hugging Face Hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE."
        )
    if not names and any(map(source.has, _PICKLES)):
        raise UserError(
            "It has only pickled weights, which can run code when they are read. If you trust "
            "them, load the model in transformers and call save_pretrained to get safetensors."
        )
    raise UserError(f"It lacks {weights.listed(missing)}. Only safetensors weights are read.")


def _current_names(stored: dict[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """The tensors that are in use, under the names in the architecture's table."""
    tensors = {}
    for name, tensor in stored.items():
        for old, new in architecture.old_endings.items():
            name = name.removesuffix(old) + new if name.endswith(old) else name
        if not re.search(architecture.unused, name):
            tensors[name] = tensor
    for name, second in architecture.untied_names.items():
        if second in tensors:
            tensors[name] = tensors.pop(second)
    return tensors


def _drop_copies(
    tensors: dict[str, Tensor], architecture: Architecture, base: str, config: ModelConfig
) -> ModelConfig:
    """Keeps one copy of a tied table. As in `transformers`, an output that differs is untied."""
    table = architecture.tensor_name("embedding/weight", base)
    output = architecture.tensor_name("output/weight", base)
    for name in (*architecture.embedding_copies, *[output] * config.tie_embeddings):
        if name in tensors and table not in tensors:
            tensors[table] = tensors.pop(name)
        elif name in tensors and np.array_equal(tensors[name].read(), tensors[table].read()):
            del tensors[name]
    return dataclasses.replace(config, tie_embeddings=False) if output in tensors else config
