"""Call a function periodically while the calling thread is busy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from hvx.errors import translate_memory_errors


@contextmanager
def call_periodically(
    callback: Callable[[], object], delay_seconds: float, interval_seconds: float
) -> Iterator[None]:
    """Call `callback` on a thread after `delay_seconds`, and then every `interval_seconds`.

    No call is in progress or starts after the block has exited.
    """
    stopped = Event()

    def run_timer() -> None:
        timeout = delay_seconds
        while not stopped.wait(timeout):
            callback()
            timeout = interval_seconds

    thread = Thread(target=run_timer, name="hvx-progress", daemon=True)
    with translate_memory_errors("start a thread"):
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
