import signal
import subprocess
import sys

import pytest

from transformer.data.cache import cached
from transformer.errors import UserError

BUILD = """
import os, signal, sys, time
from transformer.data.cache import cached

def build(folder):
    print("built", flush=True)
    (folder / sys.argv[1]).write_text("half")
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)
    (folder / sys.argv[1]).write_text("whole")

print((cached("entry", 1, build) / sys.argv[1]).read_text())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path))


def start(name):
    return subprocess.Popen([sys.executable, "-c", BUILD, name], stdout=subprocess.PIPE, text=True)


def test_two_processes_at_once_build_once_and_both_get_the_whole():
    processes = [start("result"), start("result")]
    said = [word for process in processes for word in process.communicate()[0].split()]
    assert sorted(said) == ["built", "whole", "whole"]


def test_nothing_of_a_killed_build_reaches_the_next():
    process = start("killed")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    folder = cached("entry", 1, lambda folder: (folder / "result").touch())
    assert [path.name for path in folder.iterdir()] == ["result"]


def test_an_interrupted_build_leaves_no_folder(tmp_path):
    def build(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("entry", 1, build)
    assert not [path for path in (tmp_path / "prepared").iterdir() if path.is_dir()]


def test_a_cache_that_cannot_be_made_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "file"))
    with pytest.raises(UserError, match="TRANSFORMER_CACHE"):
        cached("entry", 1, print)
