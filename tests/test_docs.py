"""The examples of the README and the manual run as they stand.

A page's Python blocks and `transformer` commands run in order, in one namespace, in a folder of
stand-in files. Training is checked as written, and then runs on a tiny model for two steps.
"""

import dataclasses
import re
import shlex
import shutil
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import runs, stand_ins
from tests.commands import command
from transformer import api
from transformer.config import loading
from transformer.data.sources import DATASETS
from transformer.tasks.generation.drafts import Options
from transformer.training import plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

SKIPPED = (
    *("make ", "pytest ", "pip ", "python -m venv ", "tfds-env/"),  # Installation, and CI itself
    "python benchmarks/",
    *("sbatch ", "gcloud ", "JAX_COORDINATOR_ADDRESS="),  # Several machines
    "photos/",  # A listing of files
)
"""How the shell lines begin that CI cannot run. Any other must be a `transformer` command."""
HUB_MODEL = (
    r"(?:HuggingFaceTB|google|google-bert|google-t5|openai-community|sentence-transformers)/"
)
ONLY_CHECKED = rf"transformer train .*(?:wmt14|gpt2_124m|init_from={HUB_MODEL})"
"""Too large to train at any budget. The options and the config are checked, and no more."""

SHORT = {"train": {"steps": 2, "batch_size": 8}}
TINY = {
    "model": {"width": 16, "heads": 2, "mlp_width": 32, "encoder_layers": 1, "decoder_layers": 1}
}
NEW_TOKENS = 8
EARLIER_RUNS = ("runs/en-fr", "runs/older", "runs/my-run")


class Example(NamedTuple):
    language: str
    line: int
    text: str


def examples(page):
    """Each block of a page, but each line of a shell block."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        line = text.count("\n", 0, block.start(2))
        if block[1] in ("", "sh", "bash"):
            lines = block[2].replace("\\\n", " ").splitlines()
            yield from (Example("sh", line, x) for x in lines if x and not x.startswith(SKIPPED))
        else:
            yield Example(block[1], line, block[2])


def cases():
    """Each page's examples, with those that download a model apart."""
    for page in PAGES:
        groups = {"offline": [], "downloads": []}
        for example in examples(page):
            downloads = re.search(HUB_MODEL, example.text) and not re.match(
                ONLY_CHECKED, example.text
            )
            if example.language in ("python", "sh"):
                groups["downloads" if downloads else "offline"].append(example)
        for name, group in groups.items():
            marks = [pytest.mark.slow] + [pytest.mark.peers] * (name == "downloads")
            if group:
                yield pytest.param(page, group, marks=marks, id=f"{page.stem}-{name}")


@pytest.fixture
def reduced(monkeypatch):
    """Makes training tiny, generated texts short, and the published sets generated ones."""
    read, options = loading.read_settings, Options.of

    def tiny(*arguments):
        settings = read(*arguments)
        inherits = plan.provisional(settings).init_from
        user = loading.merge(settings.user, SHORT, {} if inherits else TINY)
        return dataclasses.replace(settings, user=user)

    def short(given, **defaults):
        return dataclasses.replace(options(given, **defaults), max_new_tokens=NEW_TOKENS)

    monkeypatch.setattr(loading, "read_settings", tiny)
    monkeypatch.setattr(Options, "of", short)
    for name in stand_ins.PUBLISHED:
        monkeypatch.setitem(DATASETS, name, stand_ins.named_set)


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    runs.train(folder / "run", runs.write_corpus(folder))
    return folder / "run"


def run_command(line):
    words, typed = shlex.split(line, comments=True), "Hello"
    if words[0] == "echo":
        _, typed, _, *words = words
    assert words[0] == "transformer", f"Neither run nor listed in SKIPPED: {line}"

    def check(config, overrides, out=None):
        return str(plan.provisional(loading.read_settings(config, overrides)))

    with runs.on_devices(1), pytest.MonkeyPatch.context() as patch:
        if re.match(ONLY_CHECKED, line):
            patch.setattr(api, "train", check)
            patch.setattr(api, "dry_run", check)
        ended = command(*words[1:], stdin=f"{typed}\n".encode())
    assert ended.status == 0, f"{line}\n{ended.errors}"
    if "--output" in words:
        assert Path(words[words.index("--output") + 1]).exists(), line
    elif words[1] != "train":
        assert ended.output, line


@pytest.mark.parametrize(("page", "group"), list(cases()))
def test_the_examples_run(page, group, reduced, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_ins.write_files(tmp_path)
    for example in examples(page):
        if named := re.match(r"# (\S+\.yaml)\n", example.text):
            Path(named[1]).write_text(example.text, encoding="utf-8")
    text = "\n".join(example.text for example in group)
    for name in EARLIER_RUNS:
        if name in text and f"--out {name}" not in text:
            shutil.copytree(request.getfixturevalue("earlier_run"), name)

    module = types.ModuleType("examples")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, line, source in group:
        if language == "sh":
            run_command(source)
            continue
        if "from flax import nnx" in source:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        # Blank lines in front make a traceback give the page's own line numbers.
        exec(compile("\n" * line + source, page, "exec"), vars(module))
