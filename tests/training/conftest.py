import shutil

import pytest

from tests import runs


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The keys that name a tiny corpus."""
    return runs.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, data):
    """The folder of a finished tiny run, with dropout and averaging. Do not change it."""
    return runs.train(tmp_path_factory.mktemp("unbroken") / "run", data).folder


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of `unbroken`."""
    return shutil.copytree(unbroken, tmp_path / "finished")
