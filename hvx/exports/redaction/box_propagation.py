"""Predict boxes that contain a person on the frames where they have no mask.

Boxes are left, top, right, bottom. A box's scale is the geometric mean of its width and height.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hvx.boxes import Boxes
from hvx.results.volumes import Volumes

# A typical person's scale, as a fraction of the frame's short side.
TYPICAL_SCALE_FRACTION = 1 / 8
# How long a box is extrapolated past the end of a track, and past a candidate detection.
_TRACK_HOLD_SECONDS, _CANDIDATE_HOLD_SECONDS = 0.2, 0.2
# Below the typical scale, those durations are inversely proportional to scale, up to this factor.
_MAX_HOLD_FACTOR = 3
# The detector may skip this long in a static scene, so a candidate must persist as long.
_MAX_DETECTION_INTERVAL_SECONDS = 4.5
# Longer gaps in a track are not interpolated.
_MAX_GAP_SECONDS = 1.0
_VELOCITY_WINDOW_SECONDS = 0.15
# The margin around a box, and its growth without an observation. The unit is the box's scale, up to
# the typical scale.
_MARGIN, _MARGIN_PER_SECOND = 0.1, 0.3
# Two candidates match if all their edges differ by less than this many box scales.
_MAX_MATCH_DISTANCE = 1.0


def get_box_scales(boxes: Boxes) -> NDArray[np.floating]:
    return np.sqrt(np.abs(boxes[..., 2:] - boxes[..., :2]).prod(-1))


def get_shot_range(volumes: Volumes, frame: int) -> range:
    index = bisect_right(volumes.shots, frame)
    return range(
        volumes.shots[index - 1], next(iter(volumes.shots[index : index + 1]), volumes.stop)
    )


class BoxPropagator:
    """Collects segments: boxes that move linearly between two frames of one shot."""

    def __init__(self, volumes: Volumes) -> None:
        self._fps, self._volumes = volumes.fps, volumes
        self._typical_scale = TYPICAL_SCALE_FRACTION * min(volumes.width, volumes.height)
        # Rows of 10 values: first frame, last frame, first box, last box.
        self._segments = array("d")

    def add_track(self, frames: NDArray[np.integer], boxes: Boxes) -> None:
        """Extrapolate both ends of each run of consecutive `frames`, and interpolate short gaps."""
        shots = np.searchsorted(self._volumes.shots, frames, "right")
        breaks = np.flatnonzero((np.diff(frames) > 1) | (np.diff(shots) > 0)) + 1
        window = max(round(_VELOCITY_WINDOW_SECONDS * self._fps), 1)
        for first, stop in zip([0, *breaks], [*breaks, len(frames)], strict=True):
            last = stop - 1
            ends = (first, min(first + window, last), -1), (last, max(last - window, first), 1)
            for end, inner, direction in ends:
                velocity = _compute_velocity(boxes[inner], boxes[end], end - inner)
                # A mask shrinks as its person is occluded, so include the inner frame's box.
                pair = np.stack([boxes[inner] + velocity * (end - inner), boxes[end]])
                box = np.r_[pair[:, :2].min(0), pair[:, 2:].max(0)]
                self._extrapolate_box(frames[end], box, velocity, direction, _TRACK_HOLD_SECONDS)
            resumes_in_shot = stop < len(frames) and shots[last] == shots[stop]
            if resumes_in_shot and frames[stop] - frames[last] <= _MAX_GAP_SECONDS * self._fps:
                self._interpolate_boxes(frames[last], boxes[last], frames[stop], boxes[stop])

    def add_candidates(self, candidates: dict[int, Boxes], is_rescanned: bool = False) -> None:
        """Fill the time between detection passes. `candidates` is keyed by frame, in order.

        An unmatched box persists until the next pass, unless other passes cover that time, which
        `is_rescanned` says.
        """
        frames, max_interval = list(candidates), _MAX_DETECTION_INTERVAL_SECONDS * self._fps
        for index, frame in enumerate(frames):
            shot = get_shot_range(self._volumes, frame)
            # The previous (-1) and the next (1) pass.
            neighbors = {
                1 if other > frame else -1: other
                for other in frames[max(index - 1, 0) : index + 2]
                if other in shot and 0 < abs(other - frame) <= max_interval
            }
            for box in candidates[frame]:
                matches = {
                    key: match_box(box, candidates[other]) for key, other in neighbors.items()
                }
                padded = self._pad_box(box)
                self._segments.extend((frame, frame, *padded, *padded))
                for direction in (-1, 1):
                    if (match := matches.get(direction)) is not None:
                        self._interpolate_boxes(frame, box, neighbors[direction], match)
                        continue
                    velocity: Boxes = np.zeros(4)
                    if (opposite := matches.get(-direction)) is not None:
                        velocity = _compute_velocity(opposite, box, frame - neighbors[-direction])
                    self._extrapolate_box(frame, box, velocity, direction, _CANDIDATE_HOLD_SECONDS)
                    if not is_rescanned:
                        end = neighbors.get(direction, frame + direction * round(max_interval))
                        self._add_segment(frame, padded, end, padded)

    def generate_boxes(self) -> Iterator[Boxes]:
        """Yield (N, 4) boxes for each frame of the result."""
        segments = np.frombuffer(self._segments).reshape(-1, 10)
        segments = segments[segments[:, 0].argsort()]
        active: NDArray = segments[:0]
        stop = 0
        for frame in range(self._volumes.start, self._volumes.stop):
            start, stop = stop, int(np.searchsorted(segments[:, 0], frame, "right"))
            active = np.vstack([active[active[:, 1] >= frame], segments[start:stop]])
            fraction = (frame - active[:, :1]) / np.maximum(active[:, 1:2] - active[:, :1], 1)
            yield active[:, 2:6] + fraction * (active[:, 6:] - active[:, 2:6])

    def _extrapolate_box(
        self, frame: int, box: Boxes, velocity: Boxes, direction: int, seconds: float
    ) -> None:
        """Add two hypotheses: the person continues at `velocity`, or stops."""
        # Distant people stay in view longer, and their tracks are lost more often.
        scale_ratio = self._typical_scale / max(float(get_box_scales(box)), 1)
        factor = np.clip(scale_ratio, 1, _MAX_HOLD_FACTOR)
        offset = direction * max(round(factor * seconds * self._fps), 2)
        start_box, end_box = self._pad_box(box), self._pad_box(box, seconds)
        self._add_segment(frame, start_box, frame + offset, end_box + offset * velocity)
        self._add_segment(frame, start_box, frame + offset, start_box)

    def _interpolate_boxes(self, frame: int, box: Boxes, end_frame: int, end_box: Boxes) -> None:
        """The margin is largest at the midpoint, where the uncertainty is."""
        middle = (frame + end_frame) // 2
        seconds = min(abs(end_frame - frame) / 2 / self._fps, _CANDIDATE_HOLD_SECONDS)
        interpolated = box + (end_box - box) * (middle - frame) / (end_frame - frame)
        middle_box = self._pad_box(interpolated, seconds)
        self._add_segment(frame, self._pad_box(box), middle, middle_box)
        self._add_segment(end_frame, self._pad_box(end_box), middle, middle_box)

    def _add_segment(self, frame: int, box: Boxes, end_frame: int, end_box: Boxes) -> None:
        """Cover `frame` (exclusive) to `end_frame`, in either direction, clipped to the shot."""
        shot = get_shot_range(self._volumes, frame)
        clipped_end = min(max(end_frame, shot.start), shot[-1])
        if clipped_end != frame:
            bounds = sorted((frame + np.sign(clipped_end - frame), clipped_end))
            self._segments.extend(bounds)
            for bound in bounds:
                self._segments.extend(box + (end_box - box) * (bound - frame) / (end_frame - frame))

    def _pad_box(self, box: Boxes, unobserved_seconds: float = 0) -> Boxes:
        margin = _MARGIN + _MARGIN_PER_SECOND * unobserved_seconds
        scale = min(float(get_box_scales(box)), self._typical_scale)
        return box + margin * scale * np.array([-1, -1, 1, 1])


def _compute_velocity(box: Boxes, end_box: Boxes, frame_offset: int) -> Boxes:
    """Return the center's velocity in pixels per frame, tiled to the four edges."""
    shift = end_box - box
    return np.tile((shift[:2] + shift[2:]) / 2, 2) / (frame_offset or 1)


def match_box(box: Boxes, others: Boxes) -> Boxes | None:
    """Return the nearest of `others`, if it is near enough to be the same person."""
    scales = np.maximum(np.minimum(get_box_scales(others), get_box_scales(box)), 1)
    distances = np.abs(others - box).max(1) / scales
    return (
        others[distances.argmin()] if distances.min(initial=np.inf) < _MAX_MATCH_DISTANCE else None
    )
