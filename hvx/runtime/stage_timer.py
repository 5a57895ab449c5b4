"""Wall-clock time by pipeline stage."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hvx.runtime.tasks import Task


class StageTimer:
    """`with timer("stage")` adds to that stage's time, excluding nested stages.

    The device is not synchronized, so on a GPU a stage's last kernels count towards the next.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._active_stages: list[str] = []

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._active_stages.append(stage)
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(f"hvx.{stage}"):
                yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[self._active_stages.pop()] += elapsed
            if self._active_stages:
                self.seconds[self._active_stages[-1]] -= elapsed

    def time_keyframes[T](self, task: Task[T]) -> Task[T]:
        """Attribute `task`, including the execution of its requests, to the stage `key_frames`."""
        with self("key_frames"):
            return (yield from task)

    def pop_seconds(self) -> dict[str, float]:
        """Return the seconds by stage, and reset them."""
        seconds, self.seconds = dict(self.seconds), defaultdict(float)
        return seconds
