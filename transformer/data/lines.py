"""Bytes to lines of text. Only a line feed ends a line, so that aligned files stay aligned."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import select
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from typing import Any

from transformer import limits
from transformer.errors import UserError

BLOCK_BYTES = 2**18
HELD_CHARACTERS = 2**22
_MARK_RUN = 512
_CARRIAGE_RETURNS = re.compile(r"(?<!\r)\r+\n")
_LINE_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def clean(text: str) -> str:
    """`text` as it would be read from a file: NFC, with no byte-order mark and plain line ends."""
    return _compose(_tidy(text))


def one_line(text: str) -> str:
    """`text` with a space for anything that some program would take as a line break."""
    return _LINE_BREAKS.sub(" ", text)


def require_unicode(text: str, what: str) -> None:
    """Refuses the stray surrogates that bytes of another encoding leave in a string."""
    try:
        text.encode()
    except UnicodeError:
        raise UserError(f"{what} holds bytes that are not UTF-8 text.") from None


def read_lines(path: str | None, encoding: str = "utf-8") -> Iterator[str]:
    """Every line, blank ones too, cleaned and without its end. None or "-" is standard input."""
    return itertools.chain.from_iterable(map(split_lines, read_blocks(path, encoding)))


def read_available(path: str | None, encoding: str, most: int) -> Iterator[list[str]]:
    """The same lines in lists of up to `most`. It never waits for input while it holds a line."""
    with open_bytes(path) as stream:
        held: list[str] = []
        for block in _decode(stream, _name(path), encoding):
            held += split_lines(_compose(block, _name(path)))
            may_wait = _has_more(stream) and sum(map(len, held)) < HELD_CHARACTERS
            due = len(held) - len(held) % most if may_wait else len(held)
            yield from (held[start : start + most] for start in range(0, due, most))
            del held[:due]
        if held:
            yield held


def read_blocks(path: str | None, encoding: str, compose: bool = True) -> Iterator[str]:
    """The cleaned text in consecutive blocks of whole lines, with their ends.

    Tables are read without `compose`, because NFC turns a Greek question mark into a semicolon
    and joins an accent to the `n` of `\\n`.
    """
    with open_bytes(path) as stream:
        for block in filter(None, _decode(stream, _name(path), encoding)):
            yield _compose(block, _name(path)) if compose else block


def split_lines(block: str) -> list[str]:
    """The lines of a block, without their ends."""
    return block.removesuffix("\n").split("\n") if block else []


@contextlib.contextmanager
def open_bytes(path: str | None) -> Iterator[Any]:
    """A binary stream, unzipped if the name ends in `.gz`. A failure to read names the file."""
    try:
        if path is None or path == "-":
            yield sys.stdin.buffer
        else:
            opener: Any = gzip.open if str(path).lower().endswith(".gz") else open
            with opener(os.path.expanduser(path), "rb") as stream:  # noqa: PTH111
                yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged, cut short or not gzipped: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {_name(path)}: {error.strerror or error}.") from None


def _name(path: str | None) -> str:
    return "standard input" if path is None or path == "-" else str(path)


def _has_more(stream: Any) -> bool:
    try:
        return bool(select.select([stream], [], [], 0)[0])
    except io.UnsupportedOperation:  # It is in memory.
        return True


def _decode(stream: Any, name: str, encoding: str) -> Iterator[str]:
    """For each read of the stream, the lines that it completes, which may be none."""
    decoder = _decoder(encoding)
    unfinished: list[str] = []
    line, unfinished_bytes = 1, 0
    while True:
        data = stream.read1(BLOCK_BYTES)
        state = decoder.getstate()
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            decoder.setstate(state)
            raise _not_text(name, line + _lines_before_error(decoder, data), encoding) from error
        if line == 1 and not unfinished and "\0\0" in (text[0:4:2], text[1:4:2]):
            raise _not_text(name, 1, encoding)  # UTF-16 is often valid UTF-8, and full of zeros.
        if not data:
            break
        whole, line_feed, rest = text.rpartition("\n")
        unfinished_bytes += data.find(b"\n") if line_feed else len(data)
        if unfinished_bytes > limits.LINE_BYTES:
            raise UserError(
                f"{name}, line {line:,}, is longer than the limit of {limits.LINE_BYTES:,} bytes. "
                "Break it into lines."
            )
        if line_feed:
            block = "".join([*unfinished, whole, line_feed])
            line += whole.count("\n") + 1
            unfinished, unfinished_bytes = [rest], len(data) - data.rfind(b"\n") - 1
            yield _tidy(block)
        else:
            unfinished.append(rest)
            yield ""
    last = "".join([*unfinished, text])
    if line == 1 and last.count("\r") > 1:
        last = last.replace("\r", "\n")  # Excel for Mac writes files that have no LF at all.
    yield _tidy(last.rstrip("\r"))


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # It refuses codecs such as `zip` too.
    except (LookupError, ValueError):
        raise UserError(
            f"There is no encoding {encoding!r}. Common ones are utf-8, utf-16 and cp1252."
        ) from None
    return codecs.getincrementaldecoder(encoding)()


def _lines_before_error(decoder: codecs.IncrementalDecoder, data: bytes) -> int:
    lines = 0
    with contextlib.suppress(UnicodeError):
        for index in range(len(data)):
            lines += decoder.decode(data[index : index + 1]).count("\n")
    return lines


def _not_text(name: str, line: int, encoding: str) -> UserError:
    return UserError(
        f"{name}, line {line:,}, is not {encoding} text. Save it as UTF-8, or name its encoding "
        "(such as cp1252 or utf-16) with data.encoding or --encoding."
    )


def _tidy(text: str) -> str:
    text = text.replace("\ufeff", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
        if "\r\n" in text:
            text = _CARRIAGE_RETURNS.sub("\n", text)
    return text


def _compose(text: str, name: str = "The text") -> str:
    # Python sorts a run of accents in quadratic time.
    if len(text) > _MARK_RUN and not text.isascii():
        for start in range(0, len(text) - _MARK_RUN, _MARK_RUN):
            if _is_mark(text[start]) and all(map(_is_mark, text[start : start + _MARK_RUN])):
                raise UserError(f"{name} has over {_MARK_RUN} accents on one letter. Remove them.")
    return unicodedata.normalize("NFC", text)


def _is_mark(character: str) -> bool:
    return unicodedata.combining(unicodedata.normalize("NFD", character)[0]) > 0
