"""The three threads of real time: the frame loop's, the key frames' and the detector's."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch

from hvx.live.scout import quick
from hvx.pipeline import Pipeline
from hvx.runtime.batcher import Batcher, use_inference_mode
from hvx.runtime.tasks import Request, Task
from hvx.tracking.warm_up import first_key_frames, first_look

# How far the networks give way to the frame loop on a core that they share.
_NICENESS = 5


class Threads:
    """They share out torch's threads. The caller only waits, so its own count can stay."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._closed = pipeline, False
        # The pipeline's batcher runs one call at a time.
        self._detector = Batcher(pipeline)
        self._attending: Future[None] | None = None
        count = torch.get_num_threads()
        self._frames = _thread("frames", count // 4, 0)
        self._keys = _thread("key-frames", count // 2, _NICENESS)
        self._looks = _thread("detector", count // 4, _NICENESS)
        # Setting a thread's count also sets that of all threads to come.
        torch.set_num_threads(count)

    def frame[T](self, work: Callable[[], T]) -> T:
        return self._frames.submit(work).result()

    def detect(self, requests: list[Request]) -> Future[None]:
        return self._looks.submit(self._detector.run_requests, requests)

    def offer(self, task: Task[None]) -> None:
        """Begin a task, unless the last is still running. That one's error is raised here."""
        if not self._attending or self._attending.done():
            self.wait()
            self._attending = self._keys.submit(self._run, task)

    def wait(self) -> None:
        if self._attending:
            self._attending.result()

    def warm(self) -> None:
        """Call each network once, on its own thread."""
        settings, device = self._pipeline.settings, self._pipeline.device
        if self._pipeline.detector:
            self._looks.submit(self._detector.run_task, first_look(settings, device)).result()
        own = quick(settings) if device.type == "cpu" else settings
        self._keys.submit(self._run, first_key_frames(own, device)).result()

    def close(self) -> None:
        """Return once the networks have finished the calls that they are in."""
        self._closed = True
        for thread in (self._frames, self._keys, self._looks):
            thread.shutdown(cancel_futures=True)

    def _run(self, task: Task[None]) -> None:
        with use_inference_mode(self._pipeline.device):
            for requests in task:
                if self._closed:
                    return
                self._pipeline.batcher.run_requests(requests)


def _thread(name: str, count: int, niceness: int) -> ThreadPoolExecutor:
    def prepare() -> None:
        # torch sets a thread's count on its first use, which would undo ours.
        torch.get_num_threads()
        torch.set_num_threads(max(count, 1))
        # Elsewhere it would slow the whole process.
        if sys.platform == "linux" and niceness:
            with suppress(OSError):
                os.nice(niceness)

    thread = ThreadPoolExecutor(1, f"hvx-{name}")
    thread.submit(prepare).result()
    return thread
