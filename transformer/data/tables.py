"""CSV and TSV, as spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformer import limits
from transformer.data.columns import Wanted, fold, listing, locate, matches
from transformer.data.examples import Example
from transformer.data.lines import clean, read_blocks, split_lines
from transformer.errors import UserError
from transformer.report import log

SEPARATORS = ",;\t|"
SAMPLE_LINES = 100
"""The header is looked for in this many lines."""
SAMPLE_LINE_CHARACTERS = 2**18

_USUAL_NAMES = {"source", "target", "text", "text pair", "label", "id"}
_WORD = re.compile(r"[^\W\d][\w-]*(\.\w+)*")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_CR_STAND_IN = "\ud800"
"""The csv module ends a row at a lone CR. No decoded text holds a surrogate."""

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


class Layout(NamedTuple):
    """Where a table's values are."""

    separator: str
    columns: list[int]
    width: int
    header: Row | None


def find_layout(path: str, is_tsv: bool, wanted: Wanted, encoding: str) -> Layout:
    """Finds the header and the separator. With no header, the first columns are used."""
    first = itertools.islice(_lines(path, encoding), SAMPLE_LINES)
    sample = [line[:SAMPLE_LINE_CHARACTERS] for line in first]
    separators = sorted(SEPARATORS, key=lambda mark: is_tsv and mark != "\t")
    readings = {mark: list(_rows(sample, mark, path, strict=False)) for mark in separators}
    for mark, rows in readings.items():
        for index, (line, cells) in enumerate(rows):
            names = [cell.strip().strip('"') for cell in cells]
            if _is_header(names, wanted):
                if index:
                    log.info(f"{path}: the header is on line {line}. What is above it is left out.")
                return Layout(mark, locate(wanted, names, path), _width(cells), (line, cells))
    if not readings[separators[0]]:
        raise UserError(f"{path} is empty.")
    mark = "\t" if is_tsv else _choose_separator(readings, path)
    return _without_header(mark, readings[mark], wanted, path)


def read_table(path: str, layout: Layout, encoding: str, strip: bool = True) -> Iterator[Example]:
    """An example for each row that is not empty. A missing cell is a blank value."""
    separator, columns, width, header = layout
    header_line, names = header or (0, [])
    all_quoted = bool(names) and names[columns[0]].startswith('"')
    for line, cells in _rows(_lines(path, encoding), separator, path, after=header_line):
        if cells == names:  # Files that were joined repeat their header.
            continue
        if len(cells) < width:
            if separator == "\t" and cells[-1].startswith('"') != cells[-1].endswith('"'):
                _refuse_broken_cell(cells[-1], path, line)
            cells += [""] * (width - len(cells))
        elif len(cells) > width and _width(cells) > width:
            remedy = "Remove the stray tab." if separator == "\t" else "Quote text that holds one."
            raise UserError(
                f"{path}, line {line:,}, has {_width(cells)} cells where the table has {width}. "
                f"They are separated by {separator!r}. {remedy}"
            )
        values = [cells[column] for column in columns]
        if separator == "\t":
            values = [_unquote(v, all_quoted) if v.startswith('"') else v for v in values]
        values = [clean(value.replace(_CR_STAND_IN, "\r")) for value in values]
        yield Example(tuple(map(str.strip, values) if strip else values), path, line)


def _lines(path: str, encoding: str) -> Iterator[str]:
    blocks = read_blocks(path, encoding, compose=False)
    return itertools.chain.from_iterable(map(split_lines, blocks))


def _rows(
    lines: Iterable[str], separator: str, path: str, strict: bool = True, after: int = 0
) -> Iterator[Row]:
    """The rows that are not empty. With tabs a line is always one row, whatever its quotes."""
    lines = itertools.islice(lines, after, None)
    if separator == "\t":
        for number, text in enumerate(lines, after + 1):
            if text.strip():
                yield number, text.split("\t")
        return
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
    ended = (text.replace("\r", _CR_STAND_IN) + "\n" for text in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=strict)
    number = after + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = after + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number:,}, has a quote that does not close at the end of its cell "
            f'({error}). In CSV, put "quotes" around such a cell and double those inside it.'
        ) from None


def _refuse_broken_cell(cell: str, path: str, line: int) -> None:
    if cell.count('"') % 2:
        raise UserError(
            f"{path}, line {line:,}, looks like part of a quoted cell that holds a line break. "
            "In TSV each line is one row. Save the table as CSV, or remove the line break."
        )


def _unquote(cell: str, all_quoted: bool) -> str:
    """In TSV a quote is text, unless the cell is plainly a spreadsheet's quoted form."""
    if (all_quoted or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell):
        return cell[1:-1].replace('""', '"')
    return cell


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _is_header(cells: list[str], wanted: Wanted) -> bool:
    by_number = all(name.isdecimal() for name in wanted.values())
    return not by_number and all(matches(name, cells) for name in wanted.values())


def _choose_separator(readings: dict[str, list[Row]], path: str) -> str:
    """The separator that splits the most rows into one and the same number of cells."""
    scores = {}
    for mark, rows in readings.items():
        widths = [len(cells) for _, cells in rows if len(cells) > 1]
        scores[mark] = max(map(widths.count, widths), default=0)
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if "\t" in best and scores["\t"]:
        return "\t"
    if len(best) > 1 and scores[best[0]]:
        raise UserError(
            f"The cells of {path} could be separated by {best[0]!r} or by {best[1]!r}. "
            "Give it a first line that names the columns."
        )
    return best[0]


def _without_header(separator: str, rows: list[Row], wanted: Wanted, path: str) -> Layout:
    widths = [len(cells) for _, cells in rows]
    usual = max(widths, key=widths.count)
    # A title may be padded with empty cells.
    start = next((n for n, (_, cells) in enumerate(rows) if _width(cells) >= min(usual, 2)), 0)
    first, *others = [cells for _, cells in rows[start:]]
    width = max(usual, _width(first)) if separator == "\t" else usual
    if all(name.isdecimal() for name in wanted.values()):
        numbers = [str(number + 1) for number in range(width)]
        return Layout(separator, locate(wanted, numbers, path), width, None)

    is_named = any(field != name for field, name in wanted.items())
    is_numbered = len(wanted) < width and all(
        row[0].strip().isdecimal() for row in others or [first]
    )
    if is_named or is_numbered or _looks_like_header(first, others):
        numbers = [f"data.{field}={number}" for number, field in enumerate(wanted, 1)]
        locate(wanted, first, path, f" If it has no header, give numbers: {' '.join(numbers)}.")
    if width < len(wanted):
        raise UserError(
            f"{path} needs the columns {listing(wanted)}, and has only {width} when split at "
            f"{separator!r}. A .tsv file is separated by tabs, and a .csv by commas or semicolons."
        )
    log.info(f"{path} has no header, so its first columns are taken as {' and '.join(wanted)}.")
    return Layout(separator, list(range(len(wanted))), width, None)


def _looks_like_header(first: list[str], others: list[list[str]]) -> bool:
    """A row that has one of the usual names, or only single words where most rows have more."""

    def only_words(cells: list[str]) -> bool:
        return all(_WORD.fullmatch(cell.strip()) for cell in cells if cell.strip())

    if _USUAL_NAMES.intersection(map(fold, first)):
        return True
    return only_words(first) and 2 * sum(map(only_words, others)) < len(others)
