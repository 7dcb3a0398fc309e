"""Our side in Python: one process, which times a warm call for each line that it is sent."""

import functools
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from transformer.cli import process

from . import side
from .cases import BEAM, LENGTH_PENALTY, PAGE, PREFIX, WRITTEN, Case
from .side import Call

SEARCH: dict[str, Any] = {"beam": BEAM, "length_penalty": LENGTH_PENALTY, "prefix": PREFIX}


def with_model(case: Case, precision: str) -> Call:
    """A method of the loaded model."""
    import transformer

    model, lines = transformer.load(case.model, precision=precision), case.lines()
    greedy = {"temperature": 0, "max_new_tokens": case.options.get("new_tokens")}
    files = [case.path("input.txt"), case.path("references.txt")]

    def generate() -> list[dict[str, Any]]:
        return [{"text": x, "tokens": len(x.tokens)} for x in model.generate(lines, **greedy)]

    def chat() -> list[str]:
        conversation = model.chat(**greedy)
        return ["".join(conversation.stream(line)) for line in lines]

    def attention() -> dict[str, int]:
        found = model.attention(" ".join(lines))
        found.save(PAGE)
        return {"weights": found["encoder"].weights.size}

    def export() -> dict[str, int]:
        model.save(WRITTEN)
        return side.weights_written(WRITTEN)

    return {
        "demo": lambda: model.translate(lines),
        "translate": lambda: model.translate(lines, **SEARCH),
        "evaluate": lambda: model.evaluate(files, **SEARCH),
        "generate": generate,
        "chat": chat,
        "predict": lambda: [best.label for [best] in model.predict(lines)],
        "embed": lambda: model.embed(lines),
        "attention": attention,
        "export": export,
    }[case.feature]


def prepare(case: Case, precision: str) -> Call:
    """From two files to packed rows, each time with an empty cache."""
    from transformer.config import loading
    from transformer.data import corpus

    config = loading.build(json.loads(Path(case.path("config.yaml")).read_text()))
    caches = itertools.count()

    def call() -> dict[str, int]:
        os.environ["TRANSFORMER_CACHE"] = str(Path(f"cache-{next(caches)}").absolute())
        made = corpus.prepare(config.data, config.tokenizer, ("source", "target"))
        return {"tokens": int(sum(made.train.tokens)), "vocabulary": made.tokenizer.vocab_size}

    return call


def train(case: Case, precision: str) -> Call:
    """The trainer's steps alone. It leaves the same examples for the peer."""
    import workloads

    import transformer
    from transformer.config import loading
    from transformer.params import count
    from transformer.training import run

    from . import unpacking

    trainer = run.new_trainer(loading.read_settings(case.path("config.yaml")), transformer.load)[0]
    unpacking.write_for_peer(trainer, Path(case.path("batches.pickle")))
    steps = workloads.our_steps(trainer, most=1_000_000)
    parameters = count(trainer.abstract.params)
    return lambda: {"labels": steps(trainer.plan.steps)[0], "parameters": parameters}


def main(folder: str, precision: str) -> None:
    process.prepare()  # What is compiled here then serves the command line too.
    case = Case.read(folder)
    opener = {"prepare": prepare, "train": train}.get(case.feature, with_model)
    call = side.opened(functools.partial(opener, precision=precision), case)
    seconds, answers = side.timed(call)
    side.keep(answers)
    print(seconds, flush=True)
    for _ in sys.stdin:
        print(side.warm_seconds(call), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
