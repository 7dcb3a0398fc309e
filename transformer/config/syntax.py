"""YAML as plain data, within limits. No tag is ever constructed, so no code can run."""

import re
from typing import Any

import msgspec
import yaml

from transformer import limits
from transformer.errors import UserError

_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_LITERAL = re.compile(r"(true|false|-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d{1,2})?)\Z", re.ASCII)
_VALUE_BYTES = 64
"""What one value counts for against the limit on size, beside its text."""


def parse_yaml(text: str, origin: str, typed: bool = True) -> dict[str, Any]:
    """The mapping in `text`. `origin` names it in messages.

    Numbers and booleans are spelt as in JSON, so `1e-3` is a number and `no` is text. Without
    `typed` they all stay text, for a caller that knows what each key takes.
    """
    value = parse_value(text, origin, typed)
    if not isinstance(value, dict | None):
        raise UserError(f"{origin} is not a config. Write lines of `key: value`.")
    return value or {}


def parse_value(text: str, origin: str, typed: bool = False) -> Any:
    """Like `parse_yaml`, for a value of any kind."""
    try:
        _Budget(origin).spend(0, len(text))
        root = _Composer(text, origin).get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        reason = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(
            f"{origin}, line {line}, is not valid YAML: {reason}. Indent with spaces, and put "
            "single quotes around text that holds `: ` or `\\` or starts with `*`."
        ) from None
    except (yaml.YAMLError, OverflowError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return None if root is None else _plain(root, _Budget(origin), typed, depth=0)


def dump_yaml(settings: dict[str, Any]) -> str:
    """YAML that reads back to equal values."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Budget:
    def __init__(self, origin: str) -> None:
        self.origin, self.left = origin, limits.CONFIG_BYTES

    def spend(self, depth: int, size: int) -> None:
        self.left -= size
        if depth > limits.CONFIG_DEPTH:
            raise UserError(f"{self.origin} nests deeper than the limit of {limits.CONFIG_DEPTH}.")
        if self.left < 0:
            raise UserError(
                f"{self.origin} holds more than the limit of {limits.CONFIG_BYTES:,} bytes or "
                f"{limits.CONFIG_BYTES // _VALUE_BYTES:,} values. Is it a config?"
            )


class _Composer(yaml.BaseLoader):
    """Stops as soon as a limit is passed, and not after the whole text is parsed."""

    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self.budget, self.depth = _Budget(origin), 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.budget.spend(self.depth, _VALUE_BYTES)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _plain(node: yaml.Node, budget: _Budget, typed: bool, depth: int) -> Any:
    """An alias is paid for each time that it is used."""
    budget.spend(depth, _VALUE_BYTES + len(node.value))
    place = f"{budget.origin}, line {node.start_mark.line + 1}"
    if node.tag not in _TAGS:
        raise UserError(f"{place}: a config holds plain values, so remove the tag {node.tag}.")
    if isinstance(node, yaml.ScalarNode):
        if not node.style and node.value in _NULLS:
            return None
        literal = typed and not node.style and _LITERAL.match(node.value)
        return msgspec.json.decode(node.value) if literal else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget, typed, depth + 1) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        place = f"{budget.origin}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}: a key must be a name.")
        if key.value in mapping:
            raise UserError(f"{place}: the key {key.value} is repeated. Keep one of them.")
        budget.spend(depth, len(key.value))
        mapping[key.value] = _plain(value, budget, typed, depth + 1)
    return mapping


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e-3` bare, and would write U+0085 where it reads back as a space.
        style = '"' if _LITERAL.match(text) or not text.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
