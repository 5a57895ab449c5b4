"""Tell a camera from a recording: a camera keeps its reader waiting, with nothing to compute."""

import time
from collections.abc import Iterator

# Share of a frame's time for which the whole process must be idle, for it to count as a wait.
_WAIT = 0.25
# Waits in a row that show a camera: from the start, and later, when a busy machine has had many
# more chances to look like one.
_AT_FIRST, _LATER = 3, 8


def paced[T](frames: Iterator[T], fps: float) -> Iterator[tuple[T, bool | None]]:
    """Yield each frame, and whether the source is real time. Once it is, it stays so.

    Answer at once while that is None. A reader that has fallen behind a camera never waits for it,
    so the first frames are the only sure chance to tell.
    """
    realtime, waits, first = None, 0, True
    idle = time.perf_counter() - time.process_time()
    for frame in frames:
        if not first and not realtime:
            waited = time.perf_counter() - time.process_time() - idle > _WAIT / fps
            waits = waits + 1 if waited else 0
            if waits == (_AT_FIRST if realtime is None else _LATER):
                realtime = True
            elif not waited:
                realtime = False
        yield frame, realtime
        first, idle = False, time.perf_counter() - time.process_time()
