"""Intervals: the runs of one person's frames that stages 3 and 4 fill between key frames."""

from dataclasses import dataclass

import numpy as np

from hvx.boxes import Boxes, interpolate_boxes
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.track import Track


@dataclass(frozen=True)
class Interval:
    """Consecutive frames of a track, the person's box on each, and at least one key frame."""

    track: Track
    frames: range
    boxes: Boxes
    keys: list[KeyFrame]

    @classmethod
    def between(cls, track: Track, keys: list[KeyFrame]) -> "Interval":
        """Return the interval from the first key frame to the last. One must show the person."""
        frames = range(keys[0].frame, keys[-1].frame + 1)
        shown = {key.frame: key.box for key in keys if key.box is not None}
        boxes = interpolate_boxes(frames, list(shown), np.stack(list(shown.values())))
        return cls(track, frames, boxes, keys)


def open_intervals(track: Track) -> list[Interval]:
    """Return the runs of key frames that have no masks yet, without the hidden stretches."""
    runs: list[list[KeyFrame]] = []
    for key in (key for key in track.keys if key.frame >= track.done):
        if runs and (key.box is not None or runs[-1][-1].box is not None):
            runs[-1].append(key)
        else:
            runs.append([key])
    visible_runs = (run for run in runs if any(key.box is not None for key in run))
    return [Interval.between(track, run) for run in visible_runs if run[-1].frame > track.done]
