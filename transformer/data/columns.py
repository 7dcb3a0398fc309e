"""Which column of a table holds each field."""

from collections.abc import Iterable, Sequence

from transformer.config import DataConfig
from transformer.data.lines import clean
from transformer.errors import UserError

Wanted = dict[str, str]
"""For each field, the name of its column."""


class MissingColumn(UserError):
    """A table has no column of the wanted name."""


def wanted_columns(fields: Sequence[str], data: DataConfig) -> Wanted:
    """A field's column has the field's own name, unless the config gives another."""
    return {field: getattr(data, field, None) or field for field in fields}


def fold(name: str) -> str:
    """A column's name, without the case and spacing that do not tell columns apart."""
    return " ".join(clean(name).replace("_", " ").casefold().split())


def matches(name: str, columns: Sequence[str]) -> list[int]:
    """The positions of the columns that `name` may mean. `en` may mean `translation.en`."""
    folded, goal = [fold(column) for column in columns], fold(name)
    whole = [index for index, column in enumerate(folded) if column == goal]
    return whole or [index for index, column in enumerate(folded) if column.endswith(f".{goal}")]


def locate(wanted: Wanted, columns: Sequence[str], place: str, advice: str = "") -> list[int]:
    """The position of each wanted column, or an error that lists the columns."""
    found = {field: matches(name, columns) for field, name in wanted.items()}
    if missing := [field for field in wanted if not found[field]]:
        keys = " and ".join(f"data.{field}" for field in missing if field != "messages")
        flags = " and ".join(f"--{field.replace('_', '-')}" for field in missing)
        remedy = f"Set {keys} to choose among them ({flags}, outside training)."
        raise MissingColumn(
            f"{place} has no column {' or '.join(repr(wanted[field]) for field in missing)}. "
            f"Its columns are {listing(columns)}. "
            + (remedy if keys else "Rename one of them.")
            + advice
        )
    for field, indices in found.items():
        if len(indices) > 1:
            raise UserError(
                f"{place} has {len(indices)} columns that could be {wanted[field]!r}: "
                f"{listing(columns[index] for index in indices)}. Rename all but one."
            )
    positions = [indices[0] for indices in found.values()]
    if len(set(positions)) < len(positions):
        keys = " and ".join(f"data.{field}" for field in wanted)
        raise UserError(f"{keys} must name different columns of {place}: {listing(columns)}.")
    return positions


def listing(columns: Iterable[str]) -> str:
    """The first of these names, short enough for a message."""
    names = [repr(name.strip()[:40]) for name in columns if name.strip()]
    return ", ".join(names[:20] + ["..."] * (len(names) > 20)) or "none"
