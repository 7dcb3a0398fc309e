"""A translator of a billion parameters, compiled for 64 simulated devices. Nothing is allocated.

Prints the compiler's estimate of each device's memory, and the bytes of each kind of collective
in one step. They come from the CPU compiler; an accelerator's fuses and combines differently.

    python benchmarks/billion.py [key=value ...] [--devices 64] [--largest 10]
"""

import argparse
import collections
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import workloads

from transformer.ops.losses import CHUNK_LOGITS
from transformer.params import count
from transformer.training import costs
from transformer.training.trainer import Trainer

BILLION = {
    "model.vocab_size": 32768,
    "model.width": 2048,
    "model.heads": 16,
    "model.mlp_width": 8192,
    "model.encoder_layers": 8,
    "model.decoder_layers": 8,
    "model.norm_position": "before",
    "model.precision": "bfloat16",
    "model.remat": True,
    "data.row_length": 512,
    "train.batch_size": 512,
    "parallel.fsdp": 64,
}
KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"


class Collective(NamedTuple):
    """One instruction of the compiled step."""

    kind: str
    shape: str
    size: int
    """Bytes of its result on one device."""
    times: int
    """In one step: more than once if it is inside a loop."""
    source: str


def collectives(program: str) -> Iterator[Collective]:
    """The collectives in the text of a compiled program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))

    def within(name: str, times: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if found := re.search(rf" = (.*?) ({KINDS})\(", line):
                arrays = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", found[1])
                size = sum(
                    int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
                    for bits, shape in arrays
                )
                source = re.search(r'op_name="(.*?)"', line)
                yield Collective(found[2], found[1][:60], size, times, source[1] if source else "")
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)", line):
                yield from within(callee, times * (int(trips[1]) if trips else 1))

    return within(re.findall(r"^ENTRY %(\S+)", program, re.M)[0], 1)


def measure(trainer: Trainer, largest: int = 0) -> dict[str, Any]:
    """Sizes are in MB for each device."""
    compiled = trainer.compile()
    totals: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    alike: collections.Counter = collections.Counter()
    for each in collectives(compiled.as_text()):
        totals[each.kind].update(calls=each.times, megabytes=each.times * each.size / 1e6)
        alike[each._replace(times=0)] += each.times
    ranked = sorted(alike.items(), key=lambda item: -item[0].size * item[1])[:largest]
    return {
        "parameters": count(trainer.abstract.params),
        "layout": dict(trainer.mesh.shape),
        "optimizer": trainer.config.optimizer.name,
        "flops": trainer.flops,
        "state": costs.bytes_on_a_device(trainer.abstract) / 1e6,
        "working": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        "collectives": dict(totals),
        "largest": [f"{n} x {c.size / 1e6:.1f} {c.kind} {c.shape} {c.source}" for c, n in ranked],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--largest", type=int, default=0, help="list this many collectives")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["gpu"]  # The loss is cut up as it would be on a GPU.
    overrides = BILLION | dict(override.split("=", 1) for override in options.overrides)
    trainer = workloads.trainer_for(workloads.workload("base", overrides))
    print(json.dumps(measure(trainer, options.largest), indent=2))


if __name__ == "__main__":
    main()
