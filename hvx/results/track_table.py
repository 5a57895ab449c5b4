"""A result as a table, with a row for each person on each frame."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from hvx.results.volumes import Instance, Volumes

# Fractions of a person's height: the foot region, and the vertical offset that implies more depth.
_FOOT_FRACTION, _DEPTH_OFFSET_FRACTION = 0.05, 0.05
# The gap between a mask and its occluder or the frame edge, as a fraction of the shorter side.
_GAP_FRACTION = 1 / 240


class TrackRow(NamedTuple):
    """One person on one frame, in pixels of the displayed frame. Pixel (0, 0) spans 0 to 1.

    Attributes:
        frame, seconds: the source's frame number, from 0, and its time.
        shot: the number of cuts since the result's first frame.
        left, top, width, height: the mask's bounding box.
        centroid_x, centroid_y: the mask's centroid.
        foot_x, foot_y: the centroid x of the mask's lowest 5% of rows, and its bottom edge.
        area: the mask's pixel count.
        confidence: from 0 to 1.
        truncated: whether the mask touches the frame's edge.
        occluded: whether the mask touches another person who is not clearly behind.
    """

    frame: int
    seconds: float
    shot: int
    id: int
    left: int
    top: int
    width: int
    height: int
    centroid_x: float
    centroid_y: float
    foot_x: float
    foot_y: float
    area: int
    confidence: float
    truncated: bool
    occluded: bool


def generate_track_rows(volumes: "Volumes", frames: range) -> Iterator[TrackRow]:
    all_people, selected_ids, times = volumes.everyone(), set(volumes.ids), volumes.times()
    gap = round(_GAP_FRACTION * min(volumes.width, volumes.height))
    for frame in frames:
        people = all_people.instances(frame)
        seconds = round(times[frame - volumes.start], 6)
        shot = bisect_right(volumes.shots, frame) - 1
        for person in (person for person in people if person.id in selected_ids):
            (rows, columns), (height, width) = person.slices, person.mask.shape
            margins = volumes.height - rows.stop, volumes.width - columns.stop
            feet = person.mask[-max(round(_FOOT_FRACTION * height), 1) :]
            box = person.left, person.top, width, height
            centroid_x = _compute_centroid(person.mask.sum(0), person.left)
            centroid_y = _compute_centroid(person.mask.sum(1), person.top)
            foot = _compute_centroid(feet.sum(0), person.left), float(rows.stop)
            area, confidence = int(np.count_nonzero(person.mask)), round(person.confidence, 3)
            occluded = any(_may_occlude(p, person, gap + 1) for p in people if p is not person)
            flags = min(person.top, person.left, *margins) <= gap, occluded
            geometry = *box, centroid_x, centroid_y, *foot, area
            yield TrackRow(frame, seconds, shot, person.id, *geometry, confidence, *flags)


def _compute_centroid(counts: np.ndarray, offset: int) -> float:
    return round(offset + 0.5 + float(np.arange(len(counts)) @ counts / counts.sum()), 2)


def _may_occlude(other: "Instance", person: "Instance", radius: int) -> bool:
    """Assume level ground: a higher bottom edge is farther, unless its box is inside the other."""
    pairs = list(zip(other.slices, person.slices, strict=True))
    is_inside = all(b.start <= a.start and a.stop <= b.stop for a, b in pairs)
    depth_offset = _DEPTH_OFFSET_FRACTION * len(person.mask)
    if not is_inside and other.slices[0].stop < person.slices[0].stop - depth_offset:
        return False
    bounds = [(max(a.start, b.start) - radius, min(a.stop, b.stop) + radius) for a, b in pairs]
    if any(stop - start <= radius for start, stop in bounds):
        return False
    from scipy.ndimage import maximum_filter

    dilated = maximum_filter(other.extract_region(*bounds[0], *bounds[1]), 2 * radius + 1)
    return bool((dilated & person.extract_region(*bounds[0], *bounds[1])).any())
