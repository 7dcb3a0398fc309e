"""Notices and progress. Both go to standard error, which leaves standard output to results."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

PLAIN_LINE_SECONDS = 10.0


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar or a notebook replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("transformer")
"""Set its level to `logging.WARNING` to silence progress and routine notices."""
log.addHandler(_StandardError())
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def progress(title: str, total: int | None, start: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, detail="")`: a bar on a terminal, and a plain line now and then if not."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield _plain_lines(title, total, start)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, completed=start, detail="")
        yield lambda done, detail="": bar.update(task, completed=done, detail=detail)


def _plain_lines(title: str, total: int | None, start: int) -> Callable[..., None]:
    last_time, last_done = time.monotonic(), start

    def update(done: int, detail: str = "") -> None:
        nonlocal last_time, last_done
        now = time.monotonic()
        if now - last_time < PLAIN_LINE_SECONDS or done == last_done:
            return
        parts = [f"{title} {done:,}" + (f"/{total:,}" if total else ""), detail]
        if total:
            left = (total - done) * (now - last_time) / (done - last_done)
            parts.append(f"{timedelta(seconds=round(left))} left")
        log.info("  ".join(filter(None, parts)))
        last_time, last_done = now, done

    return update
