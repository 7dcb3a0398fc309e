"""From a `config.json` to a `ModelConfig` and back, and which architecture a model fits."""

import dataclasses
from collections.abc import Collection

import msgspec

from transformer import models
from transformer.config import EXECUTION_KEYS, ModelConfig, loading
from transformer.errors import UserError
from transformer.hub.architectures import ARCHITECTURES
from transformer.hub.architectures.base import (
    Architecture,
    Settings,
    our_activation,
    refuse,
    require,
    their_activation,
)
from transformer.hub.weights import listed

HEAD_PARTS = ("pooler", "transform", "classifier")
"""The layers that a checkpoint may hold whatever its config says."""


def architecture_of(settings: Settings) -> Architecture:
    """The architecture that a `config.json` names, if we can reproduce the model."""
    if settings.get("quantization_config"):
        raise UserError("quantization_config is not supported. Use the unquantised model.")
    kind = settings.get("model_type")
    if kind not in list(ARCHITECTURES):
        raise UserError(
            f"Its model_type, {kind!r}, is not an architecture that we load. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    architecture = ARCHITECTURES[str(kind)]
    for name in settings.get("architectures") or ():
        if name not in architecture.classes:
            raise refuse("architectures", name, architecture.classes)
    require(settings, {**architecture.supported, "problem_type": ("single_label_classification",)})
    return architecture


def read(settings: Settings, parts: Collection[str] = ()) -> ModelConfig:
    """The config of a checkpoint that holds these of `HEAD_PARTS`."""
    architecture = architecture_of(settings)
    settings = {key: field.default for key, field in architecture.fields.items()} | settings
    values = dict(architecture.fixed)
    for key, (ours, _) in architecture.fields.items():
        values[ours] = our_activation(key, settings[key]) if ours == "activation" else settings[key]
    values |= architecture.read(settings) | {"pooler": "pooler" in parts}

    heads = [architecture.classes[name] for name in settings.get("architectures") or ()]
    if "classifier" in heads or "classifier" in parts:
        values |= {"head": "classifier", "classes": len(labels(settings))}
        values |= architecture.with_classifier
    elif "masked_words" in heads or "transform" in parts:
        values["head"] = "masked_words"
    try:
        return msgspec.convert(values, ModelConfig)
    except msgspec.ValidationError as error:
        message = str(error)
        for key, field in architecture.fields.items():
            message = message.replace(f"`$.{field.ours}`", key)
        raise UserError(f"config.json is not valid: {message}") from error


def labels(settings: Settings) -> tuple[str, ...]:
    """A classifier's labels, in the order of its outputs."""
    names = settings.get("id2label")
    if not names:
        return tuple(f"LABEL_{index}" for index in range(settings.get("num_labels", 2)))
    if names.keys() != set(map(str, range(len(names)))):
        raise UserError("id2label must number the labels from 0, with no gaps.")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def write(kind: str, config: ModelConfig) -> Settings:
    """The `config.json` of one architecture that comes nearest to `config`."""
    architecture = ARCHITECTURES[kind]
    classes = [name for name, head in architecture.classes.items() if head == config.head]
    if not classes:
        raise UserError(f"it has no model.head={config.head}")
    values = _filled_in(config) | {"activation": their_activation(config.activation)}
    settings = {"model_type": kind, "architectures": classes[:1], "dtype": "float32"}
    if config.head == "classifier":
        settings |= name_labels(labels({"num_labels": config.classes}))
    settings |= {key: values[field.ours] for key, field in architecture.fields.items()}
    return settings | architecture.write(config)


def name_labels(names: Collection[str]) -> Settings:
    """The fields that give a classifier these labels."""
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
    }


def fit(config: ModelConfig) -> tuple[Settings, Settings]:
    """A `config.json` that computes what `config` does, and our fields that it leaves unsaid.

    If there is none, the error says what keeps the model from the nearest architecture.
    """
    misfits = []
    for kind, architecture in ARCHITECTURES.items():
        if architecture.fixed["family"] != config.family:
            continue
        distance = len(_differences(architecture.fixed, _essence(config)))
        try:
            settings = write(kind, config)
            nearest = read(settings, models.spec(config).keys() & HEAD_PARTS)
        except UserError as error:
            reason = str(error).rstrip(".")
            misfits.append((distance, f"it does not fit {architecture.title}: {reason}"))
            continue
        different = _differences(_essence(config), _essence(nearest))
        if not different:
            unsaid = _differences(loading.to_settings(config), loading.to_settings(nearest))
            return settings, {key: unsaid[key] for key in unsaid if key not in EXECUTION_KEYS}
        keys = listed(f"model.{key}" for key in different)
        misfits.append((distance, f"it differs from {architecture.title} in {keys}"))
    raise UserError(min(misfits)[1] if misfits else "transformers has no model of its family")


def restore(config: ModelConfig, unsaid: Settings) -> ModelConfig:
    """Puts back what `fit` left unsaid, unless the model has been changed since."""
    restored = msgspec.convert(loading.to_settings(config) | unsaid, ModelConfig)
    return restored if _essence(restored) == _essence(config) else config


def _differences(ours: Settings, theirs: Settings) -> Settings:
    return {key: value for key, value in ours.items() if theirs.get(key, value) != value}


def _filled_in(config: ModelConfig) -> Settings:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    sizes = {"head_size": config.head_width, "mlp_width": config.hidden_width}
    return values | sizes | {"key_value_heads": config.groups}


def _essence(config: ModelConfig) -> Settings:
    """The fields that this model's parameters and logits depend on. A new field is one of them."""
    family, has_logits = config.family, "decoder" in config.family or config.head == "masked_words"
    idle = {
        (*EXECUTION_KEYS, "dropout", "attention_dropout", "unit_vectors"): True,
        ("cell", "recurrent_attention"): True,
        ("rotary_base", "rotary_scaling"): config.positions != "rotary",
        ("relative_buckets", "relative_max_distance"): config.positions != "relative",
        ("encoder_layers",): family == "decoder",
        ("decoder_layers",): "decoder" not in family,
        ("tie_embeddings", "scale_outputs"): not has_logits,
        ("classes", "pooling"): config.head != "classifier",
        ("image_size", "patch_size", "channels"): family != "vision",
        ("vocab_size", "scale_embeddings", "token_types"): family == "vision",
    }
    dropped = {key for keys, is_idle in idle.items() if is_idle for key in keys}
    return {key: value for key, value in _filled_in(config).items() if key not in dropped}
