"""Where data is looked for, and where downloads and prepared data are kept."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`$TRANSFORMER_CACHE`, or else a folder in the user's own cache. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TRANSFORMER_CACHE") or Path(home, "transformer")).expanduser()


def data_dir() -> Path | None:
    """`$TRANSFORMER_DATA`, which holds the user's own copies of the named sets."""
    folder = os.environ.get("TRANSFORMER_DATA")
    return Path(folder).expanduser() if folder else None
