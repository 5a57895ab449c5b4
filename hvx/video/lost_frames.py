"""Frames that damage has made undecodable: their timestamps, placeholders and description."""

from collections.abc import Iterable, Mapping

import av
import numpy as np
from numpy.typing import NDArray

# A longer jump of the timestamps is treated as a clock discontinuity, and adds no frames.
MAX_GAP_SECONDS = 600
# H.264 and HEVC display a frame at most this many frames from its position in decoding order.
_MAX_REORDER_FRAMES = 16
_MIN_CONSTANT_RATE_FRACTION = 0.8
_MAX_LISTED_RANGES = 8


def insert_missing_timestamps(
    timestamps: NDArray[np.int64], damage_timestamps: Iterable[int], max_gap: int
) -> NDArray[np.int64]:
    """Add the timestamps of packets that are absent near damage, if the frame rate is constant."""
    intervals = np.diff(timestamps)
    is_near_damage = np.zeros(len(intervals), bool)
    for index in np.searchsorted(timestamps, list(damage_timestamps)):
        is_near_damage[max(index - _MAX_REORDER_FRAMES, 0) : index + _MAX_REORDER_FRAMES] = True
    if not is_near_damage.any():
        return timestamps
    is_regular = np.abs(intervals / np.median(intervals) - 1) < 0.25
    if is_regular.mean() < _MIN_CONSTANT_RATE_FRACTION:
        return timestamps
    frame_counts = np.rint(intervals / intervals[is_regular].mean()).astype(int)
    missing = (
        np.linspace(timestamps[index], timestamps[index + 1], frame_counts[index] + 1)[1:-1]
        for index in np.flatnonzero(is_near_damage & (frame_counts > 1) & (intervals <= max_gap))
    )
    return np.sort(np.concatenate([timestamps, *(np.rint(t).astype(np.int64) for t in missing)]))


def create_black_frame(template: av.VideoFrame) -> av.VideoFrame:
    """Return a black frame with the size, pixel format and color tags of `template`."""
    pixels = np.zeros((template.height, template.width, 3), np.uint8)
    if template.format.has_palette:
        palette = np.tile(np.array([255, 0, 0, 0], np.uint8), (256, 1))
        frame = av.VideoFrame.from_ndarray((pixels[..., 0].copy(), palette), "pal8")  # type: ignore[arg-type]
    else:
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            format=template.format.name, dst_color_range=template.color_range, threads=1
        )
    frame.colorspace, frame.color_range = template.colorspace, template.color_range
    frame.color_primaries, frame.color_trc = template.color_primaries, template.color_trc
    return frame


def group_ranges(frame_numbers: Iterable[int]) -> list[list[int]]:
    """Return `[start, stop]` for each run of consecutive numbers; `stop` is excluded."""
    ranges: list[list[int]] = []
    for number in sorted(frame_numbers):
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges


def describe_lost_frames(seconds_by_frame: Mapping[int, float]) -> str:
    ranges = group_ranges(seconds_by_frame)
    descriptions = [
        f"{start}{f' to {stop - 1}' * (stop > start + 1)} (at {seconds_by_frame[start]:.2f} s)"
        for start, stop in ranges[:_MAX_LISTED_RANGES]
    ]
    if len(ranges) > _MAX_LISTED_RANGES:
        descriptions.append(f"and {len(ranges) - _MAX_LISTED_RANGES} more ranges")
    noun = "frame" if len(seconds_by_frame) == 1 else "frames"
    return f"lost {noun} {', '.join(descriptions)}: black in exports, with no masks"
