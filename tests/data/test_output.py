import gzip
import io
import os
import stat
import sys

import pytest

from transformer.data.output import replacing
from transformer.errors import UserError


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    return path


def test_a_file_is_replaced_only_once_complete_and_keeps_its_mode(old):
    old.chmod(0o600)
    with replacing(str(old)) as file:
        print("né", file=file, flush=True)
        assert old.read_text() == "old"
    assert old.read_bytes() == "né\n".encode()
    assert stat.S_IMODE(old.stat().st_mode) == 0o600
    assert list(old.parent.iterdir()) == [old]


def test_an_interruption_leaves_the_old_file_and_nothing_else(old):
    with pytest.raises(KeyboardInterrupt), replacing(old) as file:
        file.write("half")
        raise KeyboardInterrupt
    assert old.read_text() == "old"
    assert list(old.parent.iterdir()) == [old]


def test_an_input_is_refused_under_any_name(old, monkeypatch):
    (old.parent / "soft").symlink_to(old)
    (old.parent / "hard").hardlink_to(old)
    with old.open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        for name in (str(old), str(old.parent / "soft"), str(old.parent / "hard"), None, "-"):
            with pytest.raises(UserError, match="also an input"), replacing(old, [name]):
                pytest.fail("work began")


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "is a folder"), ("absent/a", "no folder"), ("out.txt/a", "Not a directory")],
)
def test_a_path_that_cannot_be_written_is_refused_before_any_work(old, name, message):
    with pytest.raises(UserError, match=message), replacing(old.parent / name):
        pytest.fail("work began")


def test_a_link_stays_a_link(old):
    link = old.parent / "link"
    link.symlink_to(old)
    with replacing(link, binary=True) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert old.read_text() == "new"


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe, [str(pipe)]) as file:
            file.write("through")
        assert reader.read() == "through"
    assert pipe.is_fifo()


def test_a_name_that_ends_in_gz_is_gzipped(tmp_path):
    with replacing(tmp_path / "a.gz") as file:
        file.write("né\n")
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == "né\n".encode()


def test_standard_output_is_utf8_in_any_locale(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "ascii"))
    with replacing(None) as file:
        file.write("né")
    assert written.getvalue() == "né".encode()
