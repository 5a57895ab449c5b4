"""Time the paper's stages 3 and 4 in isolation, through the pipeline's functions."""

import time
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks.data import load_sequence
from benchmarks.library_loop import time_library_loop
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.runs import FPS, make_pipeline
from hvx.boxes import compute_rois
from hvx.ops import mask_boxes, resample
from hvx.pipeline import Pipeline
from hvx.propagation import propagator
from hvx.runtime.chunks import CHUNK_FRAMES, Chunk
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.track import Track

_KEYFRAME_STRIDE = 10
_MIN_TIMED_SECONDS = 2


def pack_volume(
    pipeline: Pipeline, frames: Tensor, masks: Tensor, row_count: int
) -> propagator.PackedVolume:
    """Pack about `row_count` person-frames: copies of the first chunk, keyframed from `masks`."""
    frames, masks = frames[:CHUNK_FRAMES].to(pipeline.device), masks[:CHUNK_FRAMES]
    chunk = Chunk(list(frames), 0, 0, CHUNK_FRAMES, 0, FPS, True)
    boxes = mask_boxes(masks).numpy()
    rois = compute_rois(boxes, 0.1, (64, 48), chunk.size)
    keyframes = []
    for n in range(0, CHUNK_FRAMES, _KEYFRAME_STRIDE):
        coverage = resample(masks[n].float(), torch.from_numpy(rois[n]).float(), (64, 48))
        logits = 8 * coverage - 4
        keyframes.append(KeyFrame(n, rois[n], logits, boxes[n], 1.0, np.zeros(1, np.float32)))
    interval = Interval(Track(1), range(CHUNK_FRAMES), boxes, keyframes)
    intervals = [interval] * max(row_count // CHUNK_FRAMES, 1)
    return propagator.PackedVolume.pack_intervals(intervals, chunk, pipeline.settings)


@torch.inference_mode()
def time_stages(pipeline: Pipeline, volume: propagator.PackedVolume) -> float:
    """Return the median seconds per person-frame, excluding the first call as a warm-up."""
    rows, durations = list(range(len(volume.crops))), list[float]()
    while sum(durations[1:]) < _MIN_TIMED_SECONDS:
        start = time.perf_counter()
        result = propagator.propagate_masks(volume, pipeline.settings)
        propagator.compute_gap_uncertainties(volume, result)
        propagator.smooth_level_sets(volume, result, rows, pipeline.settings)
        if pipeline.device.type == "cuda":
            torch.cuda.synchronize(pipeline.device)
        durations.append(time.perf_counter() - start)
    return median(durations[1:]) / len(rows)


def measure_stages(options: Options) -> Iterator[str]:
    frames, truth = load_sequence(options.data, "parkour", CHUNK_FRAMES)
    pipeline = make_pipeline("paper", options.device)
    volume = pack_volume(pipeline, frames, truth > 0, CHUNK_FRAMES)
    masks = propagator.propagate_masks(volume, pipeline.settings).phi > 0
    peer_ms = 1000 * time_library_loop(volume.crops, masks)
    hvx_ms = 1000 * time_stages(pipeline, volume)
    yield "## Stages 3 and 4\n\nms per 128×96 crop, with `paper` on parkour's first chunk."
    row = f"{hvx_ms:.2f}", f"{peer_ms:.1f}", f"{peer_ms / hvx_ms:.1f}×", "10×"
    yield format_table(["hvx", "library loop", "speedup", "target"], [row])
