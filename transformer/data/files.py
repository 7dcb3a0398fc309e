"""The user's files as a source of examples. A file's name says what format it has."""

import dataclasses
import difflib
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformer.config import DataConfig
from transformer.data.columns import MissingColumn, matches, wanted_columns
from transformer.data.examples import Example, Stream, numbered, pieces, with_labels
from transformer.data.image_folders import open_image_folders
from transformer.data.lines import read_blocks, read_lines
from transformer.data.records import read_json_lines, read_parquet
from transformer.data.tables import find_layout, read_table
from transformer.errors import UserError

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
"""Any other ending is plain text."""

_UNREADABLE = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save the sheet as CSV in UTF-8."),
    **dict.fromkeys([".docx", ".pdf", ".rtf", ".tmx"], "Save its text as plain text in UTF-8."),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"], "Unpack it first."),
}

Reader = Callable[[], Iterator[Example]]


def open_files(
    files: str | Sequence[str],
    fields: tuple[str, ...],
    data: DataConfig,
    *,
    documents: bool = False,
) -> Stream:
    """The examples in a file, a pattern or a list of them, with one value for each of `fields`.

    A list of plain text files gives one field each, line by line. Other lists follow one another.
    Missing files, missing columns and unequal lengths are refused here, before any is used.

    Values are stripped, except with `documents`, where a plain file or a table's row is one
    document that keeps its spaces and line breaks.
    """
    given = [os.fspath(f) for f in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not given:
        raise UserError("The list of data files is empty.")
    if "image" in fields:
        return open_image_folders(given)
    groups = [find_files(pattern) for pattern in given]
    paths = list(itertools.chain.from_iterable(groups))
    all_plain = all(file_format(path) == "text" for path in paths)
    if all_plain and fields == ("source",) and len(groups) == 2:
        return open_files(given[0], fields, data)
    is_aligned = all_plain and len(groups) == len(fields) > 1
    if is_aligned:
        readers = [_aligned(sides, data.encoding) for sides in _pair_up(given, groups)]
    else:
        readers = [_reader_for_run(path, fields, data, documents) for path in paths]

    def read() -> Iterator[Example]:
        return with_labels(itertools.chain.from_iterable(each() for each in readers), fields)

    columns = fields if is_aligned else wanted_columns(fields, data)
    options = (columns, data.encoding, documents, [file_format(path) for path in paths])
    return Stream(" and ".join(given), read, paths, options)


def has_field(
    files: str | Sequence[str], field: str, beside: tuple[str, ...], data: DataConfig
) -> bool:
    """Whether the files hold an optional field: a column of its name, or one more aligned file."""
    paths = [find_files(pattern)[0] for pattern in ([files] if isinstance(files, str) else files)]
    kinds = [file_format(path) for path in paths]
    if not paths or (set(kinds) == {"text"} and not _has_tabs(paths[0], data.encoding)):
        return len(paths) == len(beside) + 1
    if kinds[0] in ("jsonl", "parquet"):
        try:
            _reader(paths[0], (field,), data, False)
        except MissingColumn:
            return False
        return True
    wanted = wanted_columns(beside, data)
    header = find_layout(paths[0], kinds[0] != "csv", wanted, data.encoding).header
    return bool(header and matches(field, [cell.strip().strip('"') for cell in header[1]]))


def find_files(pattern: str) -> list[str]:
    """The file of this name, or else those that match it as a pattern, in order of name."""
    path = os.path.expanduser(pattern)  # noqa: PTH111 (Path raises on `~name.txt`)
    if os.path.isfile(path):  # noqa: PTH113 (Path raises on a long name)
        return [path]
    if pattern and os.path.isdir(path):  # noqa: PTH112
        raise UserError(f"{pattern} is a folder. Name a file, or a pattern: {Path(path, '*.txt')}")
    if pattern == "-" or (pattern and os.path.exists(path)):  # noqa: PTH110
        raise UserError(f"{pattern} is a stream, and data is read twice. Save it to a file first.")
    if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):  # noqa: PTH207
        return found
    beside = glob.glob(str(Path(glob.escape(str(Path(path).parent)), "*")))  # noqa: PTH207
    names = {Path(other).name: other for other in beside[:10_000]}
    if "," in pattern or pattern.startswith("["):
        advice = " Two files are written [source,target], with brackets and no space."
    else:
        nearest = difflib.get_close_matches(Path(path).name, names, n=1, cutoff=0.8)
        advice = f" Did you mean {names[nearest[0]]}?" if nearest else ""
    raise UserError(f"There is no file {pattern!r}.{advice}")


def file_format(path: str) -> str:
    """`text`, or one of the values of `FORMATS`."""
    ending = Path(path.lower().removesuffix(".gz")).suffix
    if ending in _UNREADABLE:
        raise UserError(f"Cannot read {path}, which is a {ending} file. {_UNREADABLE[ending]}")
    return FORMATS.get(ending, "text")


def _reader_for_run(
    path: str, fields: tuple[str, ...], data: DataConfig, documents: bool
) -> Reader:
    """Beside a named set, `data.source` and `data.target` are languages, which a table may lack."""
    try:
        return _reader(path, fields, data, documents)
    except MissingColumn:
        if data.dataset is None or any(len(code or "") > 2 for code in (data.source, data.target)):
            raise
    return _reader(path, fields, dataclasses.replace(data, source=None, target=None), documents)


def _reader(path: str, fields: tuple[str, ...], data: DataConfig, documents: bool) -> Reader:
    kind, wanted, encoding = file_format(path), wanted_columns(fields, data), data.encoding
    if kind in ("jsonl", "parquet"):
        read: Reader = functools.partial(read_parquet, path, wanted, not documents)
        if kind == "jsonl":
            read = functools.partial(read_json_lines, path, wanted, encoding, not documents)
        next(read(), None)  # Missing columns show now.
        return read
    if "messages" in fields:
        raise UserError(f"Conversations are read from .jsonl or .parquet files, not from {path}.")
    if kind == "text" and len(fields) == 1:
        if documents:
            return lambda: pieces(read_blocks(path, encoding), path)
        return lambda: numbered(zip(map(str.strip, read_lines(path, encoding))), path)
    if kind == "text" and not _has_tabs(path, encoding):
        raise UserError(
            f"{path} is plain text, and each example needs {' and '.join(fields)}. Give one file "
            f"for each, as [{','.join(fields)}], or a table: .tsv, .csv, .jsonl or .parquet."
        )
    layout = find_layout(path, kind != "csv", wanted, encoding)
    return functools.partial(read_table, path, layout, encoding, not documents)


def _has_tabs(path: str, encoding: str) -> bool:
    """Whether most of its first lines do, as when a spreadsheet saves a table as `.txt`."""
    first = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), 20))
    return 2 * sum("\t" in line for line in first) > len(first)


def _pair_up(patterns: list[str], groups: list[list[str]]) -> list[tuple[str, ...]]:
    if len({len(group) for group in groups}) > 1:
        counts = [f"{p} matches {len(group)}" for p, group in zip(patterns, groups, strict=True)]
        raise UserError(f"Each side needs the same number of files, but {' and '.join(counts)}.")
    return list(zip(*groups, strict=True))


def _aligned(paths: tuple[str, ...], encoding: str) -> Reader:
    counts = [_count_lines(path, encoding) for path in paths]
    if len(set(counts)) > 1:
        sizes = [f"{path} has {n:,} lines" for path, n in zip(paths, counts, strict=True)]
        raise UserError(
            f"{' and '.join(sizes)}. Aligned files need the same number, with each line the "
            "partner of the same line in the other file."
        )

    def read() -> Iterator[Example]:
        sides = [map(str.strip, read_lines(path, encoding)) for path in paths]
        return numbered(itertools.islice(zip(*sides, strict=True), counts[0]), paths[0])

    return read


def _count_lines(path: str, encoding: str) -> int:
    """The number of the last line that is not blank."""
    seen = last = 0
    for block in read_blocks(path, encoding, compose=False):
        end = len(block.rstrip())
        breaks = block.count("\n", 0, end)
        if end:
            last = seen + breaks + 1
        seen += breaks + block.count("\n", end)
    return last
