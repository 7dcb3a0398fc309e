import gzip
import io
import os
import sys

import pytest

from transformer import limits
from transformer.data import lines
from transformer.data.lines import clean, one_line, read_available, read_lines
from transformer.errors import UserError

TEXT = "café\n\n  \nnaïve 😀\n"
LINES = ["café", "", "  ", "naïve 😀"]


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.txt"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("block_bytes", [1, 3, 2**18])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (TEXT[:-1], "utf-8"),
        ("\ufeff" + TEXT.replace("naïve", "\ufeffnaïve"), "utf-8"),
        (TEXT.replace("\n", "\r\n"), "utf-8"),
        (TEXT.replace("\n", "\r\r\n"), "utf-8"),
        (TEXT.replace("\n", "\r"), "utf-8"),
        (TEXT.replace("é", "e\u0301"), "utf-8"),
        (TEXT.replace("\n", "\r\n"), "utf-16"),
        (TEXT, "gb18030"),
    ],
)
def test_any_saved_form_gives_the_same_lines(save, monkeypatch, text, encoding, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    assert list(read_lines(save(text.encode(encoding)), encoding)) == LINES
    assert list(read_lines(save(gzip.compress(text.encode(encoding)), "a.GZ"), encoding)) == LINES


@pytest.mark.parametrize("mark", ["\r", "\u2028", "\u2029", "\x85", "\v", "\f", "\x1c"])
def test_only_a_line_feed_ends_a_line_and_output_never_gains_one(save, mark):
    assert list(read_lines(save(f"a{mark}b\nc\n".encode()))) == [f"a{mark}b", "c"]
    assert one_line(f"a{mark}b\r\nc\nd") == "a b c d"


def test_text_from_python_is_cleaned_like_a_file():
    assert clean("\ufeffe\u0301 ½\r\nx") == "é ½\nx"


@pytest.mark.parametrize(
    ("content", "encoding", "line"),
    [
        (b"one\ntwo\ncaf\xe9\n", "utf-8", "3"),
        (b"line\n" * 100_000 + b"\xff", "utf-8", "100,001"),
        (b"one\ncut \xc3", "utf-8", "2"),
        ("text\n".encode("utf-16"), "utf-8", "1"),
        ("text\n".encode("utf-16-le"), "utf-8", "1"),
        (b"no mark\n", "utf-16", "1"),
    ],
    ids=["latin", "late", "cut", "utf-16", "utf-16-le", "not-utf-16"],
)
def test_wrong_bytes_name_the_file_the_line_and_the_option(save, content, encoding, line):
    with pytest.raises(UserError, match=f"a.txt, line {line}, .*data.encoding or --encoding"):
        list(read_lines(save(content), encoding))


def test_unreadable_files_are_explained(save, tmp_path):
    for path, encoding, message in [
        (save(gzip.compress(b"text\n" * 99)[:-9], "cut.gz"), "utf-8", "cut.gz is damaged"),
        (save(b"text\n", "plain.gz"), "utf-8", "not gzipped"),
        (str(tmp_path / "absent"), "utf-8", "absent: No such file"),
        (str(tmp_path), "utf-8", "Is a directory"),
        (save(b""), "utf-9", "no encoding 'utf-9'"),
        (save(b""), "zip", "no encoding 'zip'"),
    ]:
        with pytest.raises(UserError, match=message):
            list(read_lines(path, encoding))


def test_a_line_may_reach_the_limit_and_not_pass_it(save):
    longest = b"x" * limits.LINE_BYTES
    assert list(map(len, read_lines(save(b"a\n" + longest + b"\nb")))) == [1, len(longest), 1]
    with pytest.raises(UserError, match="line 2, is longer than the limit"):
        list(read_lines(save(b"a\n" + longest + b"x\nb")))


@pytest.mark.parametrize("path", [None, "-"])
def test_standard_input_comes_in_full_chunks(monkeypatch, path):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode()), "ascii"))
    assert list(read_available(path, "utf-8", 3)) == [LINES[:3], LINES[3:]]


def test_long_lines_are_not_held_by_the_thousand(tmp_path):
    (tmp_path / "long.txt").write_text(("x" * 2**20 + "\n") * 9)
    assert list(map(len, read_available(str(tmp_path / "long.txt"), "utf-8", 4096))) == [4, 4, 1]


def test_a_line_arrives_while_its_pipe_stays_open(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        os.set_blocking(reading, False)  # So that a wrong wait fails the test instead of hanging.
        chunks = read_available(None, "utf-8", 64)
        os.write(writing, b"one\ntwo\ncaf\xc3")
        assert next(chunks) == ["one", "two"]
        os.write(writing, b"\xa9\nlast")
        assert next(chunks) == ["café"]
        os.close(writing)
        assert list(chunks) == [["last"]]
