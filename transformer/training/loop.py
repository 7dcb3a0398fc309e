"""The training loop: step, log, validate, save."""

import collections
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import jax

from transformer import sharding
from transformer.config import TrainConfig
from transformer.errors import RunError, Stopped
from transformer.report import log, progress
from transformer.tasks.base import mean_loss
from transformer.training import costs, hosts
from transformer.training.checkpoints import Checkpoints, Progress, diverged, validated_weights
from transformer.training.metrics import MetricsLog
from transformer.training.step import TrainState
from transformer.training.trainer import Trainer

VALIDATIONS = 10
PROFILED_STEPS = 5


def lag() -> int:
    """Metrics are read this many steps late, so that an accelerator always has work queued.

    A CPU gains nothing from that, and would hold the working memory of every step in the queue.
    """
    return 0 if sharding.platform() == "cpu" else 2


def is_finished(train: TrainConfig, steps: int, so_far: Progress) -> bool:
    """Whether a run has made all its steps and validated the last, or has run out of patience."""
    complete = so_far.step >= steps and so_far.validated_step == so_far.step
    return complete or so_far.stale >= (train.patience or math.inf)


class Loop:
    """Trains from `so_far` to the end of the plan, and keeps `so_far` up to date."""

    def __init__(
        self, trainer: Trainer, checkpoints: Checkpoints, so_far: Progress, metrics: MetricsLog
    ) -> None:
        self.trainer, self.checkpoints = trainer, checkpoints
        self.so_far, self.metrics = so_far, metrics
        self.train, self.steps = trainer.config.train, trainer.plan.steps
        self.unread: collections.deque[tuple[int, Any]] = collections.deque()
        self.speed = _Speedometer(trainer.flops)
        self.status = ""

    def run(self, state: TrainState) -> None:
        """Consumes `state`. A save in progress is completed first, unless a host may be gone."""
        with hosts.stop_requests() as stop_requested:
            try:
                if self.trainer.config.init_from and self.so_far == Progress():
                    self._save(state, validating=True)
                state = self.trainer.step.spread(state)
                signal = self._train(state, stop_requested)
            except BaseException as error:
                if jax.process_count() == 1 or isinstance(error, RunError):
                    self.checkpoints.wait()
                raise
            self.checkpoints.wait()
        step = self.so_far.step
        if signal:
            raise Stopped(signal, f"Saved step {step:,}. Run the command again to resume.")
        if step < self.steps:
            stale = self.so_far.stale
            log.info(f"Stopped early: no better {self.train.best_by} in {stale} validations.")

    def _train(self, state: TrainState, stop_requested: Callable[[], int | None]) -> int | None:
        """Returns the signal that stopped it, if one did."""
        trainer, train, done = self.trainer, self.train, self.so_far.step
        validate_every = train.validate_every or math.ceil(self.steps / VALIDATIONS)
        coming = range(done + 1, self.steps + 1)
        profiled = (coming[2:] or coming)[:PROFILED_STEPS] if train.profile else range(0)
        feed = trainer.step.feed(
            trainer.plan.prepared.train, trainer.config, range(done, self.steps)
        )
        with (
            contextlib.closing(feed) as batches,
            contextlib.ExitStack() as trace,
            progress("Training", self.steps, done) as show,
        ):
            for step, batch in zip(coming, batches, strict=True):
                if step in profiled[:1]:
                    folder = self.checkpoints.folder.parent / "profile"
                    trace.enter_context(jax.profiler.trace(str(folder)))
                state, metrics = trainer.step(state, batch)
                self.unread.append((step, metrics))
                if step == coming[0] or step in profiled[-1:]:
                    self._read_metrics(leave=0)
                    if step in profiled[-1:]:
                        trace.close()
                    self.speed.pause(discard=True)

                self.checkpoints.is_saving()  # A failed save ends the run here.
                signal = stop_requested()
                validating = step % validate_every == 0 or step == self.steps
                saving = validating or signal or step % train.checkpoint_every == 0
                self._read_metrics(leave=0 if saving else lag())
                show(step, self.status)
                if saving:
                    self._save(trainer.step.collect(state), validating)
                if signal or (validating and is_finished(train, self.steps, self.so_far)):
                    break
        return signal

    def _save(self, state: TrainState, validating: bool) -> None:
        if validating:
            self._validate(state)
        self.metrics.flush()
        self.checkpoints.save(state, self.so_far)
        self.speed.pause()

    def _read_metrics(self, leave: int) -> None:
        so_far = self.so_far
        while len(self.unread) > leave:
            so_far.step, pending = self.unread.popleft()
            metrics = {name: float(x) for name, x in jax.device_get(pending).items()}
            if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
                raise diverged(so_far.step)
            so_far.loss_sum += metrics["loss"] * metrics["tokens"]
            so_far.loss_weight += metrics["tokens"]
            self.speed.count(metrics["tokens"])
            if so_far.step % self.train.log_every == 0 or so_far.step == self.steps:
                line = {
                    "loss": so_far.loss_sum / max(so_far.loss_weight, 1),
                    "learning_rate": self.trainer.learning_rate(so_far.step),
                    "gradient_norm": metrics["gradient_norm"],
                } | self.speed.read()
                self.metrics.write(so_far.step, line)
                so_far.loss_sum = so_far.loss_weight = 0.0
                self.status = f"loss {line['loss']:.3f}  {line['tokens_per_second']:,.0f} tokens/s"
                if "flop_utilisation" in line:
                    self.status += f"  MFU {100 * line['flop_utilisation']:.2g}%"

    def _validate(self, state: TrainState) -> None:
        trainer, so_far = self.trainer, self.so_far
        bundle, prepared = trainer.bundle(validated_weights(state)), trainer.plan.prepared
        scores = {"loss": mean_loss(bundle, prepared.valid, trainer.task.loss)}
        if not math.isfinite(scores["loss"]):
            raise diverged(so_far.step)
        scores |= prepared.score(bundle)
        self.metrics.write(so_far.step, {f"valid_{name}": x for name, x in scores.items()})

        score, sign = scores[self.train.best_by], -1 if self.train.best_by == "loss" else 1
        better = so_far.best_score is None or sign * score > sign * so_far.best_score
        # Accuracy on a few examples soon stops moving, while the weights go on improving.
        if better or (self.train.best_by == "accuracy" and score == so_far.best_score):
            so_far.best_step, so_far.best_score = so_far.step, score
        so_far.stale = 0 if better else so_far.stale + 1
        so_far.validated_step = so_far.step
        shown = ", ".join(f"{name} {x:.4f}" for name, x in scores.items())
        log.info(f"Step {so_far.step:,}: validation {shown}{' (best)' if better else ''}")


class _Speedometer:
    """Speed since the last reading, with compilation, validation and saving left out."""

    def __init__(self, step_flops: float) -> None:
        self.step_flops, self.peak = step_flops, costs.peak_flops()
        self.tokens = self.steps = self.seconds = 0.0
        self.since = time.perf_counter()

    def count(self, tokens: float) -> None:
        now = time.perf_counter()
        self.tokens, self.steps = self.tokens + tokens, self.steps + 1
        self.seconds, self.since = self.seconds + now - self.since, now

    def pause(self, discard: bool = False) -> None:
        """Leaves out the time since the last step, and with `discard` the steps so far too."""
        self.since = time.perf_counter()
        if discard:
            self.tokens = self.steps = self.seconds = 0.0

    def read(self) -> dict[str, float]:
        flops = self.step_flops * self.steps / self.seconds
        speeds = {"tokens_per_second": self.tokens / self.seconds, "flops_per_second": flops}
        self.tokens = self.steps = self.seconds = 0.0
        return speeds | ({"flop_utilisation": flops / self.peak} if self.peak else {})
