"""Time and memory to prepare generated pairs, and the speed of batches from them. Prints JSON.

python benchmarks/preparation.py --pairs 450000 4500000

Memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import pairwise
from pathlib import Path

import numpy as np

from transformer.config.run import DataConfig, TokenizerConfig
from transformer.data.corpus import prepare
from transformer.data.order import batch_indices
from transformer.data.packing import Rows, offsets_of

WORDS = 100_000
LAST_STEP = 300_000


def write_pairs(folder: Path, pairs: int) -> tuple[str, str]:
    """Sentences of about 22 random words, with Zipf's frequencies and related lengths."""
    random = np.random.default_rng(0)
    source_words = 1 + random.gamma(3.0, 7.0, pairs)
    target_words = np.maximum(source_words * random.normal(1, 0.12, pairs), 1)
    cumulative = np.cumsum(1 / np.arange(1, WORDS + 1))
    for name, lengths, letters in (
        ("source.txt", source_words, list("etaoinshrdlucmfwypvbgk")),
        ("target.txt", target_words, list("enisratdhulcgmobwfkzäüß")),
    ):
        sizes = (2 + np.log(np.arange(1, WORDS + 1)) * 0.55).astype(int)
        words = np.array(["".join(random.choice(letters, size)) for size in sizes], object)
        with (folder / name).open("w", encoding="utf-8") as file:
            for first in range(0, pairs, 50_000):
                bounds = offsets_of(lengths[first : first + 50_000].astype(int)).tolist()
                ranks = np.searchsorted(cumulative, random.random(bounds[-1]) * cumulative[-1])
                text = words[ranks].tolist()
                file.writelines(" ".join(text[a:b]) + "\n" for a, b in pairwise(bounds))
    return str(folder / "source.txt"), str(folder / "target.txt")


def fetch(rows: Rows, batch_size: int, steps: range, seed: int) -> tuple[float, int]:
    """The seconds that these batches take, and the pairs in them."""
    began, pairs = time.perf_counter(), 0
    for step in steps:
        source, _ = rows.take(batch_indices(len(rows), batch_size, seed, step))
        pairs += int(source.segment_ids.max(axis=1).sum())
    return time.perf_counter() - began, pairs


def measure(files: tuple[str, str], cache: str, batch_size: int) -> dict[str, float]:
    os.environ["TRANSFORMER_CACHE"] = cache
    result = {}
    for name in ("preparation_seconds", "cached_preparation_seconds"):
        began = time.perf_counter()
        corpus = prepare(DataConfig(train=files), TokenizerConfig(), ("source", "target"))
        result[name] = time.perf_counter() - began
    rows = corpus.train
    seconds, pairs = fetch(rows, batch_size, range(2000), seed=0)
    # Each has a seed of its own, so that neither finds its epoch's order already made.
    first_seconds, _ = fetch(rows, batch_size, range(1), seed=1)
    last_seconds, _ = fetch(rows, batch_size, range(LAST_STEP - 1, LAST_STEP), seed=2)
    return result | {
        "batch_pairs_per_second": round(pairs / seconds),
        "first_step_seconds": first_seconds,
        "last_step_seconds": last_seconds,
        "vocab_size": corpus.tokenizer.vocab_size,
        "row_length": rows.length,
        "row_fill": sum(rows.tokens) / (2 * len(rows) * rows.length),
    }


def anonymous_bytes(process: int) -> int:
    """Resident memory other than mapped files."""
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.split("RssAnon:")[1].split()[0])


def run(pairs: int, batch_size: int) -> dict[str, float]:
    """Measures in a fresh process. Preparation starts threads but no other process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        files = write_pairs(Path(folder), pairs)
        process = pool.submit(os.getpid).result()
        job, peak = pool.submit(measure, files, folder, batch_size), 0
        while wait([job], timeout=0.02).not_done:
            peak = max(peak, anonymous_bytes(process))
        result = {name: round(value, 4) for name, value in job.result().items()}
        return {"pairs": pairs, "peak_anonymous_megabytes": round(peak / 1e6), **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--batch-size", type=int, default=32, help="rows in a batch")
    arguments = parser.parse_args()
    runs = [run(pairs, arguments.batch_size) for pairs in arguments.pairs]
    report = {"cores": os.cpu_count(), "batch_size": arguments.batch_size, "runs": runs}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
