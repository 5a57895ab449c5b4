"""How much a frame may cost in real time, so that a slow machine or a crowd builds up no lag."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# In frames' times: hvx's share of each, the rest being the caller's, and the latest good answer.
_SHARE, _LATEST = 0.85, 1.35
# A second step costs less than the first, which comes with composing.
_TWO_STEPS = 1.6
_MOST_SKIPS = 4


class Budget:
    def __init__(self, fps: float) -> None:
        self._fps, self._late, self._cost, self._skips = fps, 0.0, 0.0, 0

    @contextmanager
    def frame(self) -> Iterator[int]:
        """Time a frame's work, and give the steps in which it may carry masks: 0, 1 or 2."""
        room = _LATEST - self._late
        skips = self._late > 0 and self._cost > room and self._skips < _MOST_SKIPS
        start = time.perf_counter()
        yield 0 if skips else 1 + (_TWO_STEPS * self._cost <= room)
        spent = (time.perf_counter() - start) * self._fps
        # What skipping cannot make up is forgiven, or one stall would be paid for long after.
        self._late = min(max(self._late + spent - _SHARE, 0), _MOST_SKIPS)
        self._skips = self._skips + 1 if skips else 0
        self._cost = self._cost if skips else (self._cost + spent) / 2
