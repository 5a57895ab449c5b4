"""Live video: each frame's people, before the next frame is taken.

A `Scout` runs the tracker on some frames, and a `Carrier` brings its key frames up to every frame.
On a recording they take turns. In real time the scout is on other threads, and may be late.
"""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from hvx.errors import translate_memory_errors
from hvx.live.budget import Budget
from hvx.live.carry import Carrier
from hvx.live.pace import paced
from hvx.live.scout import Moment, Scout
from hvx.live.threads import Threads
from hvx.pipeline import Pipeline
from hvx.pipeline.shots import detect_shots
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import Header
from hvx.results.volumes import Volumes, create_chunk_volumes
from hvx.runtime.batcher import use_inference_mode
from hvx.runtime.capacity import choose_batch_size
from hvx.runtime.chunks import HISTORY_FRAMES, LOOKAHEAD_FRAMES, Chunk
from hvx.runtime.crops import upload_tensor
from hvx.runtime.thumbnails import Thumbnails
from hvx.video.source import Frame


def live(
    pipeline: Pipeline, frames: Generator[Frame], fps: float, realtime: bool | None
) -> Generator[Volumes]:
    """Yield each frame's result. With `realtime` None, the frames' own pace decides."""
    with translate_memory_errors("follow live video"), ExitStack() as stack:
        stack.enter_context(closing(frames))
        loop, budget, threads = _Loop(pipeline, fps), Budget(fps), None
        if realtime is not False:
            threads = stack.enter_context(closing(Threads(pipeline)))
            threads.warm()
        unanswered: list[Frame] = []
        marked = paced(frames, fps) if realtime is None else ((f, realtime) for f in frames)
        for frame, hurried in marked:
            if hurried is None:
                yield _result(frame, fps, [], {}, not unanswered)
                unanswered.append(frame)
                continue
            for one in [*unanswered, frame]:
                if threads and hurried:
                    with budget.frame() as steps:
                        result = threads.frame(partial(loop.step, one, threads, steps))
                else:
                    result = loop.step(one)
            unanswered.clear()
            yield result
        if threads:
            threads.wait()


class _Loop:
    """What passes from one frame to the next. It is bounded."""

    def __init__(self, pipeline: Pipeline, fps: float) -> None:
        self._pipeline, self._fps = pipeline, fps
        self._scout = Scout(pipeline.settings, pipeline.detector is not None)
        self._carrier = Carrier(pipeline.settings)
        self._batch = choose_batch_size(pipeline.device)
        self._moment: Moment | None = None

    def step(
        self, frame: Frame, threads: Threads | None = None, steps: int | None = None
    ) -> Volumes:
        with use_inference_mode(self._pipeline.device):
            moment = self._moment = self._next(frame)
            self._scout.detect = threads.detect if threads else None
            if threads:
                threads.offer(self._scout.attend(moment))
            else:
                self._pipeline.batcher.run_task(self._scout.attend(moment))
            known = {n: one for n, one in self._scout.known.items() if one.shot == moment.shot}
            patches = self._carrier.patches(known, moment.chunk, steps)
        ids = {patch.track: known[patch.track].id for patch in patches}
        return _result(frame, self._fps, patches, ids, moment.shot == frame.number)

    def _next(self, frame: Frame) -> Moment:
        now, pixels = frame.number, upload_tensor(frame.pixels, self._pipeline.device)
        if not self._moment:
            chunk = Chunk([pixels], now, now, now + 1, now, self._fps, False, self._batch)
            return Moment(chunk, Thumbnails(chunk), now)
        chunk, thumbnails, shot = self._moment
        held = [*chunk.frames[-HISTORY_FRAMES:], pixels]
        stop = now + 1
        chunk = replace(chunk, frames=held, buffer_start=stop - len(held), start=now, stop=stop)
        thumbnails = Thumbnails(chunk, thumbnails)
        # A dissolve shows only some frames after its middle.
        recent = replace(chunk, start=max(now - LOOKAHEAD_FRAMES, chunk.buffer_start))
        starts = detect_shots(recent, thumbnails, shot, self._pipeline.settings.shots)
        return Moment(chunk, thumbnails, now if max(starts, default=shot) > shot else shot)


def _result(
    frame: Frame, fps: float, patches: list[Patch], ids: dict[int, int], cut: bool
) -> Volumes:
    _, height, width = frame.pixels.shape
    header = Header(width, height, fps, frame.number)
    chunk = ChunkResult(frame.number + 1, patches, ids, [frame.number] if cut else [], {}, b"")
    return create_chunk_volumes(header, chunk, [frame.seconds])
