"""The file of results, with an entry for each case."""

import json
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]


def read(path: Path) -> Results:
    """The results so far, if any."""
    return json.loads(path.read_text()) if path.exists() else {}


def store(path: Path, name: str, result: dict[str, Any]) -> Results:
    """Replaces one case's result, and returns them all. An interruption loses none."""
    results, partial = read(path) | {name: result}, path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)
    return results
