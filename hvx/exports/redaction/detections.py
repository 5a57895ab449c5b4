"""Match person detections to masks one to one, and find the people whom no mask accounts for."""

from bisect import bisect_left, bisect_right
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from hvx.boxes import Boxes, compute_intersections, compute_ious, get_box_areas, get_box_sizes
from hvx.exports.redaction.box_propagation import get_box_scales, match_box
from hvx.exports.redaction.heads import estimate_heads_from_boxes
from hvx.exports.visible_spans import get_instance_box
from hvx.results.evidence import Detections
from hvx.results.volumes import Instance

_MATCH_IOU, DUPLICATE_IOU, _PART_OVERLAP = 0.4, 0.7, 0.3
# A lower score needs a second detection in an adjacent pass, and never overrides a kept mask.
CERTAIN_SCORE = 0.9
# Only people under this many typical scales are detected with a lower score.
_LARGE_SCALE_FACTOR = 1.5
# A strip of a kept mask's box beyond its detection is another person's if it is this fraction of
# the box, and an unmatched detection whose head is in the mask covers this fraction of the strip.
_MIN_STRIP_FRACTION, _MIN_STRIP_OVERLAP = 0.15, 0.6
_INWARD = np.array([1, 1, -1, -1])


class DetectionMatcher:
    """Call `add_pass` for each frame on which the person detector ran, in order."""

    def __init__(self, typical_scale: float) -> None:
        self._large_scale = _LARGE_SCALE_FACTOR * typical_scale
        self.unmatched: dict[int, Detections] = {}
        # By kept id and frame of a pass: the untrusted fraction of its box at each edge.
        self._insets: dict[int, dict[int, Boxes]] = defaultdict(dict)
        self._pass_frames: list[int] = []

    def add_pass(
        self, frame: int, detections: Detections, hidden: list[Instance], kept: list[Instance]
    ) -> None:
        boxes = np.reshape([get_instance_box(person) for person in (*kept, *hidden)], (-1, 4))
        ious = compute_ious(boxes, detections[:, :4])
        pairs = zip(*linear_sum_assignment(ious * (ious > _MATCH_IOU), maximize=True), strict=True)
        matches = {row: column for row, column in pairs if ious[row, column] > _MATCH_IOU}
        # The detector often returns a second box for one person.
        known = detections[list(matches.values()), :4]
        is_new = compute_ious(detections[:, :4], known).max(1, initial=0) <= DUPLICATE_IOU
        # It also returns weak boxes around parts of a person.
        for index in np.flatnonzero(is_new & (detections[:, 4] < CERTAIN_SCORE)):
            overlaps = (
                measure_overlap(person, detections[index, :4]) for person in (*kept, *hidden)
            )
            is_new[index] = max(overlaps, default=0) < _PART_OVERLAP
        self.unmatched[frame] = unmatched = self.drop_implausible(detections[is_new])
        self._pass_frames.append(frame)
        rivals = unmatched[unmatched[:, 4] >= CERTAIN_SCORE, :4]
        for row, person in enumerate(kept):
            if row in matches and detections[matches[row], 4] >= CERTAIN_SCORE:
                heads = estimate_heads_from_boxes(rivals)
                is_exposed = np.array(
                    [measure_overlap(person, b) > _PART_OVERLAP for b in heads], bool
                )
                insets = _measure_insets(
                    boxes[row], detections[matches[row], :4], rivals[is_exposed]
                )
                if insets.any():
                    self._insets[person.id][frame] = insets

    def drop_implausible(self, detections: Detections) -> Detections:
        is_small = get_box_scales(detections[:, :4]) < self._large_scale
        return detections[is_small | (detections[:, 4] >= CERTAIN_SCORE)]

    def get_confirmed_boxes(self) -> dict[int, Boxes]:
        """Return each pass's unmatched boxes, except weak ones that no adjacent pass repeats."""
        confirmed = {}
        for index, frame in enumerate(frames := self._pass_frames):
            adjacent = [n for n in frames[max(index - 1, 0) : index + 2] if n != frame]
            is_confirmed = [
                row[4] >= CERTAIN_SCORE
                or any(match_box(row[:4], self.unmatched[n][:, :4]) is not None for n in adjacent)
                for row in self.unmatched[frame]
            ]
            confirmed[frame] = self.unmatched[frame][np.array(is_confirmed, bool), :4]
        return confirmed

    def get_untrusted_strips(self, frame: int, person: Instance) -> list[Boxes]:
        """Return the parts of a kept mask's box that an adjacent pass gave to another person."""
        frames, insets = self._pass_frames, self._insets.get(person.id, {})
        adjacent = frames[max(bisect_right(frames, frame) - 1, 0) : bisect_left(frames, frame) + 1]
        fractions = np.max([np.zeros(4), *(insets[n] for n in adjacent if n in insets)], 0)
        return list(_compute_strips(np.array(get_instance_box(person)), fractions)[fractions > 0])


def measure_overlap(person: Instance, box: Boxes) -> float:
    """Return the fraction of `box` that the person's mask covers."""
    offset, limits = np.array([person.left, person.top] * 2), person.mask.shape[::-1] * 2
    left, top, right, bottom = (box - offset).round().clip(0, limits).astype(int).tolist()
    area = max(float(get_box_areas(box.round())), 1)
    return np.count_nonzero(person.mask[top:bottom, left:right]) / area


def _measure_insets(mask_box: Boxes, detection: Boxes, rivals: Boxes) -> NDArray[np.floating]:
    fractions = ((detection - mask_box) * _INWARD / np.tile(get_box_sizes(mask_box), 2)).clip(0, 1)
    strips = _compute_strips(mask_box, fractions)
    overlaps = compute_intersections(strips, rivals).max(1, initial=0)
    is_claimed = overlaps > _MIN_STRIP_OVERLAP * get_box_areas(strips)
    # The top and bottom strips are more often the person's own limbs.
    return fractions * (is_claimed & (fractions > _MIN_STRIP_FRACTION)) * [1, 0, 1, 0]


def _compute_strips(box: Boxes, fractions: NDArray[np.floating]) -> Boxes:
    """Return the (4, 4) strips along the left, top, right and bottom edges of `box`."""
    strips = np.tile(box, (4, 1)).astype(float)
    inner = box + fractions * _INWARD * np.tile(get_box_sizes(box), 2)
    strips[range(4), [2, 3, 0, 1]] = inner
    return strips
