"""The training loop: step, log, validate, save."""

import collections
import contextlib
import math
import time
from typing import Any

import jax
from etils import epath

from transformer.config import TrainConfig
from transformer.errors import Stopped
from transformer.report import log, progress
from transformer.tasks.base import mean_loss
from transformer.training import costs, hosts
from transformer.training.checkpoints import Checkpoints, Progress, diverged, validated_weights
from transformer.training.metrics import MetricsLog
from transformer.training.step import TrainState
from transformer.training.trainer import Trainer

LAG = 2
"""Metrics are read this many steps late, so the devices always have work queued."""
VALIDATIONS = 10
PROFILED_STEPS = 5


def is_finished(train: TrainConfig, steps: int, so_far: Progress) -> bool:
    """Whether a run has made all its steps, or has run out of patience."""
    return so_far.step >= steps or so_far.stale >= (train.patience or math.inf)


class Loop:
    """Trains from `so_far` to the end of the plan, and keeps `so_far` up to date."""

    def __init__(
        self, trainer: Trainer, folder: epath.Path, so_far: Progress, metrics: MetricsLog
    ) -> None:
        self.trainer, self.folder, self.so_far, self.metrics = trainer, folder, so_far, metrics
        self.train, self.steps = trainer.config.train, trainer.plan.steps
        self.checkpoints = Checkpoints(folder)
        self.unread: collections.deque[tuple[int, Any]] = collections.deque()
        self.speed = _Speedometer(trainer.flops)
        self.status = ""

    def run(self, state: TrainState) -> None:
        """Consumes `state`. However it ends, a save in progress is completed first."""
        trainer, so_far, train = self.trainer, self.so_far, self.train
        validate_every = train.validate_every or math.ceil(self.steps / VALIDATIONS)
        first = so_far.step + 1
        profiled = range(first, self.steps + 1)[2:][:PROFILED_STEPS] or range(first, first + 1)
        batches = trainer.step.feed(
            trainer.plan.prepared.train, trainer.config, range(so_far.step, self.steps)
        )
        with contextlib.ExitStack() as stack:
            stop_requested = stack.enter_context(hosts.stop_requests())
            stack.callback(self.checkpoints.wait)
            trace = stack.enter_context(contextlib.ExitStack())
            show = stack.enter_context(progress("Training", self.steps, so_far.step))
            if trainer.config.init_from and so_far.validated_step is None and so_far.step == 0:
                self._validate(state)
                self.checkpoints.save(state, so_far)
            state = trainer.step.spread(state)

            for step, batch in enumerate(batches, first):
                if train.profile and step == profiled[0]:
                    trace.enter_context(jax.profiler.trace(str(self.folder / "profile")))
                state, metrics = trainer.step(state, batch)
                self.unread.append((step, metrics))
                if step == first or (train.profile and step == profiled[-1]):
                    self._read_metrics(leave=0)
                    trace.close()
                    self.speed.pause(discard=True)

                signal = stop_requested(step)
                validating = step % validate_every == 0 or step == self.steps
                saving = validating or signal or step % train.checkpoint_every == 0
                self._read_metrics(leave=0 if saving else LAG)
                show(step, self.status)
                if saving:
                    whole = trainer.step.collect(state)
                    if validating:
                        self._validate(whole)
                    self.checkpoints.save(whole, so_far)
                    self.speed.pause()
                if signal:
                    self.checkpoints.wait()
                    raise Stopped(signal, f"Saved step {step}. Run the command again to resume.")
                if validating and is_finished(train, self.steps, so_far):
                    break
        if so_far.step < self.steps:
            log.info(f"Stopped early: no better {train.best_by} in {so_far.stale} validations.")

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
                    self.status += f"  MFU {line['flop_utilisation']:.0%}"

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
        if better:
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
