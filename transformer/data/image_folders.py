"""Folders with one subfolder of pictures for each class."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from transformer.data.examples import Example, Stream
from transformer.data.images import FORMATS
from transformer.data.lines import clean
from transformer.errors import UserError
from transformer.report import log

_ENDINGS = {ending for endings in FORMATS.values() for ending in endings}
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def find_images(folder: Path) -> list[Path]:
    """The pictures at any depth, in order of name. Other files are counted, unless hidden."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = filter(_is_visible, folders)
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            log.warning(f"{link} is a link to a folder, and is left out.")
        files += [Path(parent, name) for name in names if _is_visible(name)]
    if others := [path for path in files if not _is_image(path)]:
        log.warning(f"Files left out as no picture: {len(others):,}, such as {min(others)}.")
    return sorted(filter(_is_image, files))


def open_image_folders(folders: Sequence[str]) -> Stream:
    """An example of a path and a label for each picture. The label is its subfolder's name."""
    examples = [example for folder in folders for example in _examples(folder)]
    paths, labels = zip(*(example.values for example in examples), strict=True)
    return Stream(" and ".join(folders), lambda: examples, paths, labels)


def _examples(name: str) -> list[Example]:
    root = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on `~name`)
    is_folder = bool(name) and os.path.isdir(root)  # noqa: PTH112 (Path raises on a long name)
    entries = sorted(p for p in root.iterdir() if _is_visible(p.name)) if is_folder else []
    classes = {path: find_images(path) for path in entries if path.is_dir()}
    if not any(classes.values()):
        raise UserError(f"{name} is not a folder with one subfolder of images for each class.")
    for path, images in classes.items():
        if not images:
            log.warning(f"{path} holds no pictures, so it is no class.")
        elif _TRAINING_SPLIT.search(path.name) and all(image.parent != path for image in images):
            raise UserError(f"{name} holds splits, not classes. Name one of them, such as {path}.")
    if loose := [path for path in entries if _is_image(path) and path not in classes]:
        log.warning(f"Pictures left out for being in no class: {len(loose):,}, such as {loose[0]}.")
    return [
        Example((str(image), _label(path)), str(image), 1)
        for path, images in classes.items()
        for image in images
    ]


def _label(folder: Path) -> str:
    try:
        return clean(os.fsencode(folder.name).decode()).strip()
    except UnicodeError:
        raise UserError(f"The name of {str(folder)!r} is not UTF-8. Rename the folder.") from None


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS
