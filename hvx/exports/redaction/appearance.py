"""Find the frames on which a kept id shows someone else, from jumps in its colors.

The tracker carries an id across a cut that it misses, such as one inside black bars or in one tile
of a video call. No face recognition is involved.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from hvx.results.volumes import Instance, Volumes
from hvx.video.source import VideoSource

_BIN_COUNT, _CHROMA_BIN_WIDTH, _SAMPLE_SIDE = 7, 24, 48
# A jump is a Hellinger distance between consecutive frames' histograms above this value, and above
# this factor times the median distance of the frames around them.
_MIN_JUMP_DISTANCE, _MIN_JUMP_RATIO, _MEDIAN_WINDOW_FRAMES = 0.25, 4, 9
# An id with several appearances keeps its first, unless that lasts under this fraction of the
# longest. It then keeps the longest, if that has this fraction of all frames, or else none.
_MIN_FIRST_FRACTION, _MIN_DOMINANT_FRACTION = 0.6, 0.9

_MIN_SHARED_FRACTION = 2 / 3

type _View = tuple[NDArray, Instance]


def find_foreign_frames(
    volumes: Volumes, video: VideoSource, ids: Collection[int]
) -> dict[int, list[range]]:
    """Return, for each of `ids`, the frame ranges on which it does not look like its person."""
    selection = volumes.select(ids)
    runs: dict[int, list[_Run]] = defaultdict(list)
    views: dict[int, _View] = {}
    for frame in video.decode_frames(volumes.start, volumes.stop, sdr=True) if ids else ():
        if people := selection.instances(frame.number):
            pixels = frame.image.to_ndarray(format="rgb24", width=video.width, height=video.height)
        previous_views = {} if frame.number in volumes.shots else views
        views = {person.id: (pixels, person) for person in people}
        for person_id, view in views.items():
            if person_id not in previous_views:
                runs[person_id].append(_Run(frame.number))
            runs[person_id][-1].add_view(view, previous_views.get(person_id))
    return {key: [r for run in runs[key] for r in run.find_foreign_frames()] for key in ids}


class _Run:
    """Consecutive frames of one id in one shot. Histograms are retained only around jumps."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self._distances = array("f")
        self._histograms: dict[int, NDArray] = {}

    def add_view(self, view: _View, previous_view: _View | None) -> None:
        (pixels, person), distance = view, 0.0
        if previous_view:
            previous_pixels, previous = previous_view
            # A mask that gains or loses a small part is no jump, so compare the pixels in both.
            rows, columns = person.slices
            mask = previous.extract_region(rows.start, rows.stop, columns.start, columns.stop)
            shared = replace(person, mask=mask & person.mask)
            has_moved = shared.mask.sum() < _MIN_SHARED_FRACTION * max(
                person.mask.sum(), previous.mask.sum()
            )
            before = _compute_histogram(previous_pixels, previous if has_moved else shared)
            after = _compute_histogram(pixels, person if has_moved else shared)
            if (distance := _compute_distance(before, after)) > _MIN_JUMP_DISTANCE:
                self._histograms[self.stop - 1] = _compute_histogram(previous_pixels, previous)
                self._histograms[self.stop] = _compute_histogram(pixels, person)
        self._distances.append(distance)
        self.stop += 1

    def find_foreign_frames(self) -> list[range]:
        distances = np.array(self._distances)
        typical = median_filter(distances, _MEDIAN_WINDOW_FRAMES, mode="mirror")
        is_jump = distances > np.maximum(_MIN_JUMP_DISTANCE, _MIN_JUMP_RATIO * typical)
        bounds = [self.start, *(np.flatnonzero(is_jump) + self.start).tolist(), self.stop]
        # Each group is one appearance. A segment joins the group whose last frame it resembles.
        groups: list[list[range]] = []
        for start, stop in pairwise(bounds):
            gaps = [
                _compute_distance(self._histograms[group[-1][-1]], self._histograms[start])
                for group in groups
            ]
            if min(gaps, default=1) < _MIN_JUMP_DISTANCE:
                groups[int(np.argmin(gaps))].append(range(start, stop))
            else:
                groups.append([range(start, stop)])
        lengths = [sum(map(len, group)) for group in groups]
        if lengths[0] >= _MIN_FIRST_FRACTION * max(lengths):
            del groups[0]
        elif max(lengths) >= _MIN_DOMINANT_FRACTION * sum(lengths):
            del groups[int(np.argmax(lengths))]
        return [frames for group in groups for frames in group]


def _compute_histogram(pixels: NDArray[np.uint8], person: Instance) -> NDArray[np.float32]:
    """Return the square root of a luma and chroma histogram, with linear interpolation."""
    stride = max(int(np.sqrt(person.mask.size) / _SAMPLE_SIDE), 1)
    colors = pixels[person.slices][::stride, ::stride][person.mask[::stride, ::stride]]
    luma, center = colors.mean(1, dtype=np.float32), _BIN_COUNT // 2
    red, blue = ((colors[:, index] - luma) / _CHROMA_BIN_WIDTH + center for index in (0, 2))
    positions = np.stack([luma * (5 / 255), red, blue]).clip(0, _BIN_COUNT - 1)
    weights = (1 - abs(positions[..., None] - np.arange(_BIN_COUNT, dtype=np.float32))).clip(0)
    chroma = (weights[1][:, :, None] * weights[2][:, None]).reshape(len(colors), _BIN_COUNT**2)
    return np.sqrt(weights[0].T @ chroma / max(len(colors), 1)).ravel()


def _compute_distance(first: NDArray, second: NDArray) -> float:
    return float(np.sqrt(max(1 - first @ second, 0)))
