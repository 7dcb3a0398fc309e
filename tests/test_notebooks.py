"""The notebooks run, and the committed ones are fit to be read without running them."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
REDUCED = {"DATASET": "grammar", "STEPS": 4, "WIDTH": 16, "LAYERS": 1, "NEW_TOKENS": 4}
"""What replaces the values in a notebook's cell with the tag `settings`."""


def cases():
    for path in NOTEBOOKS:
        downloads = "transformer.load(" in path.read_text(encoding="utf-8")
        marks = [pytest.mark.slow] + [pytest.mark.peers] * downloads
        yield pytest.param(path, marks=marks, id=path.stem)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def pictures(notebook):
    """How many pictures each cell shows."""
    return [
        sum("image/png" in output.get("data", {}) for output in cell["outputs"])
        for cell in code_cells(notebook)
    ]


@pytest.mark.parametrize("path", list(cases()))
def test_it_runs_at_reduced_size_and_draws_the_committed_pictures(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    # The kernel is to see one device, as on a laptop.
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    committed = pictures(notebook)
    for cell in notebook.cells:
        if "settings" in cell.metadata.get("tags", ()):
            names = re.findall(r"^(\w+) =", cell.source, re.MULTILINE)
            cell.source = "\n".join(f"{name} = {REDUCED[name]!r}" for name in names)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    assert pictures(notebook) == committed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_committed_one_is_small_and_shows_one_whole_run(path):
    assert path.stat().st_size < 1_000_000
    notebook = json.loads(path.read_bytes())
    cells = code_cells(notebook)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(pictures(notebook)) >= 2
    for output in (output for cell in cells for output in cell["outputs"]):
        assert output["output_type"] != "error"
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        assert not re.search(r"(?<![\w/<])/[\w.-]+/", text), "An output holds an absolute path."


def test_there_are_five():
    assert len(NOTEBOOKS) == 5
