"""`train` and `load`, and the `Model` that both return."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from transformer.api.model import Model
from transformer.config import EXECUTION_KEYS, ModelConfig, loading
from transformer.errors import UserError
from transformer.training import folder as folders
from transformer.training import hosts

__all__ = ["Model", "dry_run", "load", "train"]

Config = str | os.PathLike[str] | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any]
OWN_KEYS = ("family", "positions", "encoder_attention", "decoder_attention", "cross_attention")


def train(
    config: Config = None, overrides: Overrides = (), *, out: str | os.PathLike[str] | None = None
) -> Model:
    """Trains a model, or resumes the run in `out`, and returns its best weights.

    `config` is a shipped config's name, a YAML file or a dict. `overrides` are `key=value`
    strings, or a dict with dotted keys. `out` is `runs/` and the config's name if left out.
    """
    from transformer.training import run

    settings = _settings(config, overrides)
    out = os.fspath(out or f"runs/{settings.name}")
    bundle = run.train(settings, out, lambda name: _parent(name, settings))
    return Model(bundle.params, bundle.config, bundle.tokenizer, bundle.usage, folders.locate(out))


def dry_run(config: Config = None, overrides: Overrides = ()) -> str:
    """What `train` would need: parameters, layout, steps, FLOPs and memory. It makes no model."""
    from transformer.training import run

    settings = _settings(config, overrides)
    return run.new_trainer(settings, lambda name: _parent(name, settings))[0].estimate()


def load(
    model: str | os.PathLike[str],
    *,
    checkpoint: str = "best",
    revision: str | None = None,
    **changes: Any,
) -> Model:
    """Opens a run folder, an exported folder or a Hugging Face model.

    `checkpoint="last"` takes a run's latest weights. `changes` sets `precision` or `kernel`, or
    hands back the objects of your own that the model was made with, such as `decoder_attention`.
    """
    if unknown := set(changes) - {*EXECUTION_KEYS, *OWN_KEYS}:
        raise UserError(
            f"load cannot set {min(unknown)}. It sets {', '.join(EXECUTION_KEYS + OWN_KEYS)}."
        )
    changes = loading.check({key: x for key, x in changes.items() if x is not None}, ModelConfig)
    hosts.join()
    folder = folders.locate(model)
    if not folders.is_run(folder):
        from transformer import hub

        if checkpoint != "best":
            raise UserError(f"{model} is not a run folder, so it has no other checkpoint.")
        bundle = hub.load(os.fspath(model), revision=revision, **changes)
        return Model(bundle.params, bundle.config, bundle.tokenizer, bundle.usage)

    from transformer.training.saved import open_run

    bundle = open_run(folder, checkpoint, **changes)
    return Model(bundle.params, bundle.config, bundle.tokenizer, bundle.usage, folder)


def _settings(config: Config, overrides: Overrides) -> loading.Settings:
    from transformer.training import plan

    settings = loading.read_settings(
        config, [overrides] if isinstance(overrides, str) else overrides
    )
    hosts.join(bool(plan.asked(settings, "parallel.detect_hosts")))
    return settings


def _parent(name: str, settings: loading.Settings) -> Model:
    asked = settings.user.get("model", {})
    return load(
        name, **{key: asked[key] for key in OWN_KEYS if not isinstance(asked.get(key, ""), str)}
    )
