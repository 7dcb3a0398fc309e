"""Nested plain dicts of settings, checked against the config dataclasses and built into them."""

import contextlib
import dataclasses
import difflib
import functools
import os
import re
import reprlib
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
import yaml
from msgspec import inspect as types

from transformer.config.run import RunConfig
from transformer.errors import UserError, suggest

Config = TypeVar("Config")


@dataclasses.dataclass(frozen=True)
class Key:
    """One field of a config."""

    name: str
    hint: Any
    default: Any

    @functools.cached_property
    def options(self) -> tuple[types.Type, ...]:
        """The members of its type's union."""
        info = types.type_info(self.hint)
        return info.types if isinstance(info, types.UnionType) else (info,)

    @property
    def section(self) -> type | None:
        """The config that it holds, if it holds one."""
        return next((o.cls for o in self.options if isinstance(o, types.DataclassType)), None)

    @property
    def nullable(self) -> bool:
        """Whether it may be None."""
        return self.default is None or self.takes(types.NoneType)

    def takes(self, *kinds: type) -> bool:
        """Whether its type, or a member of its union, is one of these `msgspec.inspect` kinds."""
        return any(isinstance(option, kinds) for option in self.options)

    def describe(self) -> str:
        """What it takes, in words."""
        words = [_describe(o) for o in self.options if not isinstance(o, types.NoneType)]
        return " or ".join(words + ["null"] * self.nullable)


@functools.cache
def keys_of(kind: type) -> dict[str, Key]:
    """The fields of a config class, by name."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {f.name: Key(f.name, hints[f.name], f.default) for f in dataclasses.fields(kind)}


def all_keys(kind: type = RunConfig, prefix: str = "") -> Iterator[tuple[str, type, Key]]:
    """Each key at or below `kind`: its dotted name, the class that declares it, and the key."""
    for name, key in keys_of(kind).items():
        yield prefix + name, kind, key
        if key.section:
            yield from all_keys(key.section, f"{prefix}{name}.")


def check(settings: Mapping[str, Any], kind: type = RunConfig) -> dict[str, Any]:
    """`settings` as nested dicts, with each value converted to its field's type.

    Keys may be dotted. Each is checked alone, so the result may be one layer of many.
    """
    prefix = next((f"{name}." for name, _, key in all_keys() if key.section is kind), "")
    checked: dict[str, Any] = {}
    for dotted, value in settings.items():
        name, dot, rest = str(dotted).partition(".")
        key = keys_of(kind).get(name)
        if key is None or (dot and not key.section):
            raise _unknown(prefix + str(dotted), kind, prefix)
        layer = {name: _convert({rest: value} if dot else value, key, prefix + name)}
        if repeated := flatten(layer).keys() & flatten(checked).keys():
            raise UserError(f"The key {prefix}{min(repeated)} is repeated. Keep one of them.")
        checked = merge(checked, layer)
    return checked


def build(settings: Mapping[str, Any], kind: type[Config] = RunConfig) -> Config:  # type: ignore[assignment]
    """The config that `settings` describe, with defaults for the rest and its fields in accord."""
    values = check(settings, kind)
    for name, key in keys_of(kind).items():  # type: ignore[arg-type]
        if key.section and values.get(name) is not None:
            values[name] = build(values[name], key.section)
    return kind(**values)


def to_settings(config: Any) -> dict[str, Any]:
    """A config as JSON-safe dicts. A user's object becomes its name, which is never imported."""
    settings: dict[str, Any] = {}
    for name, key in keys_of(type(config)).items():  # type: ignore[arg-type]
        value = getattr(config, name)
        if key.section and value is not None:
            settings[name] = to_settings(value)
        elif key.hint is Any and not isinstance(value, str | None):
            settings[name] = _name_of(value)
        else:
            settings[name] = msgspec.json.decode(msgspec.json.encode(value, enc_hook=_builtin))
    return settings


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """A deep merge in which later layers win. It shares no dict with them."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                below = merged.get(name)
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[name] = value
    return merged


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{rest}": leaf for rest, leaf in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def _convert(value: Any, key: Key, dotted: str) -> Any:
    if value is None and key.nullable:
        return None
    if key.section:
        if isinstance(value, key.section):
            value = {name: getattr(value, name) for name in keys_of(key.section)}
        if isinstance(value, Mapping | None):
            return check(value or {}, key.section)
    elif key.hint is Any:
        if not isinstance(value, dict | list | int | float | None):
            return value
    else:
        with contextlib.suppress(ValueError, OverflowError, msgspec.ValidationError):
            return msgspec.convert(_read_text(_builtin(value), key), key.hint, strict=False)
    raise _wrong(value, key, dotted)


def _builtin(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_text(value: Any, key: Key) -> Any:
    """Spellings that people use and msgspec lacks: `yes`, `.5` and `10_000`."""
    if not isinstance(value, str):
        return value
    if key.takes(types.BoolType):
        return yaml.SafeLoader.bool_values.get(value.lower(), value)
    if key.takes(types.IntType, types.FloatType):
        return int(value) if value.isdecimal() else float(value)
    return value


def _wrong(value: Any, key: Key, dotted: str) -> UserError:
    shown = "null" if value is None else reprlib.repr(value)
    message = f"{dotted} cannot be {shown}. It takes {key.describe()}."
    choices = [str(v) for o in key.options if isinstance(o, types.LiteralType) for v in o.values]
    if isinstance(value, str):
        for nearest in difflib.get_close_matches(value[:100].lower(), choices, n=1):
            message += f" Did you mean {nearest}?"
    return UserError(message)


def _unknown(dotted: str, kind: type, prefix: str) -> UserError:
    dotted = dotted[:100]
    names = [name for name, _, _ in all_keys()]
    last = dotted.rpartition(".")[2].lower().replace("-", "_")
    if elsewhere := [name for name in names if name.rpartition(".")[2] == last]:
        advice = f"Did you mean {' or '.join(elsewhere)}?"
    else:
        here = [prefix + name for name in keys_of(kind)]
        # Last parts are compared, because a shared section name makes any two keys look alike.
        by_last = {name.rpartition(".")[2]: name for name in names + here}
        section, dot, _ = dotted.removeprefix(prefix).partition(".")
        if nearest := difflib.get_close_matches(last, by_last, n=1, cutoff=0.7):
            advice = f"Did you mean {by_last[nearest[0]]}?"
        else:
            advice = suggest(section if dot else last, keys_of(kind))
    return UserError(f"There is no key {dotted}. {advice}")


def _describe(option: types.Type) -> str:
    if isinstance(option, types.IntType | types.FloatType):
        words = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
        bounds = [
            f"{word} {bound:,.10g}"
            for name, word in words.items()
            if (bound := getattr(option, name)) is not None
        ]
        noun = "a whole number" if isinstance(option, types.IntType) else "a number"
        return f"{noun} ({', '.join(bounds)})" if bounds else noun
    if isinstance(option, types.LiteralType):
        return "one of " + ", ".join(map(str, option.values))
    if isinstance(option, types.DataclassType):
        return f"keys of its own, such as {option.fields[0].name}"
    return {
        types.AnyType: "a name",
        types.BoolType: "true or false",
        types.StrType: "text",
        types.VarTupleType: "a list",
    }[type(option)]


def _name_of(value: Any) -> str:
    """The same in every process, so a function inside a dataclass is given without its address."""
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if dataclasses.is_dataclass(value):
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return type(value).__name__
