"""Where a model's files come from: a folder, or the Hugging Face Hub through its cache."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from transformer.data.locations import cache_dir
from transformer.errors import UserError

CONFIG = "config.json"
TIMEOUT_SECONDS = 10


class Source:
    """A model's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unchecked: list[str] = []
        """Files that count as absent only because the Hub could not be asked."""

    def find(self, name: str) -> Path | None:
        """The path of one of the model's files, if it has it."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"It refers to {name}, which is outside its folder.")
        return self.folder / name if (self.folder / name).is_file() else self._fetch(name)

    def has(self, name: str) -> bool:
        """Whether the model has this file, which is not fetched."""
        return (self.folder / name).is_file()

    def json(self, name: str, kind: Any = dict) -> Any:
        """A JSON file's content, which is empty if there is no such file."""
        path = self.find(name)
        try:
            # Python's parser, because Python wrote these files, with `Infinity` in some.
            content = msgspec.convert(json.loads(path.read_bytes()), kind) if path else kind()
        except (ValueError, msgspec.ValidationError) as error:
            raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error
        if "auto_map" in content:
            raise UserError(
                f"It needs code of its own (auto_map in {name}), and loading never runs code. "
                "Choose a model that needs none."
            )
        return content

    def _fetch(self, name: str) -> Path | None:
        return None


class HubSource(Source):
    """One commit of a repository. The Hub is asked only for what is not in the cache."""

    def __init__(self, repository: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self.repository, self.revision = repository, revision
        self._answer: list[str] | None = None
        self._failure: Exception | None = None
        cached = hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
        path = Path(cached) if isinstance(cached, str) else None
        # A branch that is named is followed to its newest commit.
        if path is None or revision not in (None, path.parent.name):
            names = self._ask(revision)
            if names is not None and CONFIG not in names:
                raise UserError(f"It has no {CONFIG}. Choose a model saved by transformers.")
            if names is not None:
                path = self._download(CONFIG, revision)
        if path is None:
            raise self._explain(self._failure)
        super().__init__(path.parent)

    def has(self, name: str) -> bool:
        return super().has(name) or name in (self._names or ())

    def _fetch(self, name: str) -> Path | None:
        if self._names is None:
            self.unchecked.append(name)
        if not self.has(name):
            return None
        if self._ask(self.folder.name) is None:
            raise self._explain(self._failure)
        return self._download(name, self.folder.name)

    @functools.cached_property
    def _names(self) -> list[str] | None:
        """The commit's files. The list is kept, since a cache cannot say what it was never sent."""
        try:
            return json.loads(_listing(self.folder.name).read_bytes())
        except (OSError, ValueError):
            return self._ask(self.folder.name)

    def _ask(self, revision: str | None) -> list[str] | None:
        """The files at a revision, or None. It fails at once, where a download retries for long."""
        import huggingface_hub as hub

        if self._answer is None and self._failure is None:
            try:
                info = hub.HfApi().model_info(
                    self.repository, revision=revision, timeout=TIMEOUT_SECONDS
                )
            except Exception as error:  # Its HTTP library, and so its errors, vary by release.
                self._failure = error
                return None
            self._answer = [file.rfilename for file in info.siblings or ()]
            with contextlib.suppress(OSError):
                _listing(str(info.sha)).parent.mkdir(parents=True, exist_ok=True)
                write_json(_listing(str(info.sha)), self._answer)
        return self._answer

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, name, revision=revision))
        except errors.GatedRepoError as error:
            raise self._explain(error) from error
        except Exception as error:
            raise UserError(f"Downloading {name} failed ({error}). Try again.") from error

    def _explain(self, error: Exception | None) -> UserError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return UserError(
                f"It is gated. Accept its terms at https://huggingface.co/{self.repository}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return UserError(f"It has no revision {self.revision}. Give a branch, tag or commit.")
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404):
            return UserError(
                "There is no such folder, and the Hugging Face Hub has no such model for you. "
                "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
            )
        return UserError(
            "It is not a folder or whole in the cache, and the Hugging Face Hub cannot be reached "
            f"({status or type(error).__name__}). Check the network and HF_HUB_OFFLINE, or "
            "download the model elsewhere and give its folder."
        )


def _listing(commit: str) -> Path:
    return cache_dir() / "hub" / f"{Path(commit).name}.json"


def open_source(name: str, revision: str | None) -> Source:
    """The folder of this name if there is one, and otherwise the Hub's `id` or `id@revision`."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path raises on `~name`)
    if os.path.isdir(path):  # noqa: PTH112 (Path raises on a long name)
        if revision is not None:
            raise UserError("It is a folder, and only a Hugging Face id takes a revision.")
        return Source(Path(path))
    if os.path.exists(path):  # noqa: PTH110
        raise UserError("It is a file. Give the folder that holds the model.")

    from huggingface_hub.utils import validate_repo_id

    repository, _, suffix = name.partition("@")
    if suffix and revision not in (None, suffix):
        raise UserError(f"Two revisions are given, {suffix} and {revision}. Give one.")
    missing = UserError("There is no such folder. A Hugging Face id looks like owner/model.")
    try:
        validate_repo_id(repository)
    except ValueError:
        raise missing from None
    if "/" in repository and Path(repository).parent.is_dir():
        raise missing
    return HubSource(repository, suffix or revision)


def write_json(path: Path, content: Any) -> None:
    """Writes a file for `Source.json` to read."""
    path.write_text(json.dumps(content, indent=2) + "\n")
