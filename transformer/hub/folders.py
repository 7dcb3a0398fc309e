"""Export folders, which appear whole and replace nothing but an earlier export."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from transformer.errors import UserError
from transformer.hub.weights import WEIGHTS, listed

_FILES_KEY = "exported_files"


def manifest(folder: Path) -> dict[str, str]:
    """Metadata for the weights, which are written last. By it we know the folder as our export."""
    return {_FILES_KEY: json.dumps(sorted({*_contents(folder), WEIGHTS}))}


@contextlib.contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block ends without error."""
    target = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (raises on `~x`)
    stem = f".{target.name[:40]}.{secrets.token_hex(4)}"
    partial, earlier = target.parent / f"{stem}.partial", target.parent / f"{stem}.earlier"
    try:
        _refuse_occupied(target)
        partial.mkdir(parents=True)
        yield partial
        _settle(partial)
        _refuse_occupied(target)
        if target.exists():
            shutil.copymode(target, partial)
            target.rename(earlier)
        try:
            partial.rename(target)
        except BaseException:
            if earlier.exists():
                earlier.rename(target)
            raise
        shutil.rmtree(earlier, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {folder}: {reason}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _settle(folder: Path) -> None:
    # Safetensors makes its file private, whatever the user's umask.
    (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _refuse_occupied(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Export into a new or empty folder.")
    if folder.is_mount() or folder == Path.cwd():
        raise UserError(f"An export cannot replace {folder} itself. Name a new folder inside it.")
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            exported = set(json.loads((file.metadata() or {}).get(_FILES_KEY, "[]")))
    except (SafetensorError, FileNotFoundError):
        exported = set()
    # The top level comes first, so that a large tree is refused without being walked.
    if (
        others := {path.name for path in folder.iterdir()} - exported
        or _contents(folder) - exported
    ):
        raise UserError(
            f"{folder} holds {listed(others)}, which no export wrote, so it is left as it is. "
            "Export into a new or empty folder."
        )
