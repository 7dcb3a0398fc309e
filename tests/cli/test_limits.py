"""Commands at and past their limits, in one process with little memory and time.

`tests/data/test_input_limits.py` does the same for the readers of data and configs.
"""

import gzip
import json
import os
import struct
import subprocess
import sys
import zlib

import pytest

import transformer
from tests import runs, tiny
from tests.tasks.encoders import untrained
from transformer import limits

CAPPED = """
import json, resource, sys
from tests.commands import command

first, *others = json.loads(sys.argv[1])
command(*first)  # Libraries and threads take their memory before the cap is set.
with open("/proc/self/statm") as status:
    memory = int(status.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for arguments in others:
    print(json.dumps(command(*arguments)), flush=True)
"""


def empty_png(width, height):
    """Its header promises pixels that it does not hold."""
    chunks = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its own size from /proc")
def test_commands_keep_their_limits_under_a_cap_on_memory_and_time(run, untrained_models, tmp_path):
    tokenizer = untrained.tokenizer()
    sizes = {"vocab_size": tokenizer.vocab_size, "width": 80, "heads": 40, "decoder_layers": 4}
    config = tiny.config(family="decoder", max_length=2**14, **sizes)
    heads, page = tmp_path / "many heads", tmp_path / "page.html"
    transformer.Model(tiny.params(config), config, tokenizer).save(heads)
    gpt, vit, classifier = (untrained_models / name for name in ("gpt", "vit", "classifier"))

    def given(name, content):
        (tmp_path / name).write_bytes(content)
        return "--input", tmp_path / name

    short = given("short.txt", b"The dog sees a cat.\n")
    longest = given("longest.txt", b"the cat " * (limits.LINE_BYTES // 8) + b"\n")
    endless = given("endless.txt.gz", gzip.compress(b"x" * 2**20) * 4096)
    accents = given("accents.txt", ("a" + "\u0301\u0316" * 2**20).encode())
    cases = [
        (["translate", run, *short], 0, "Le chien"),
        (["translate", run, *short, "--beam", limits.BEAM_WIDTH], 0, "Le chien"),
        (["translate", run, *short, "--beam", limits.BEAM_WIDTH + 1], 2, "at most 128"),
        (["translate", run, *longest, "--truncate"], 0, "truncated: 1"),
        (["translate", run, *endless], 2, "longer than the limit of 16,777,216 bytes"),
        (["translate", run, *accents], 2, "accents on one letter"),
        (["predict", classifier, *longest], 2, "and the model takes 16"),
        (
            ["generate", gpt, "a", "--max-new-tokens", limits.NEW_TOKENS, "--stop", "a"],
            0,
            "Stopped",
        ),
        (["generate", gpt, "a", "--max-new-tokens", limits.NEW_TOKENS + 1], 2, "at most 131,072"),
        (["train", "demo", f"data.row_length={limits.ROW_LENGTH + 1}"], 2, "at most 131,072"),
        (["predict", vit, *given("wide.png", empty_png(10_000, 8_001))], 2, "80,000,000 pixels"),
        (["predict", vit, *given("vast.png", empty_png(10**6, 10**6))], 2, "80,000,000 pixels"),
        (["attention", heads, "a" * 16_000, "--output", page], 2, "limit is 200,000,000"),
        (["attention", heads, "a" * 320, "--output", page], 2, "at most 3 of the layers"),
        (
            ["attention", heads, "a", "--layers", "0,1,2,3", "--output", tmp_path / "figure.png"],
            2,
            "160 panels, and the limit is 144",
        ),
    ]
    lines = json.dumps([list(map(str, case[0])) for case in [cases[0], *cases]])
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, lines],
        capture_output=True,
        text=True,
        cwd=runs.ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for line, (_, expected_status, expected) in zip(result.stdout.splitlines(), cases, strict=True):
        status, output, errors = json.loads(line)
        assert status == expected_status, errors
        assert expected in output + errors
