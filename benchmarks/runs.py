"""Run and time the pipeline on decoded frames."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from hvx.config import Overrides, load_config
from hvx.pipeline import Pipeline
from hvx.results.store import IN_MEMORY_PATH, Header, Store
from hvx.results.volumes import Volumes

FPS = 25


@dataclass(frozen=True)
class PipelineRun:
    """`seconds` covers decoded frames to `labels`. `person_frames` includes the `keyframes`."""

    volumes: Volumes
    labels: Tensor
    seconds: float
    stage_seconds: Counter[str]
    person_frames: int
    keyframes: int

    @property
    def ms_per_frame(self) -> float:
        return 1000 * self.seconds / len(self.labels)


def make_pipeline(preset: str, device: str, overrides: Overrides = ()) -> Pipeline:
    return Pipeline(load_config(preset, overrides).settings, device)


def run_pipeline(
    pipeline: Pipeline, frames: Tensor, fps: float = FPS, detections: Tensor | None = None
) -> PipelineRun:
    store = Store.create(IN_MEMORY_PATH, Header(frames.shape[3], frames.shape[2], fps, 0, {}))
    stage_seconds: Counter[str] = Counter()
    person_frames = keyframes = frame_count = 0
    start = time.perf_counter()

    def read_frames(first: int) -> Iterator[Tensor]:
        return iter(frames[first:])

    results = pipeline.stream_results(
        read_frames, first=0, fps=fps, detections=detections, reread=read_frames
    )
    for result in results:
        store.append_chunk(result, [n / fps for n in range(frame_count, result.stop)])
        stage_seconds.update(result.seconds)
        person_frames += len(result.patches)
        keyframes += sum(patch.key for patch in result.patches)
        frame_count = result.stop
    store.mark_finished()
    volumes = Volumes(store)
    labels = volumes.labels()
    seconds = time.perf_counter() - start
    return PipelineRun(volumes, labels, seconds, stage_seconds, person_frames, keyframes)


@cache
def get_warm_pipeline(preset: str, device: str) -> Pipeline:
    """Return the shared, warmed-up pipeline of `preset`. Callers must not modify it."""
    pipeline = make_pipeline(preset, device)
    pipeline.warm_up()
    return pipeline
