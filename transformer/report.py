"""Notices and progress. Both go to standard error, which leaves standard output to results."""

import functools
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
_recordings: list[list[str]] = []


def once(notice: str) -> None:
    """Logs a notice the first time only. Code that is traced has to give its notices this way."""
    for notices in _recordings:
        if notice not in notices:
            notices.append(notice)
    _log_once(notice)


@functools.cache
def _log_once(notice: str) -> None:
    log.info(notice)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Yields a list that gets what `once` is given, for a process that will not trace the code."""
    notices: list[str] = []
    _recordings.append(notices)
    try:
        yield notices
    finally:
        _recordings[:] = [other for other in _recordings if other is not notices]


@contextmanager
def quiet() -> Iterator[None]:
    """Drops routine notices, for work whose account has been given before. A bar still shows."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    log.addFilter(is_warning)
    try:
        yield
    finally:
        log.removeFilter(is_warning)


@contextmanager
def progress(title: str, total: int | None, start: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, detail="")`: a bar on a terminal, or else a plain line now and then."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield _plain_lines(title, total)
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


def _plain_lines(title: str, total: int | None) -> Callable[..., None]:
    shown_at = time.monotonic()
    # The pace is taken from the first update on, because what comes before it is compilation.
    first: tuple[float, int] | None = None

    def update(done: int, detail: str = "") -> None:
        nonlocal shown_at, first
        now = time.monotonic()
        first = first or (now, done)
        if now - shown_at < PLAIN_LINE_SECONDS:
            return
        parts = [f"{title} {done:,}" + (f"/{total:,}" if total else ""), detail]
        seconds, made = now - first[0], done - first[1]
        if total and made and seconds >= PLAIN_LINE_SECONDS / 2:
            parts.append(f"{timedelta(seconds=round((total - done) * seconds / made))} left")
        log.info("  ".join(filter(None, parts)))
        shown_at = now

    return update
