"""Track the short clips of a corpus concurrently, so that their inference is batched."""

import logging
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from hvx.jobs.clip import Clip, TimedChunk

if TYPE_CHECKING:
    from hvx.pipeline import Pipeline
    from hvx.runtime.tasks import Request

# A short clip's masks stay in memory, and are recomputed if the process is stopped.
_MAX_FRAMES, _MAX_PIXELS = 1500, 1_000_000_000

type ClipTask = Generator[list[Request], None, list[TimedChunk] | None]

log = logging.getLogger(__name__)


def is_short(clip: Clip, frame_count: int | None) -> bool:
    return 0 < (frame_count or 0) <= min(_MAX_FRAMES, _MAX_PIXELS // (clip.width * clip.height))


class ShortClipQueue:
    """Tracks the first `concurrency` clips of the queue in lockstep, and writes nothing."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._tasks: dict[Clip, ClipTask] = {}
        self._results: dict[Clip, list[TimedChunk] | None] = {}

    def add_clip(self, clip: Clip, pipeline: "Pipeline") -> None:
        """Append `clip` to the queue, from any thread."""
        self._tasks[clip] = _track_clip(clip, pipeline)

    def pop_chunks(self, clip: Clip, pipeline: "Pipeline") -> list[TimedChunk] | None:
        """Return all the chunks of `clip`, or None if the caller must track it."""
        from hvx.runtime.tasks import advance_tasks

        # The caller has skipped any earlier clip, such as one whose directory another run locked.
        queued_clips = list(self._tasks)
        for skipped_clip in queued_clips[: queued_clips.index(clip) if clip in queued_clips else 0]:
            self._tasks.pop(skipped_clip).close()
        while clip in self._tasks:
            requests = advance_tasks(self._tasks, self._results, self._concurrency)
            pipeline.batcher.run_requests(requests)
        return self._results.pop(clip, None)

    def close(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].close()


def _track_clip(clip: Clip, pipeline: "Pipeline") -> ClipTask:
    chunks: list[TimedChunk] = []
    try:
        with closing(clip.run_pipeline(pipeline.stream_steps)) as steps:
            for step in steps:
                if isinstance(step, list):
                    yield step
                # A file's header can understate its frame count.
                elif is_short(clip, step[0].stop - clip.start):
                    chunks.append(step)
                else:
                    return None
    except Exception:
        # The caller retries the clip alone, which needs less memory and reports any other error.
        log.debug("a short clip will be tracked again", exc_info=True)
        return None
    return chunks
