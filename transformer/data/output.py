"""Output files that appear whole or not at all."""

import contextlib
import gzip
import io
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from transformer.errors import UserError


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str] | None, inputs: Sequence[str | None] = (), binary: bool = False
) -> Iterator[IO[Any]]:
    """Yields a file that takes the place of `path` once the block ends without an error.

    A path that cannot be written, or is one of `inputs`, is refused on entry. Text is UTF-8,
    gzipped if the name ends in `.gz`. None or "-" is standard output. A device or a pipe is
    written directly, and a symbolic link keeps pointing at the new content.
    """
    if path is None or str(path) in ("-", "/dev/stdout"):
        _refuse_inputs("Standard output", _status(sys.stdout), inputs)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout.buffer if binary else sys.stdout
        sys.stdout.flush()
        return

    given = Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises on `~name.txt`)
    status = _status(given)
    _refuse_inputs(str(path), status, inputs)
    if (status and stat.S_ISDIR(status.st_mode)) or str(path).endswith(os.sep):
        raise UserError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    is_descriptor = str(given).startswith(("/dev/fd/", "/dev/stderr", "/proc/"))
    if is_descriptor or (status and not stat.S_ISREG(status.st_mode)):
        with _open(given, "ab", given, binary) as file:
            yield file
        return

    target = Path(os.path.realpath(given))
    if status and not os.access(target, os.W_OK):
        raise UserError(f"Cannot write {path}: it is read-only.")
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    with contextlib.ExitStack() as cleanup:
        with _open(partial, "xb", given, binary) as file:
            cleanup.callback(partial.unlink, missing_ok=True)
            if status:
                shutil.copymode(target, partial)
            yield file
        with partial.open("ab") as written:
            os.fsync(written.fileno())
        partial.replace(target)


@contextlib.contextmanager
def _open(path: Path, mode: str, shown: Path, binary: bool) -> Iterator[IO[Any]]:
    with contextlib.ExitStack() as stack:
        try:
            file: Any = stack.enter_context(path.open(mode))
        except FileNotFoundError:
            raise UserError(f"Cannot write {shown}: there is no folder {path.parent}.") from None
        except OSError as error:
            raise UserError(f"Cannot write {shown}: {error.strerror}.") from None
        if binary:
            yield file
            return
        if shown.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile(shown.name, "wb", fileobj=file))
        yield stack.enter_context(io.TextIOWrapper(file, encoding="utf-8", newline="\n"))


def _status(file: Any) -> os.stat_result | None:
    try:
        return file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except (OSError, AttributeError):
        return None


def _refuse_inputs(name: str, status: os.stat_result | None, inputs: Sequence[str | None]) -> None:
    if status is None or not stat.S_ISREG(status.st_mode):
        return
    for path in inputs:
        is_stream = path is None or path == "-"
        other = _status(sys.stdin if is_stream else Path(os.path.expanduser(str(path))))  # noqa: PTH111
        if other and os.path.samestat(status, other):
            raise UserError(f"{name} is also an input. Write the output to another file.")
