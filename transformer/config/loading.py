"""Settings from shipped configs, the user's YAML file and overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import inspect as types

from transformer import limits
from transformer.config.reference import key_table
from transformer.config.schema import all_keys, build, check, flatten, merge, to_settings
from transformer.config.syntax import dump_yaml, parse_value, parse_yaml
from transformer.errors import UserError, suggest

__all__ = [
    "Settings",
    "build",
    "dump_yaml",
    "flatten",
    "key_table",
    "merge",
    "parse_yaml",
    "read_settings",
    "shipped_names",
    "to_settings",
]

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
"""The folder of shipped configs: inside the package in a wheel, and beside it in a checkout."""

_PATH_KEYS = {"init_from", "train", "valid", "test", "tfds_dir", "path"}


@dataclass(frozen=True)
class Settings:
    """What was asked for, as nested dicts of checked values. Defaults are not filled in."""

    name: str
    """The shipped config's name, or the file's stem."""
    shipped: dict[str, Any]
    """What shipped configs say."""
    user: dict[str, Any]
    """What the user's own files and overrides say."""


def shipped_names() -> list[str]:
    """The names that stand for a config."""
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_settings(
    config: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> Settings:
    """Reads a YAML file, a shipped config (`demo` for None) or a mapping, and then overrides.

    Overrides are `key=value` strings, of which the last wins, or a mapping of Python values.
    """
    if isinstance(config, Mapping):
        own = dict(config)
        base = _read_base(own.pop("extends", None), Path(), ())
        settings = Settings(base.name, base.shipped, merge(base.user, check(own)))
    else:
        settings = _read_file(_find("demo" if config is None else config, Path()), ())
    layers = [overrides] if isinstance(overrides, Mapping) else map(_read_override, overrides)
    user = merge(settings.user, *map(check, layers))
    return Settings(settings.name, settings.shipped, _expand_home(user))


def _find(config: str | os.PathLike[str], folder: Path) -> Path:
    if config in shipped_names():
        return SHIPPED / f"{config}.yaml"
    path = folder / _expand(os.fspath(config))
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path raises on a long name)
        return path
    raise UserError(
        f"{config} is neither a config file nor the name of a shipped config. "
        + suggest(path.stem, shipped_names())
    )


def _read_base(name: Any, folder: Path, seen: tuple[Path, ...]) -> Settings:
    if name is None:
        return Settings("run", {}, {})
    if not isinstance(name, str | os.PathLike):
        raise UserError("`extends` takes one name or path.")
    return _read_file(_find(name, folder), seen)


def _read_file(path: Path, seen: tuple[Path, ...]) -> Settings:
    if path.resolve() in seen or len(seen) > limits.CONFIG_DEPTH:
        raise UserError(f"{path} extends itself, or more than {limits.CONFIG_DEPTH} other files.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the config as UTF-8.") from None
    values = parse_yaml(text, str(path), typed=False)
    base = _read_base(values.pop("extends", None), path.parent, (*seen, path.resolve()))
    try:
        own = check(values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if path.resolve().parent == SHIPPED:
        return Settings(path.stem, merge(base.shipped, own), base.user)
    return Settings(path.stem, base.shipped, merge(base.user, own))


def _read_override(override: str) -> dict[str, Any]:
    """The value stays as typed, unless it spells a null, list or mapping that its key takes."""
    dotted, equals, text = override.partition("=")
    if not equals:
        raise UserError(
            f"{override!r} is not key=value. Put no space around `=`, and quote a value that "
            "holds spaces. Two files are written data.train=[source,target]."
        )
    dotted = dotted.strip()
    key = next((key for name, _, key in all_keys() if name == dotted), None)
    value: Any = text
    if key and key.nullable and text in ("null", "None", ""):
        value = None
    elif key and key.section and text.startswith("{"):
        value = parse_value(text, dotted)
    elif key and key.takes(types.VarTupleType) and text.startswith("[") and text.endswith("]"):
        # Bare items are not YAML, in which `*.en` would be an alias.
        quoted = re.search(r"[\[,]\s*[\"']", text)
        value = parse_value(text, dotted) if quoted else [s.strip() for s in text[1:-1].split(",")]
    return {dotted: value}


def _expand_home(settings: dict[str, Any]) -> dict[str, Any]:
    expanded = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            expanded[name] = _expand_home(value)
        elif name in _PATH_KEYS and value is not None:
            expanded[name] = _expand(value) if isinstance(value, str) else (*map(_expand, value),)
    return expanded


_expand = os.path.expanduser
