"""How fast each format is read, and whether ten times the input takes about ten times as long.

python benchmarks/reading.py
"""

import csv
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow
from pyarrow import parquet

from transformer.config import DataConfig
from transformer.data.sources import open_files, open_split

FIELDS = ("source", "target")


def write(kind: str, rows: Sequence[tuple[str, ...]], folder: Path) -> list[str]:
    """Saves the rows in one format, and gives the files."""
    if kind == "aligned":
        for side, name in enumerate(FIELDS):
            (folder / name).write_text("".join(row[side] + "\n" for row in rows), "utf-8")
        return [str(folder / name) for name in FIELDS]
    path = folder / f"pairs.{kind}"
    records = (dict(zip(FIELDS, row, strict=True)) for row in rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        if kind == "tsv":
            file.writelines("\t".join(row) + "\n" for row in [FIELDS, *rows])
        elif kind == "csv":
            csv.writer(file).writerows([FIELDS, *rows])
        elif kind == "jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    return [str(path)]


def seconds(files: list[str], count: int) -> float:
    """The least processor time, of three tries, to open, check and read the files."""
    times = []
    for _ in range(3):
        start = time.process_time()
        assert sum(1 for _ in open_files(files, FIELDS, DataConfig())) == count
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    source = open_split(DataConfig(dataset="multi30k"), "train", FIELDS) or ()
    pairs = [example.values for example in source if "\t" not in "".join(example.values)]
    print("| Format | Pairs a second | Time for ten times the input |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("aligned", "tsv", "csv", "jsonl", "parquet"):
            small, large = (
                seconds(write(kind, pairs * n, Path(folder)), len(pairs) * n) for n in (1, 10)
            )
            print(f"| {kind} | {round(10 * len(pairs) / large, -4):,.0f} | {large / small:.1f}× |")
