"""`metrics.jsonl`, TensorBoard events and the loss curve."""

import contextlib
import importlib
import io
import json
import math
import struct
import sys
import time
from typing import Any

from etils import epath

from transformer.bundle import write_whole
from transformer.training import hosts
from transformer.training.folder import CURVE, in_bucket

METRICS = "metrics.jsonl"
UPLOAD_SECONDS = 30.0


def read_metrics(folder: Any) -> list[dict[str, Any]]:
    """The lines of a run's metrics. One that a kill cut short is left out."""
    path = folder / METRICS
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines


class MetricsLog:
    """Writes each line at once, on the first host. Earlier lines past `step` are dropped."""

    def __init__(self, folder: epath.Path, step: int | None) -> None:
        self.files: list[_Growing] = []
        if hosts.is_first():
            first = 0 if step is None else step + 1
            kept = b"".join(_json(line) for line in read_metrics(folder) if line["step"] < first)
            # A session's start makes TensorBoard drop what older files hold from this step on.
            opening = _event(file_version="brain.Event:2")
            opening += _event(step=first, session_log={"status": "START"})
            events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
            self.files = [_Growing(folder / METRICS, kept), _Growing(events, opening)]

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        if self.files:
            lines, events = self.files
            lines.add(_json({"step": step} | {k: x for k, x in values.items() if math.isfinite(x)}))
            scalars = [{"tag": name, "simple_value": x} for name, x in values.items()]
            events.add(_event(step=step, summary={"value": scalars}))

    def flush(self) -> None:
        """Uploads what a bucket does not have yet. Call it before a checkpoint."""
        for file in self.files:
            file.flush()


class _Growing:
    """A file to append to. A bucket's object can only be replaced, and not many times a second."""

    def __init__(self, path: epath.Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
        self.path, self.content, self.uploaded = path, bytearray(content), time.monotonic()

    def add(self, more: bytes) -> None:
        if in_bucket(self.path):
            self.content += more
            if time.monotonic() - self.uploaded > UPLOAD_SECONDS:
                self.flush()
        else:
            with self.path.open("ab") as file:
                file.write(more)

    def flush(self) -> None:
        if in_bucket(self.path):
            self.path.write_bytes(bytes(self.content))
            self.uploaded = time.monotonic()


def _json(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _event(**fields: Any) -> bytes:
    """One TFRecord. tensorboardX's own writer is a thread, whose death on a full disk hangs us."""
    _import_tensorboard()
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    size = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (size, event))


def _import_tensorboard() -> None:
    """Where PyTorch is installed, tensorboardX would import it: a second, for nothing of ours."""
    modules: dict[str, Any] = sys.modules
    if not {"torch", "tensorboardX"} & modules.keys():
        modules["torch"] = None
        try:
            importlib.import_module("tensorboardX")
        finally:
            del modules["torch"]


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
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    write_whole(folder / CURVE, picture.getvalue())
