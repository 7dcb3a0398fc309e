"""What an architecture states: tables of names and fields that serve both import and export."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from transformer import models
from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.hub.weights import Layout, Link, flatten

Settings = dict[str, Any]

TRANSPOSED = Layout(np.transpose, np.transpose)
"""PyTorch keeps a projection as `[outputs, inputs]`."""

ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
"""Their names and ours. An export uses the first of theirs."""

_TABLES = ("embedding", "positions", "token_types", "class_token")


class Field(NamedTuple):
    """Our name for a field of `config.json`, and its value when the file leaves it out."""

    ours: str
    default: Any


def usual_layout(config: ModelConfig, path: str) -> Layout:
    """Projections are transposed. Tables and vectors are not."""
    *_, part, leaf = path.split("/")
    return TRANSPOSED if leaf == "weight" and part not in _TABLES else Layout()


@dataclass(frozen=True)
class Architecture:
    """One `model_type` of Hugging Face's, in terms of our block."""

    title: str
    classes: Mapping[str, str]
    """Their model classes, each with our `head`. An export uses the first with its head."""
    fixed: Settings
    """Our fields that never vary."""
    fields: Mapping[str, Field]
    """Their fields that are ours under another name."""
    names: Mapping[str, str]
    """Our layers or single parameters, and theirs. `{n}` is a block's number, `{base}` the prefix.

    Layers with the same name of theirs share its tensors, in the order given here.
    """
    base: str = ""
    """The prefix of the body's tensors in a model that has a head."""
    placeholders: Callable[[ModelConfig], dict[str, str]] = lambda config: {}
    """Further parts of `names`, which depend on the config."""
    with_classifier: Settings = field(default_factory=dict)
    """Our fields that never vary in a classifier."""
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Their fields that we have no counterpart for, with the values that change nothing."""
    read: Callable[[Settings], Settings] = lambda settings: {}
    """Our fields that take more than renaming, from theirs."""
    write: Callable[[ModelConfig], Settings] = lambda config: {}
    """The way back."""
    layout: Callable[[ModelConfig, str], Layout] = usual_layout
    unused: str = "(?!)"
    """A pattern for tensors that no output of ours depends on, such as stored masks."""
    old_endings: Mapping[str, str] = field(default_factory=dict)
    """Endings of names in early checkpoints, and today's."""
    embedding_copies: tuple[str, ...] = ()
    """Further names of the embedding table."""
    untied_names: Mapping[str, str] = field(default_factory=dict)
    """Tensors that `transformers` reads under a second name when the output layer is untied."""
    tokens: Mapping[str, str] = field(default_factory=dict)
    """Their tokenizer's control tokens, when its config leaves them out."""

    def tensor_name(self, path: str, base: str, **parts: str) -> str:
        """Their name for one of our parameters."""
        entry, number = self._entry(path)
        ending = ".bias" if path.endswith("/bias") else ".weight"
        whole = entry.count("/") == path.count("/")
        return self.names[entry].format(n=number, base=base, **parts) + ("" if whole else ending)

    def links(self, config: ModelConfig, base: str) -> dict[str, Link]:
        """Each tensor of such a model, and the parameters that it holds."""
        order = list(self.names)
        held = defaultdict(list)
        for path in sorted(
            flatten(models.spec(config)), key=lambda p: order.index(self._entry(p)[0])
        ):
            held[self.tensor_name(path, base, **self.placeholders(config))].append(path)
        return {
            name: Link((*paths,), self.layout(config, paths[0])) for name, paths in held.items()
        }

    def _entry(self, path: str) -> tuple[str, str | None]:
        number = re.search(r"\d+", path)
        pattern = re.sub(r"\d+", "{n}", path)
        return pattern if pattern in self.names else pattern.rpartition("/")[0], number and number[
            0
        ]


def blocks(role: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """Entries of `Architecture.names` for the layers of each block of a stack."""
    return {f"{role}/layers/{{n}}/{ours}": f"{theirs}.{name}" for ours, name in names.items()}


def refuse(key: str, value: Any, allowed: Any) -> UserError:
    """The error for a setting whose effect we cannot reproduce."""
    choices = ", ".join(map(repr, allowed))
    return UserError(f"{key}={value!r} is not supported. Choose a model in which it is {choices}.")


def require(settings: Settings, supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuses by name any setting that is given and has none of its supported values."""
    for key, allowed in supported.items():
        if settings.get(key) is not None and settings[key] not in allowed:
            raise refuse(key, settings[key], allowed)


def our_activation(key: str, name: Any) -> str:
    """Our name for the activation in their field `key`."""
    if name not in list(ACTIVATIONS):
        raise refuse(key, name, ACTIVATIONS)
    return ACTIVATIONS[name]


def their_activation(name: str) -> str:
    """Their name for one of our activations."""
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == name)
