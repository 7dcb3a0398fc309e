"""`metrics.jsonl`, TensorBoard events and the loss curve."""

import contextlib
import json
import math
from typing import Any

from etils import epath

from transformer.bundle import write_whole
from transformer.training import hosts

METRICS = "metrics.jsonl"
CURVE = "loss.png"


def read_metrics(folder: Any) -> list[dict[str, Any]]:
    """The lines of a run's metrics. One that a kill cut short is left out."""
    path = folder / METRICS
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines


class MetricsLog(contextlib.AbstractContextManager):
    """Writes each line at once, on the first host. Earlier lines past `step` are dropped."""

    def __init__(self, folder: epath.Path, step: int | None) -> None:
        self.folder, self.events = folder, None
        if hosts.is_first():
            from tensorboardX import SummaryWriter

            self.lines = [x for x in read_metrics(folder) if step is not None and x["step"] <= step]
            self._rewrite()
            purge = 0 if step is None else step + 1
            self.events = SummaryWriter(
                str(folder / "tensorboard"), purge_step=purge, flush_secs=10
            )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        if self.events is None:
            return
        line = {"step": step} | {name: x for name, x in values.items() if math.isfinite(x)}
        self.lines.append(line)
        if "://" in str(self.folder):
            self._rewrite()  # A bucket's objects cannot be appended to.
        else:
            with (self.folder / METRICS).open("a") as file:
                file.write(json.dumps(line) + "\n")
        for name, value in values.items():
            self.events.add_scalar(name, value, step)

    def __exit__(self, *_: object) -> None:
        if self.events is not None:
            self.events.close()

    def _rewrite(self) -> None:
        write_whole(
            self.folder / METRICS, "".join(json.dumps(x) + "\n" for x in self.lines).encode()
        )


def draw_curve(folder: epath.Path) -> None:
    """Plots training and validation loss against the step."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    lines = read_metrics(folder)
    for name, label, style in (
        ("loss", "training (with dropout and smoothing)", "-"),
        ("valid_loss", "validation", "o-"),
    ):
        points = [line for line in lines if name in line]
        axes.plot([x["step"] for x in points], [x[name] for x in points], style, label=label, ms=4)
    axes.set(xlabel="step", ylabel="loss (nats)")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with (folder / CURVE).open("wb") as file:
        figure.savefig(file, format="png")
