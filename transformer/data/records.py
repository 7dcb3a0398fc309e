"""JSON Lines and Parquet, whose rows are records with named and perhaps nested values."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from transformer import limits
from transformer.data.columns import Wanted, locate
from transformer.data.examples import Example
from transformer.data.lines import clean, open_bytes, read_blocks, split_lines
from transformer.errors import UserError

PARQUET_BATCH_ROWS = 1024

Route = tuple[str, ...]
"""The keys that lead to a nested value."""


def read_json_lines(
    path: str, wanted: Wanted, encoding: str, strip: bool = True
) -> Iterator[Example]:
    """An example for each line that is not blank. A number is taken as it was typed."""
    as_typed = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    decode = json.loads if "messages" in wanted else as_typed.decode
    blocks = read_blocks(path, encoding, compose=False)
    routes: list[Route] = []
    for line, text in enumerate(itertools.chain.from_iterable(map(split_lines, blocks)), 1):
        if not text.strip():
            continue
        try:
            record = decode(text)
        except (ValueError, RecursionError) as error:
            raise _not_a_record(path, line, getattr(error, "msg", "it is too large")) from None
        if not isinstance(record, dict):
            raise _not_a_record(path, line, "it does not start with {")
        try:
            values = [_follow(record, route) for route in routes]
        except (KeyError, TypeError):
            values = []
        if not values:
            routes = find_routes(record, wanted, f"{path}, line {line:,},")
            values = [_follow(record, route) for route in routes]
        yield to_example(values, wanted, path, line, strip)


def read_parquet(path: str, wanted: Wanted, strip: bool = True) -> Iterator[Example]:
    """An example for each row. Only the wanted columns are read."""
    import pyarrow as arrow
    from pyarrow import parquet

    def outline(fields: Any) -> dict[str, Any]:
        return {f.name: outline(f.type) if arrow.types.is_struct(f.type) else None for f in fields}

    with open_bytes(path) as stream:
        try:
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            routes = find_routes(outline(file.schema_arrow), wanted, path)
            columns = list(dict.fromkeys(route[0] for route in routes))
            batches = file.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for row, record in enumerate(records, 1):
                values = [_follow(record, route) for route in routes]
                yield to_example(values, wanted, path, row, strip)
        except (arrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{path} is damaged or is not Parquet: {error}") from None


def find_routes(record: dict[str, Any], wanted: Wanted, place: str) -> list[Route]:
    """The way to each wanted value, in records that are shaped like this one."""
    routes = list(_routes(record, ()))
    return [routes[index] for index in locate(wanted, [".".join(r) for r in routes], place)]


def to_example(values: list[Any], wanted: Wanted, file: str, row: int, strip: bool) -> Example:
    """The example whose texts are these values, cleaned. A conversation becomes JSON."""
    if "messages" in wanted:
        if not isinstance(values[0], list):
            raise UserError(f"{file}, row {row:,}: `messages` must be a list of turns.")
        turns = list(map(_clean_turn, values[0]))
        return Example((json.dumps(turns, default=lambda _: None),), file, row)
    texts = []
    for name, value in zip(wanted.values(), values, strict=True):
        try:
            text = clean(value if isinstance(value, str) else _as_text(value))
            size = len(text.encode())
        except (TypeError, UnicodeError):
            raise UserError(f"{file}, row {row:,}: {name} is not text: {value!r:.60}") from None
        if size > limits.LINE_BYTES:
            raise UserError(
                f"{file}, row {row:,}, is longer than the limit of {limits.LINE_BYTES:,} bytes."
            )
        texts.append(text.strip() if strip else text)
    return Example(tuple(texts), file, row)


def _clean_turn(turn: Any) -> Any:
    has_text = isinstance(turn, dict) and isinstance(turn.get("content"), str)
    return turn | {"content": clean(turn["content"])} if has_text else turn


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError
    if isinstance(value, bytes):
        return value.decode()
    if value is None or value != value:  # NaN is how pandas marks a missing value.
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _routes(record: dict[str, Any], above: Route) -> Iterator[Route]:
    for name, value in record.items():
        if isinstance(value, dict) and len(above) < limits.CONFIG_DEPTH:
            yield from _routes(value, (*above, name))
        else:
            yield (*above, name)


def _follow(value: Any, route: Route) -> Any:
    for name in route:
        if value is None:
            break
        value = value[name]
    return value


def _not_a_record(path: str, line: int, reason: str) -> UserError:
    return UserError(
        f"{path}, line {line:,}, is not a JSON object ({reason}). "
        "JSON Lines has one whole {...} on each line, with no comma after it."
    )
