"""The command line, called in this process."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

import pytest

from transformer import cli


class Ended(NamedTuple):
    status: int
    output: str
    errors: str


def command(*arguments, stdin=b""):
    """Runs `transformer ARGUMENTS`. An exception that would be a traceback is raised."""
    output, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "oe")
    with (
        mock.patch("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8")),
        mock.patch.dict("os.environ"),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main([str(argument) for argument in arguments])
    return Ended(ended.value.code or 0, *(x.buffer.getvalue().decode() for x in (output, errors)))
