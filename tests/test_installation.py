"""The package works away from the checkout. Its dependencies are those of the tests' own Python."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.runs import ROOT

pytestmark = pytest.mark.slow


def run(*arguments, **options):
    return subprocess.run(
        arguments, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the files that a build reads, as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("transformer", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for action in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        run(*git, *action)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_the_demo_and_translates(route, repository, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        [source] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, source)
    changes = {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    away = {"cwd": tmp_path, "env": os.environ | changes}
    imported = run(sys.executable, "-c", "import transformer; print(transformer.__file__)", **away)
    assert imported.startswith(str(site))

    run(site / "bin/transformer", "train", **away)
    assert json.loads((tmp_path / "runs/demo/scores.json").read_text())["exact_match"] >= 0.95
    english = "The black cats see a small house.\n"
    french = run(site / "bin/transformer", "translate", "runs/demo", input=english, **away)
    assert french == "Les chats noirs voient une petite maison.\n"
