"""The error for a user's mistake, and the help that goes with a misspelt name."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


class UserError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the remedy.

    The command line prints it with no traceback and exits with status 2.
    """


class RunError(RuntimeError):
    """A run that cannot go on, such as one that diverged. The command line exits with status 1."""


class Stopped(KeyboardInterrupt):
    """A run that saved and stopped on a signal. The command line exits with 128 plus its number."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def suggest(name: str, known: Iterable[str]) -> str:
    """One sentence that gives the nearest known name, or all of them if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def look_up(table: Mapping[str, Entry], choice: str | Entry, key: str) -> Entry:
    """The entry that `choice` names. A user's own object stands for itself."""
    if not isinstance(choice, str):
        return choice
    if choice not in table:
        raise UserError(f"{key} cannot be {choice!r}. {suggest(choice, table)}")
    return table[choice]


def is_out_of_memory(error: Exception) -> bool:
    """Whether XLA could not allocate. The type of its error depends on where that happened."""
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
