"""Progress reports: a bar if stderr is a terminal, and periodic log lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from hvx.jobs.console import record_counter
from hvx.jobs.periodic import call_periodically

_LOG_DELAY_SECONDS, _LOG_INTERVAL_SECONDS = 2, 10
_HEARTBEAT_DELAY_SECONDS = 5
_REFRESH_SECONDS = 1
_STATUS_INTERVAL_SECONDS = 5
_LOG_FORMAT = "{n_fmt}/{total_fmt} frames, {elapsed} elapsed, {remaining} left, {rate_noinv_fmt}"
_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| " + _LOG_FORMAT

log = logging.getLogger(__name__)


@contextmanager
def log_heartbeat() -> Iterator[None]:
    """Log the elapsed time after each interval in which hvx has logged nothing else.

    This covers the stages that have no `Progress`, such as imports and exports. On a terminal it
    logs nothing.
    """
    start_time, previous_count = time.monotonic(), record_counter.count

    def log_if_silent() -> None:
        nonlocal previous_count
        if record_counter.count == previous_count and not sys.stderr.isatty():
            log.info("running, %s elapsed", tqdm.format_interval(time.monotonic() - start_time))
        previous_count = record_counter.count

    with call_periodically(log_if_silent, _HEARTBEAT_DELAY_SECONDS, _LOG_INTERVAL_SECONDS):
        yield


@contextmanager
def open_status_line(show: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that reports the status of work whose total is unknown."""
    is_terminal, last_log_time = show and sys.stderr.isatty(), float("-inf")

    def report_status(text: str) -> None:
        nonlocal last_log_time
        if is_terminal:
            line.set_description_str(text)
        elif time.monotonic() - last_log_time >= _STATUS_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log.info("%s", text)

    with (
        tqdm(bar_format="{desc} [{elapsed}]", leave=False, disable=not is_terminal) as line,
        call_periodically(line.refresh, _REFRESH_SECONDS, _REFRESH_SECONDS),
    ):
        yield report_status


class Progress:
    """Reports on a timer until `close`, because model loading or one chunk can take minutes."""

    def __init__(self, name: str, initial: int, total: int | None, show: bool) -> None:
        self._name, self._count, self._total = name, initial, total
        self._kwargs = {"initial": initial, "unit": " frames"}
        self._start_time, self._exit_stack = time.monotonic(), ExitStack()
        self._bar = None
        if show and sys.stderr.isatty():
            self._bar = tqdm(None, name, total, leave=False, bar_format=_BAR_FORMAT, **self._kwargs)
            self._exit_stack.enter_context(self._bar)
            timer = call_periodically(self._bar.refresh, _REFRESH_SECONDS, _REFRESH_SECONDS)
        else:
            timer = call_periodically(self._log_counts, _LOG_DELAY_SECONDS, _LOG_INTERVAL_SECONDS)
        self._exit_stack.enter_context(timer)

    def add_frames(self, frame_count: int, total: int | None = None) -> None:
        """`total` updates the length of a recording, which grows."""
        self._count, self._total = self._count + frame_count, total or self._total
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.update(frame_count)

    def close(self) -> None:
        self._exit_stack.close()

    def _log_counts(self) -> None:
        counts = self._count, self._total, time.monotonic() - self._start_time
        text = tqdm.format_meter(*counts, bar_format=_LOG_FORMAT, **self._kwargs)
        log.info("%s: %s", self._name, text)
