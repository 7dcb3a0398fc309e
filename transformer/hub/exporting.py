"""Writes a model for `transformers` if it fits one of its architectures, or else in our format."""

import os
from pathlib import Path

import jax

from transformer import models, sharding
from transformer.bundle import Bundle, Usage, describe
from transformer.config import loading
from transformer.errors import UserError
from transformer.hub import configs, folders, images, sentences, vocabulary, weights
from transformer.hub.architectures import ARCHITECTURES
from transformer.hub.architectures.base import Settings
from transformer.hub.importing import NOTES
from transformer.hub.sources import CONFIG, write_json


def export(bundle: Bundle, folder: str | os.PathLike[str]) -> str:
    """Writes weights, config and tokenizer, and returns a sentence on the format and its reason.

    `folder` appears only once complete. It must be new, empty, or hold only an earlier export.
    With several hosts, all must call it together, and the first one writes.
    """
    specs = models.spec(bundle.config)
    bundle.check()
    try:
        settings, unsaid = configs.fit(bundle.config)
        if bundle.tokenizer is not None:
            vocabulary.check_fit(bundle.tokenizer, bundle.config)
        sentence = (
            f"Wrote {folder} in Hugging Face's format, as {settings['architectures'][0]}, because "
            f"it fits {ARCHITECTURES[settings['model_type']].title}: transformers loads it too."
        )
    except UserError as misfit:
        settings, unsaid = {}, {}
        sentence = f"Wrote {folder} in our own format, for transformer.load, because {misfit}."

    params = sharding.fetch(bundle.params)
    if jax.process_index() == 0:
        with folders.replacing(folder) as partial:
            if settings:
                links = _describe_for_transformers(partial, bundle, settings, unsaid)
            else:
                describe(partial, bundle.config, bundle.tokenizer, bundle.usage)
                links = weights.own_links(specs)
            metadata = folders.manifest(partial) | ({"format": "pt"} if settings else {})
            weights.write_params(partial / weights.WEIGHTS, params, links, metadata)
    return sentence


def _describe_for_transformers(
    folder: Path, bundle: Bundle, settings: Settings, unsaid: Settings
) -> dict[str, weights.Link]:
    """Writes all but the weights, and returns the tensors that those must hold."""
    config, usage = bundle.config, bundle.usage
    defaults = loading.to_settings(Usage())
    noted = {
        key: value for key, value in loading.to_settings(usage).items() if value != defaults[key]
    }
    if config.head == "classifier":
        noted["labels"] = usage.labels
        if len(usage.labels) == config.classes:
            settings = settings | configs.name_labels(noted.pop("labels"))
    if config.family == "vision" and usage.images:
        images.write(folder, usage.images, config)
        del noted["images"]
    if config.family == "encoder" and config.head == "none":
        sentences.write(folder, config, usage.max_tokens)
        if (usage.max_tokens or 0) < config.max_length:
            noted.pop("max_tokens", None)
    if bundle.tokenizer is not None:
        settings = settings | vocabulary.write(folder, bundle.tokenizer, config)
    write_json(folder / CONFIG, settings | {NOTES: {"model": unsaid, "usage": noted}})

    architecture = ARCHITECTURES[settings["model_type"]]
    is_bare = config.head == "none" and "decoder" not in config.family
    links = architecture.links(config, "" if is_bare else architecture.base)
    seconds = {} if config.tie_embeddings else architecture.untied_names
    return links | {second: links[name] for name, second in seconds.items() if name in links}
