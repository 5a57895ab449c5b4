"""Link face detections through time, and decide which faces belong to kept people."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, maximum_filter1d, rank_filter
from scipy.optimize import linear_sum_assignment

from hvx.boxes import Boxes, create_boxes, get_box_centers, get_box_sizes, interpolate_boxes
from hvx.exports.redaction.box_propagation import get_box_scales, get_shot_range
from hvx.exports.redaction.detections import measure_overlap
from hvx.results.evidence import Detections
from hvx.results.volumes import Instance, Volumes

# Misses are bridged for this long, and a track is extended by this long at both ends.
_MAX_GAP_SECONDS, _EXTENSION_SECONDS = 0.5, 0.12
# Two boxes match if their center distance, in box scales, plus their log size ratio is below this.
# The cost of a detection under `_VISIBLE_SCORE` is multiplied, or tracks would drift over texture.
_MAX_MATCH_COST, _WEAK_COST_FACTOR = 1.0, 2
# Added to the cost of a track that missed the previous frame, only to choose between matches.
_GAP_COST = 0.5
# The score of several detections is their best, or their third best plus this bonus, since false
# faces are brief.
_REPETITION_BONUS = 0.15
# The score that a detection needs, together with those of its track within `_MAX_GAP_SECONDS`, by
# [is large, is on a hidden person]. Small faces score lower.
_MIN_SCORES = np.array([[0.8, 0.35], [0.95, 0.9]])
_LARGE_FACE_PIXELS = 48
# A face is redacted inside a kept person's mask if its track has the first score, within a frame of
# a detection with the second. A face that is only interpolated is probably behind that person.
_CERTAIN_SCORE, _VISIBLE_SCORE = 0.95, 0.7
# A kept person's face lies in this upper fraction of their box, unless they are lying down.
_MAX_FACE_DEPTH = 0.7
_SMOOTHING_SECONDS = 0.06


class Face(NamedTuple):
    """A face on one frame.

    Attributes:
        box: smoothed over time. It contains `tight_box`, which is detected or interpolated.
        is_kept: whether it is a kept person's own face.
        is_visible: whether it is redacted even inside a kept person's mask.
    """

    box: Boxes
    tight_box: Boxes
    is_kept: bool
    is_visible: bool
    is_detected: bool


@dataclass(eq=False)
class _Track:
    """`rows` has 7 values for each detection: frame, box, score, and the enclosing kept id or 0."""

    rows: array = field(default_factory=lambda: array("d"))
    is_on_person: array = field(default_factory=lambda: array("b"))

    @property
    def table(self) -> NDArray[np.float64]:
        return np.array(self.rows).reshape(-1, 7)


class FaceTracker:
    """Call `add_frame` for each frame in order, then `generate_faces`."""

    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._tracks: list[_Track] = []
        self._active: list[_Track] = []
        # For each kept id, whether it is visible on each frame.
        self._kept_frames: dict[int, NDArray] = defaultdict(lambda: np.zeros(volumes.stop, bool))

    def add_frame(
        self, frame: int, faces: Detections, kept: list[Instance], person_boxes: Boxes
    ) -> None:
        """`person_boxes` are those of the hidden people, tracked or not."""
        for person in kept:
            self._kept_frames[person.id][frame] = True
        max_gap = 0 if frame in self._volumes.shots else _MAX_GAP_SECONDS * self._volumes.fps + 1
        active = self._active = [t for t in self._active if frame - t.rows[-7] <= max_gap]
        matches = _match_faces(frame, faces, np.reshape([t.rows[-7:] for t in active], (-1, 7)))
        centers = get_box_centers(faces[:, :4])[:, None]
        is_inside: NDArray = (centers >= person_boxes[:, :2]) & (centers < person_boxes[:, 2:])
        for index, (row, is_on_person) in enumerate(
            zip(faces, np.any(is_inside.all(2), axis=1), strict=True)
        ):
            if index not in matches:
                self._tracks.append(_Track())
                self._active.append(self._tracks[-1])
            track = self._active[matches.get(index, -1)]
            track.rows.extend((frame, *row.tolist(), _find_enclosing_id(row[:4], kept)))
            track.is_on_person.append(int(is_on_person))

    def generate_faces(self) -> Iterator[list[Face]]:
        """Yield the faces of each frame of the result."""
        tracks = filter(None, map(self._densify_track, self._tracks))
        pending, active = next(tracks, None), list[_DenseTrack]()
        extension = _get_extension_frames(self._volumes)
        for frame in range(self._volumes.start, self._volumes.stop):
            while pending and pending.frames.start <= frame + extension:
                active.append(pending)
                pending = next(tracks, None)
            active = [track for track in active if frame < track.frames.stop]
            present = [(t, frame - t.frames.start) for t in active if frame in t.frames]
            # Each kept person has one face: the track with the most evidence.
            ranked = sorted(present, key=lambda pair: pair[0].weight)
            owners = {int(track.kept_ids[row]): track for track, row in ranked}
            kept_tracks = [track for person_id, track in owners.items() if person_id]
            yield [
                Face(
                    t.boxes[n],
                    t.tight_boxes[n],
                    t in kept_tracks,
                    t.is_visible[n],
                    t.is_detected[n],
                )
                for t, n in present
                if t.is_confirmed[n] or t in kept_tracks
            ]

    def _densify_track(self, track: _Track) -> "_DenseTrack | None":
        table, volumes = track.table, self._volumes
        observed, scores, ids = table[:, 0].astype(int), table[:, 5], table[:, 6].astype(int)
        scales, ranked = get_box_scales(table[:, 1:5]), np.sort(np.r_[0, 0, scores])
        score = max(ranked[-1], ranked[-3] + _REPETITION_BONUS)
        is_large = (scales >= _LARGE_FACE_PIXELS).astype(int)
        min_scores = _MIN_SCORES[is_large, np.array(track.is_on_person)]
        if score < min_scores.min():
            return None
        extension, shot = _get_extension_frames(volumes), get_shot_range(volumes, observed[0])
        start = max(observed[0] - extension, shot.start)
        frames = range(start, min(observed[-1] + extension + 1, shot.stop))
        max_gap = int(_MAX_GAP_SECONDS * volumes.fps) + 1
        confirmed = observed[_compute_local_scores(observed, scores, max_gap) >= min_scores]
        if not len(confirmed):
            return None
        is_confirmed = np.zeros(len(frames), bool)
        for run in np.split(confirmed - start, np.flatnonzero(np.diff(confirmed) > max_gap) + 1):
            is_confirmed[max(run[0] - extension, 0) : run[-1] + extension + 1] = True
        tight_boxes = interpolate_boxes(frames, observed.tolist(), table[:, 1:5])
        kept_ids = np.zeros(len(frames), int)
        for person_id in set(ids.tolist()) - {0}:
            # A face that only passes behind a kept person, who may face away, is not theirs.
            is_kept = self._kept_frames[person_id]
            if 2 * (ids == person_id).sum() > is_kept[observed].sum():
                # A track can jump between two faces, so only its frames inside the mask count.
                is_inside = np.interp(frames, observed, ids == person_id) > 0.5
                kept_ids[is_inside & is_kept[frames.start : frames.stop]] = person_id
        visible_frames = observed[(scores >= _VISIBLE_SCORE) & (score >= _CERTAIN_SCORE)]
        is_visible = maximum_filter1d(np.isin(frames, visible_frames), 3)
        boxes, weight = _smooth_boxes(tight_boxes, volumes.fps), float(scores @ scales)
        flags = is_confirmed, is_visible, np.isin(frames, observed)
        return _DenseTrack(frames, weight, boxes, tight_boxes, kept_ids, *flags)


@dataclass(eq=False)
class _DenseTrack:
    """Each array has a row for each of `frames`."""

    frames: range
    weight: float
    boxes: Boxes
    tight_boxes: Boxes
    kept_ids: NDArray[np.integer]
    is_confirmed: NDArray[np.bool_]
    is_visible: NDArray[np.bool_]
    is_detected: NDArray[np.bool_]


def _get_extension_frames(volumes: Volumes) -> int:
    return max(round(_EXTENSION_SECONDS * volumes.fps), 1)


def _compute_local_scores(frames: NDArray[np.integer], scores: NDArray, radius: int) -> NDArray:
    """Return, for each of `frames`, the score of the detections within `radius` frames."""
    dense = np.zeros(frames[-1] - frames[0] + 1)
    dense[frames - frames[0]] = scores
    best, third = (rank_filter(dense, n, 2 * radius + 1, mode="constant") for n in (-1, -3))
    return np.maximum(best, third + _REPETITION_BONUS)[frames - frames[0]]


def _match_faces(frame: int, faces: Detections, last_rows: NDArray) -> dict[int, int]:
    """Match faces to the tracks' `last_rows`, preferring those of the previous frame."""
    boxes, others = faces[:, :4], last_rows[:, 1:5]
    scales, other_scales = get_box_scales(boxes)[:, None], get_box_scales(others)
    distances = np.linalg.norm(get_box_centers(boxes)[:, None] - get_box_centers(others), axis=2)
    costs = distances / np.maximum(scales, other_scales) + abs(np.log(scales / other_scales))
    costs[faces[:, 4] < _VISIBLE_SCORE] *= _WEAK_COST_FACTOR
    penalties = _GAP_COST * (last_rows[:, 0] < frame - 1)
    totals = np.where(costs < _MAX_MATCH_COST, costs + penalties, _MAX_MATCH_COST + _GAP_COST)
    pairs = zip(*linear_sum_assignment(totals), strict=True)
    return {int(row): int(column) for row, column in pairs if costs[row, column] < _MAX_MATCH_COST}


def _find_enclosing_id(box: Boxes, kept: list[Instance]) -> int:
    """Return the kept id whose mask holds most of the box's center, where a head can be; or 0."""
    center = get_box_centers(box)
    core = create_boxes(center, 0.6 * get_box_sizes(box))
    for person in kept:
        height, width = person.mask.shape
        is_at_head = width > 2 * height or center[1] - person.top < _MAX_FACE_DEPTH * height
        if is_at_head and measure_overlap(person, core) > 0.5:
            return person.id
    return 0


def _smooth_boxes(boxes: Boxes, fps: float) -> Boxes:
    """Return boxes that move and scale smoothly, and contain the input boxes."""
    sigma = _SMOOTHING_SECONDS * fps
    centers = gaussian_filter1d(get_box_centers(boxes), sigma, axis=0, mode="nearest")
    sizes = get_box_sizes(boxes) + 2 * abs(get_box_centers(boxes) - centers)
    # The Gaussian is truncated within the maximum's window, so no size falls below its input.
    radius = max(round(2 * sigma), 1)
    sizes = maximum_filter1d(sizes, 2 * radius + 1, axis=0)
    return create_boxes(centers, gaussian_filter1d(sizes, sigma, axis=0, radius=radius))
