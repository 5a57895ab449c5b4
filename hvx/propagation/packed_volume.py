"""Concatenate the crops of several intervals into one batch."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
from torch import Tensor

from hvx.boxes import Rois, compute_rois
from hvx.ops.schedule import Schedule, make_schedule
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import sample_crops
from hvx.settings.pipeline import Settings
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import logits_in

# The number of rows whose network activations fit in the CPU cache.
_CPU_BATCH_SIZE = 4


@dataclass
class PackedVolume:
    """One row per person and frame, ordered by interval and then by frame."""

    start_rows: list[int]  # the first row of each interval
    keyframe_rows: list[int]
    crop_boxes: Rois
    crops: Tensor  # (rows, 3, h, w)
    keyframe_logits: Tensor  # (keyframes, h, w)
    schedule: Schedule
    batch_size: int  # rows per forward pass of the network

    @classmethod
    def pack_intervals(cls, intervals: list[Interval], chunk: Chunk, settings: Settings) -> Self:
        size = (settings.propagate.size[0], settings.propagate.size[1])
        boxes = np.concatenate([interval.boxes for interval in intervals])
        rois = compute_rois(boxes, settings.propagate.margin_fraction, size, chunk.size)
        frames = [chunk[index] for interval in intervals for index in interval.frames]
        crops = sample_crops(frames, rois, size)
        start_rows = [0, *accumulate(len(interval.frames) for interval in intervals[:-1])]
        keyframe_rows = [
            start_row + keyframe.frame - interval.frames.start
            for interval, start_row in zip(intervals, start_rows, strict=True)
            for keyframe in interval.keys
        ]
        keyframes = [keyframe for interval in intervals for keyframe in interval.keys]
        logits = logits_in(keyframes, rois[keyframe_rows], size, crops.device)
        schedule = make_schedule(len(rois), keyframe_rows, start_rows, crops.device)
        batch_size = min(chunk.batch_size, _CPU_BATCH_SIZE) if crops.is_cpu else chunk.batch_size
        return cls(start_rows, keyframe_rows, rois, crops, logits, schedule, batch_size)
