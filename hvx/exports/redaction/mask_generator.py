"""Decide what to redact on each frame, from masks, faces and person detections."""

import math
from array import array
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from hvx.boxes import Boxes, compute_ious, get_box_sizes
from hvx.exports.held_objects import HeldObjectTracker
from hvx.exports.redaction import heads
from hvx.exports.redaction.box_propagation import (
    TYPICAL_SCALE_FRACTION,
    BoxPropagator,
    get_box_scales,
    get_shot_range,
)
from hvx.exports.redaction.canvas import RedactionCanvas, RedactionMask
from hvx.exports.redaction.detections import (
    CERTAIN_SCORE,
    DUPLICATE_IOU,
    DetectionMatcher,
    measure_overlap,
)
from hvx.exports.redaction.face_tracks import Face, FaceTracker
from hvx.exports.redaction.risks import RiskLog
from hvx.exports.redaction.selection import KeptPeople
from hvx.exports.visible_spans import get_instance_box
from hvx.results.volumes import Instance, Volumes

# The margin around a mask, and its increase at confidence 0. Small masks have a larger relative
# error, so the unit is the geometric mean of the box's scale and the typical scale.
_MARGIN, _UNCERTAINTY_MARGIN = 0.01, 0.15
# The margin around a head's mask at confidence 1, in scales of the head.
_HEAD_MARGIN = 0.05
# A face with this IoU belongs to a head.
_MIN_FACE_HEAD_IOU = 0.1
# The margin also includes the distance that the box moves in this time.
_MOTION_MARGIN_SECONDS = 0.01
# A mask may be incomplete, so a person's scale is the maximum within this time.
_SCALE_RADIUS_SECONDS = 0.5
# An unassigned mask is superseded if the people's masks cover this fraction of it.
_SUPERSEDED_FRACTION = 0.7
# Corner radii, as fractions of a box's short side.
_BODY_ROUNDNESS, _HEAD_ROUNDNESS, _FIXED_ROUNDNESS = 0.25, 0.6, 0.1
# A head spans fewer cells than a body: its cell size is that of a region this many times as large.
_HEAD_SCALE_FACTOR = 1.3
# A kept person's mask may expose this fraction of another person's face.
_MAX_EXPOSED_FRACTION = 0.08
# A face that a kept mask covers less than this is partly occluded, which explains a low score.
_MAX_OCCLUDED_FRACTION = 0.6
# Where one track of a face ends and the next begins, both have a box.
_SAME_FACE_IOU = 0.4
_MAX_FACE_DEPTH_WIDTHS, _RIVAL_HOLD_SECONDS = 1.3, 0.25
# The weights of risks. An identity switch would expose a whole person.
_IDENTITY_RISK, _INTRUSION_RISK = 10, 5


class RedactionMaskGenerator:
    """Reads the masks once on construction, and again to yield a `RedactionMask` per frame.

    Args:
        region: `body` or `head`.
        fixed_boxes: regions to redact on every frame, kept people included.
        held_objects: whether to spare what kept people hold or wear.

    Attributes:
        risks: complete once the last mask has been yielded.
    """

    def __init__(
        self,
        volumes: Volumes,
        kept: KeptPeople,
        region: str = "body",
        fixed_boxes: Sequence[Sequence[float]] = (),
        held_objects: bool = True,
    ) -> None:
        self._volumes, self._kept = volumes, kept
        self._fixed_boxes = np.reshape(fixed_boxes, (-1, 4)).clip(
            0, (volumes.width, volumes.height) * 2
        )
        self._propagator, self._face_tracker = BoxPropagator(volumes), FaceTracker(volumes)
        self._typical_scale = TYPICAL_SCALE_FRACTION * min(volumes.width, volumes.height)
        self._matcher, self.risks = DetectionMatcher(self._typical_scale), RiskLog(volumes.fps)
        self._has_faces = volumes.store.evidence.get_frame(volumes.start).faces is not None
        # Without faces, a head's position is too uncertain to hide only that.
        self._region = region if self._has_faces else "body"
        # No other person's head is ever spared, and `head` draws nothing else.
        self._spares_objects = held_objects and self._has_faces and region == "body"
        self._object_tracker = HeldObjectTracker(volumes)
        # By person id: frames, scales and speeds.
        self._tracks: dict[int, tuple[NDArray, NDArray, NDArray]] = {}
        self._collect_tracks()

    def __iter__(self) -> Generator[RedactionMask]:
        volumes = self._volumes
        boxes, faces = self._propagator.generate_boxes(), self._face_tracker.generate_faces()
        for frame in range(volumes.start, volumes.stop):
            yield self._draw_frame(frame, next(boxes), next(faces))

    def _draw_frame(self, frame: int, boxes: Boxes, faces: list[Face]) -> RedactionMask:
        canvas = RedactionCanvas(self._volumes.width, self._volumes.height)
        hidden, kept = self._partition_people(frame)
        kept_faces = np.reshape([face.box for face in faces if face.is_kept], (-1, 4))
        for person in hidden:
            if self._region == "body":
                self._draw_person(canvas, frame, person)
            else:
                self._draw_masked_head(canvas, person, faces)
        if self._region == "body":
            for box in boxes:
                canvas.draw_box(box, _BODY_ROUNDNESS)
        else:
            for box in heads.estimate_heads_from_boxes(boxes):
                canvas.draw_box(box, _BODY_ROUNDNESS, _HEAD_SCALE_FACTOR)
        for person in kept:
            for box in self._matcher.get_untrusted_strips(frame, person):
                self._draw_intrusion(canvas, frame, box, [person], "a second person")
        # A second person's region spares the kept faces, and a second face does not.
        canvas.clear_overrides(kept_faces)
        for face in (face for face in faces if not face.is_kept):
            _draw_head(canvas, heads.expand_face_to_head(face.box))
            if kept and not (compute_ious(face.box[None], kept_faces) > _SAME_FACE_IOU).any():
                self._cover_face(canvas, frame, face, kept)
        if kept and not self._has_faces:
            for box in self._find_rival_regions(frame):
                self._draw_intrusion(canvas, frame, box, kept, "a second person")
        held = [box for person in kept for box in self._object_tracker.get_boxes(frame, person)]
        if held:
            head_boxes = [
                *(heads.expand_face_to_head(face.box) for face in faces if not face.is_kept),
                *(heads.estimate_head_from_mask(person, self._volumes.width) for person in hidden),
                *heads.estimate_heads_from_boxes(boxes),
            ]
            canvas.spare_objects(np.array(held), hidden, np.reshape(head_boxes, (-1, 4)))
        mask = canvas.render_mask(kept, hidden)
        return self._add_fixed_boxes(mask) if len(self._fixed_boxes) else mask

    def _draw_person(self, canvas: RedactionCanvas, frame: int, person: Instance) -> None:
        volumes = self._volumes
        frames, scales, speeds = self._tracks[person.id]
        row = np.searchsorted(frames, frame)
        fraction = _MARGIN + _UNCERTAINTY_MARGIN * (1 - person.confidence)
        margin = fraction * math.sqrt(self._typical_scale * scales[row])
        margin += _MOTION_MARGIN_SECONDS * volumes.fps * speeds[row]
        if self._is_incomplete(person):
            person = replace(person, mask=np.ones_like(person.mask))
        canvas.draw_mask(person, margin, scales[row])

    def _draw_masked_head(
        self, canvas: RedactionCanvas, person: Instance, faces: list[Face]
    ) -> None:
        """Draw the head that the mask implies, unless a certain face locates it more precisely."""
        box = heads.estimate_head_from_mask(person, self._volumes.width)
        # A face elsewhere on the mask may be a neighbor's.
        if any(
            compute_ious(face.box[None], box[None]) > _MIN_FACE_HEAD_IOU
            and measure_overlap(person, face.box) > 0.5
            for face in faces
            if face.is_visible
        ):
            return None
        if self._is_incomplete(person) or not (head := heads.crop_to_head(person, box)):
            return _draw_head(canvas, box)
        scale = float(get_box_scales(box))
        fraction = _HEAD_MARGIN + _UNCERTAINTY_MARGIN * (1 - person.confidence)
        canvas.draw_mask(head, fraction * scale, _HEAD_SCALE_FACTOR * scale)

    def _is_incomplete(self, person: Instance) -> bool:
        """Return whether the mask fills less of its box than the box fills of the frame.

        In a close-up, a high-confidence mask may contain only hair, clothes or the wall.
        """
        return person.mask.mean() < person.mask.size / (self._volumes.width * self._volumes.height)

    def _cover_face(
        self, canvas: RedactionCanvas, frame: int, face: Face, kept: list[Instance]
    ) -> None:
        """Prevent the kept people's masks from exposing another person's face."""
        canvas.protect_boxes(face.tight_box[None])
        overlap = max(measure_overlap(person, face.tight_box) for person in kept)
        if face.is_visible or (face.is_detected and overlap < _MAX_OCCLUDED_FRACTION):
            self._draw_intrusion(canvas, frame, face.tight_box, kept, "a second face")

    def _draw_intrusion(
        self, canvas: RedactionCanvas, frame: int, box: Boxes, kept: list[Instance], subject: str
    ) -> None:
        """Redact `box` even where it lies inside a kept person's mask."""
        fractions = [measure_overlap(person, box) for person in kept]
        if max(fractions) > _MAX_EXPOSED_FRACTION:
            canvas.draw_box(box, _BODY_ROUNDNESS, _HEAD_SCALE_FACTOR, overrides_kept=True)
        if max(fractions) >= 0.5:
            reason = f"{subject} in kept id {kept[int(np.argmax(fractions))].id} is hidden"
            self.risks.record_risk(frame, box, _INTRUSION_RISK, reason)

    def _find_rival_regions(self, frame: int) -> Boxes:
        """Return the top of each unmatched detection near `frame`, deep enough for any face."""
        radius, shot = (
            round(_RIVAL_HOLD_SECONDS * self._volumes.fps),
            get_shot_range(self._volumes, frame),
        )
        frames = range(max(frame - radius, shot.start), min(frame + radius + 1, shot.stop))
        rows: Boxes = np.vstack([self._matcher.unmatched.get(n, np.zeros((0, 5))) for n in frames])
        boxes = rows[rows[:, 4] >= CERTAIN_SCORE, :4]
        widths, heights = get_box_sizes(boxes).T
        boxes[:, 3] = boxes[:, 1] + np.minimum(heights, _MAX_FACE_DEPTH_WIDTHS * widths)
        return boxes

    def _add_fixed_boxes(self, mask: RedactionMask) -> RedactionMask:
        canvas = RedactionCanvas(self._volumes.width, self._volumes.height)
        for box in self._fixed_boxes:
            canvas.draw_box(box, _FIXED_ROUNDNESS)
        fixed = canvas.render_mask([], [])
        alpha, levels = np.maximum(mask.alpha, fixed.alpha), np.maximum(mask.levels, fixed.levels)
        return RedactionMask(alpha, levels, mask.step)

    def _partition_people(self, frame: int) -> tuple[list[Instance], list[Instance]]:
        """Return the instances to hide, and those to keep.

        A track that a correction or `follow.top` dropped may be a real person, so it is hidden too,
        with its negated track id as its id.
        """
        people, hidden, kept = self._volumes.instances(frame), list[Instance](), list[Instance]()
        for person in people:
            is_hidden = person.id not in self._kept or any(
                frame in r for r in self._kept[person.id]
            )
            (hidden if is_hidden else kept).append(person)
        for patch in self._volumes.store.get_unassigned_patches(frame, self._volumes.revision):
            mask = patch.decode_mask()
            dropped = Instance(
                -abs(patch.track), patch.left, patch.top, mask, patch.confidence, False
            )
            (left, top, right, bottom), remainder = get_instance_box(dropped), mask.copy()
            for person in people:
                remainder &= ~person.extract_region(top, bottom, left, right)
            if np.count_nonzero(remainder) > (1 - _SUPERSEDED_FRACTION) * np.count_nonzero(mask):
                hidden.append(replace(dropped, mask=remainder).trim_mask())
        return hidden, kept

    def _collect_tracks(self) -> None:
        volumes, store = self._volumes, self._volumes.store
        buffers: dict[int, array] = defaultdict(lambda: array("i"))
        candidates: dict[int, Boxes] = {}
        last_frames: dict[int, int] = {}
        for frame in range(volumes.start, volumes.stop):
            hidden, kept = self._partition_people(frame)
            for person in hidden:
                buffers[person.id].extend((frame, *(box := get_instance_box(person))))
                if person.id in self._kept:
                    reason = f"kept id {person.id} may be someone else, and is hidden"
                    self.risks.record_risk(frame, np.array(box), _IDENTITY_RISK, reason)
            for person in kept:
                if last_frames.get(person.id, frame) < frame - (frame not in volumes.shots):
                    reason = f"kept id {person.id} reappears, maybe as another person"
                    box_array = np.array(get_instance_box(person))
                    self.risks.record_risk(frame, box_array, _IDENTITY_RISK, reason)
            last_frames |= {person.id: frame for person in (*hidden, *kept)}
            _, faces, people, objects = store.evidence.get_frame(frame)
            if people is not None:
                self._matcher.add_pass(frame, people, hidden, kept)
                if objects is not None and kept and self._spares_objects:
                    rivals = self._matcher.unmatched[frame][:, :4]
                    self._object_tracker.add_pass(frame, objects, kept, hidden, rivals)
            if rows := store.get_candidates(frame, frame + 1):
                scored = np.array([row[1:] for row in rows], np.float32)
                scored = self._matcher.drop_implausible(scored) if faces is not None else scored
                candidates[frame] = _drop_kept_boxes(scored[:, :4], kept)
            if faces is not None:
                # An untracked person stays near where the last pass detected them.
                untracked = next(reversed(self._matcher.unmatched.values()), faces[:0])[:, :4]
                boxes = [*map(get_instance_box, hidden), *untracked]
                self._face_tracker.add_frame(frame, faces, kept, np.reshape(boxes, (-1, 4)))
        self._add_untracked_people(candidates)
        for person_id, buffer in buffers.items():
            table = np.frombuffer(buffer, np.intc).reshape(-1, 5)
            self._add_track(person_id, table[:, 0], table[:, 1:].astype(np.float32))

    def _add_untracked_people(self, candidates: dict[int, Boxes]) -> None:
        """Propagate the unmatched detections, and the tracker's own `candidates`."""
        passes = self._matcher.get_confirmed_boxes()
        self._propagator.add_candidates(passes)
        self._propagator.add_candidates(candidates, is_rescanned=bool(passes))
        for frame, boxes in (*passes.items(), *candidates.items()):
            for box in boxes:
                self.risks.record_risk(frame, box, 1, "a likely person has no track")

    def _add_track(self, person_id: int, frames: NDArray[np.intc], boxes: Boxes) -> None:
        volumes = self._volumes
        self._propagator.add_track(frames, boxes)
        is_break = (np.diff(frames) != 1) | np.isin(frames[1:], volumes.shots)
        distances = np.hypot(*np.diff(boxes[:, :2] + boxes[:, 2:], axis=0).T) / 2 * ~is_break
        speeds = np.maximum(np.r_[distances, 0], np.r_[0, distances])
        window = 2 * round(_SCALE_RADIUS_SECONDS * volumes.fps) + 1
        self._tracks[person_id] = frames, maximum_filter1d(get_box_scales(boxes), window), speeds
        is_interior = (boxes[:, 0] > 1) & (boxes[:, 2] < volumes.width - 1)
        ends = (np.r_[True, is_break], 0, "begins"), (np.r_[is_break, True], 1, "ends")
        for is_end, offset, verb in ends:
            is_at_cut = np.isin(frames + offset, [*volumes.shots, volumes.stop])
            for row in np.flatnonzero(is_end & is_interior & ~is_at_cut):
                self.risks.record_risk(frames[row], boxes[row], 1, f"a track {verb} in mid-frame")


def _draw_head(canvas: RedactionCanvas, box: Boxes) -> None:
    canvas.draw_box(box, _HEAD_ROUNDNESS, _HEAD_SCALE_FACTOR)


def _drop_kept_boxes(boxes: Boxes, kept: list[Instance]) -> Boxes:
    kept_boxes = np.reshape([get_instance_box(person) for person in kept], (-1, 4))
    return boxes[(compute_ious(boxes, kept_boxes) <= DUPLICATE_IOU).all(1)]
