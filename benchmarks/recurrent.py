"""Recurrent networks against the Transformer, from English to French on Multi30k.

python benchmarks/recurrent.py --out runs/recurrent --jobs 5

Each model trains for three epochs, at the best of three learning rates by validation loss after
half an epoch. Writes results.md, results.json and bleu_by_length.png. The same command continues
after a stop.
"""

import argparse
import functools
import json
import logging
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformer.cli import process
from transformer.report import log

TRANSFORMER = {"width": 256, "encoder_layers": 3, "decoder_layers": 3, "mlp_width": 320}
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "rnn": ("RNN", "multi30k_rnn", {}),
    "lstm": ("LSTM", "multi30k_lstm", {}),
    "gru": ("GRU", "multi30k_gru", {}),
    "attention": ("LSTM with attention", "multi30k_lstm", {"recurrent_attention": "additive"}),
    "transformer": ("Transformer", "multi30k", TRANSFORMER),
}
"""Each model's title, shipped config, and changes to the architecture."""
RATES = (0.003, 0.01, 0.03)
"""Muon's peak rates. AdamW, which has the embeddings and the vectors, gets half."""
PROBE_EPOCHS, EPOCHS = 0.5, 3
LENGTH_GROUPS = 5
TIMED_STEPS = 30
TINY = {
    "data.dataset": "grammar",
    "data.row_length": 32,
    "model.width": 16,
    "model.encoder_layers": 1,
    "model.decoder_layers": 1,
    "train.batch_size": 64,
    "decode.beam": 2,
}


@dataclass(frozen=True)
class Contender:
    """One model of the comparison. JAX is imported in its methods, which run in workers."""

    name: str
    out: Path
    tiny: bool

    def settings(self, rate: float, epochs: float) -> tuple[str, dict[str, Any]]:
        _, config, model = MODELS[self.name]
        overrides = {
            "data.dataset": "multi30k",
            "data.target": "fr",
            "model.dropout": 0.1,
            "optimizer.muon_learning_rate": rate,
            "optimizer.learning_rate": rate / 2,
            "train.epochs": epochs,
            "train.consistency": 0,
            "train.average_fraction": 0,
            "train.validate_every": 10**9,
            "decode.bleu_tokenizer": "13a",
        } | {f"model.{key}": value for key, value in model.items()}
        return config, overrides | (TINY if self.tiny else {})

    def trainer(self, rate: float, epochs: float) -> Any:
        from transformer.config.loading import read_settings
        from transformer.training import plan
        from transformer.training.trainer import Trainer

        return Trainer(plan.begin(read_settings(*self.settings(rate, epochs)), None))

    def kept(self, stage: str, compute: Callable[[], Any]) -> Any:
        """A stage's result, from an earlier start of the script if that got so far."""
        path = self.out / f"{self.name}.{stage}.json"
        if not path.exists():
            began, partial = time.perf_counter(), path.with_suffix(".partial")
            partial.write_text(json.dumps(compute()))
            partial.replace(path)
            print(f"{self.name}: {stage} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
        return json.loads(path.read_text())

    def probe(self) -> list[float | None]:
        """The validation loss at each rate, or None where training diverged."""
        import jax
        import optax

        from transformer.tasks.base import mean_loss
        from transformer.training.step import update

        # An update is proportional to the rate. With that factor in the optimiser's state, one
        # compiled step serves all the rates.
        trainer = self.trainer(1.0, PROBE_EPOCHS)
        fresh, data = trainer.initial_state(), trainer.plan.prepared
        scaling, step = optax.inject_hyperparams(optax.scale), jax.jit(update)
        fresh = fresh.replace(optimizer=optax.chain(trainer.optimizer, scaling(1.0)))
        losses = []
        for rate in RATES:
            scale = jax.device_put(scaling(rate).init(None), trainer.placements.step)
            state = fresh.replace(optimizer_state=(fresh.optimizer_state, scale))
            for batch in trainer.step.feed(data.train, trainer.config, range(trainer.plan.steps)):
                state, _ = step(state, batch)
            losses.append(mean_loss(trainer.bundle(state.params), data.valid))
        return [loss if math.isfinite(loss) else None for loss in losses]

    def train(self, rate: float) -> dict[str, Any]:
        """Trains through the public interface, and scores the test set whole and by length."""
        import numpy as np

        import transformer
        from transformer.tasks.base import evaluation_examples
        from transformer.tasks.translation import FIELDS, scores
        from transformer.training.folder import read_config

        model = transformer.train(*self.settings(rate, EPOCHS), out=self.out / self.name)
        _, pairs = evaluation_examples(read_config(model.folder).data, FIELDS)
        sources, references = (list(side) for side in zip(*pairs, strict=True))
        outputs = model.translate(sources)
        words = np.array([len(source.split()) for source in sources])
        edges = np.quantile(words, np.arange(1, LENGTH_GROUPS) / LENGTH_GROUPS)
        groups = np.searchsorted(edges, words)
        by_length = []
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            found = scores.score([outputs[n] for n in rows], [references[n] for n in rows], "13a")
            span = [int(words[rows].min()), int(words[rows].max())]
            by_length.append({"words": span, "sentences": len(rows), "bleu": found["bleu"]})
        return scores.score(outputs, references, "13a") | {
            "parameters": transformer.count(model.params),
            "valid_loss": [x["valid_loss"] for x in model.metrics if "valid_loss" in x][-1],
            "by_length": by_length,
        }

    def speed(self, rate: float) -> dict[str, Any]:
        """Target tokens a second in the run's own step, which the compilation cache still holds."""
        import jax

        trainer = self.trainer(rate, EPOCHS)
        state, split = trainer.initial_state(), trainer.plan.prepared.train
        batches = list(trainer.step.feed(split, trainer.config, range(2 + TIMED_STEPS)))
        for batch in batches[:2]:
            state, _ = jax.block_until_ready(trainer.step(state, batch))
        counts, began = [], time.perf_counter()
        for batch in batches[2:]:
            state, metrics = trainer.step(state, batch)
            counts.append(metrics["tokens"])
        jax.block_until_ready(state)
        seconds = time.perf_counter() - began
        return {
            "tokens_per_second": sum(map(float, counts)) / seconds,
            "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
            "precision": trainer.model.precision,
        }


def learn(contender: Contender) -> dict[str, Any]:
    """Probes the rates, and trains at the best."""
    losses = dict(zip(RATES, contender.kept("probes", contender.probe), strict=True))
    rate = min((rate for rate in RATES if losses[rate] is not None), key=losses.__getitem__)
    scores = contender.kept("scores", functools.partial(contender.train, rate))
    return {"model": MODELS[contender.name][0], "probes": losses, "rate": rate} | scores


def measure(contender: Contender, rate: float) -> dict[str, Any]:
    return contender.kept("speed", functools.partial(contender.speed, rate))


def start_worker() -> None:
    process.keep_freed_memory()
    log.setLevel(logging.WARNING)


def table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Model | BLEU | Parameters | Training tokens a second | Learning rate |",
        "|---|--:|--:|--:|--:|",
    ]
    row = "| {model} | {bleu:.1f} | {parameters:,} | {tokens_per_second:,.0f} | {rate} |"
    lines += [row.format(**result) for result in results]
    footer = "Measured on {device}, in {precision}. BLEU is `{bleu_signature}`."
    return "\n".join([*lines, "", footer.format(**results[0]), ""])


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    names = ["{}–{}\n({})".format(*x["words"], x["sentences"]) for x in results[0]["by_length"]]
    for result, marker in zip(results, "v^sDo", strict=True):
        bleu = [group["bleu"] for group in result["by_length"]]
        axes.plot(names, bleu, marker=marker, label=result["model"])
    axes.set(xlabel="words in the source (test sentences)", ylabel="BLEU", ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(frameon=False, loc="outside right upper", reverse=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/recurrent"))
    parser.add_argument("--jobs", type=int, default=1, help="models to probe and train at once")
    parser.add_argument("--tiny", action="store_true", help="rehearse on generated sentences")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    out = options.out / "tiny" if options.tiny else options.out
    out.mkdir(parents=True, exist_ok=True)
    process.prepare()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.

    contenders = [Contender(name, out, options.tiny) for name in MODELS]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, start_worker) as pool:
        results = list(pool.map(learn, contenders))
        for contender, result in zip(contenders, results, strict=True):
            result |= pool.submit(measure, contender, result["rate"]).result()
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    (out / "results.md").write_text(table(results), encoding="utf-8")
    plot(results, out / "bleu_by_length.png")
    print(table(results))


if __name__ == "__main__":
    main()
