"""Input past a limit, and large input below it, in a process with little memory and time."""

import gzip
import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
from transformer.config import DataConfig
from transformer.config.loading import read_settings
from transformer.data.sources import open_files
from transformer.errors import UserError

with open("/proc/self/statm") as status:
    memory = int(status.read().split()[0]) * resource.getpagesize() + 96 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        if path.endswith(".yaml"):
            print(read_settings(path))
        else:
            files = [path, path] if ".txt" in path else path
            print(sum(1 for _ in open_files(files, ("source", "target"), DataConfig())), "pairs")
    except UserError as error:
        print(error)
"""


def gzipped(content, times):
    return gzip.compress(content) * times


@pytest.mark.skipif(sys.platform != "linux", reason="reads its own size from /proc")
def test_limits_hold_under_a_cap_on_memory_and_time(tmp_path):
    aliases = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))
    megabyte = b"x" * 2**20
    cases = {
        "large.txt.gz": (gzipped((b"x" * 1023 + b"\n") * 1024, 128), "131072 pairs"),
        "line.txt.gz": (gzipped(megabyte, 1024), "line 1, is longer than the limit"),
        "line.jsonl.gz": (gzipped(megabyte, 1024), "line 1, is longer than the limit"),
        "quote.csv.gz": (
            gzipped(b"source,target\n" + b"a,b\n" * 100 + b'"', 1)
            + gzipped(megabyte + b"\n", 1024),
            "line 102, has a quote that does not close",
        ),
        "accents.txt": (("a" + "\u0301\u0316" * 2**20).encode(), "accents on one letter"),
        "deep.jsonl": (b'{"source":' * 100_000, "is not a JSON object"),
        "large.yaml": (b"# " + megabyte, "more than the limit"),
        "many.yaml": (b"k: [" + b"a," * 500_000 + b"]", "more than the limit"),
        "deep.yaml": (b"k: " + b"[" * 500_000, "nests deeper"),
        "dotted.yaml": (b"? " + b"model." * 100_000 + b"\n: 1", "no key"),
        "aliases.yaml": (f"k0: &k0 x\n{aliases}".encode(), "more than the limit"),
        "cycle.yaml": (b"k: &k [*k]", "nests deeper"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", CAPPED, *(str(tmp_path / name) for name in cases)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line, (_, expected) in zip(result.stdout.splitlines(), cases.values(), strict=True):
        assert expected in line
