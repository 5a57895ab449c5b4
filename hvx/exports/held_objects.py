"""Decide which detected objects a person holds or wears, and locate them on every frame.

It depends on masks and detections alone, so any export can use it. Only `hide` does.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import center_of_mass

from hvx.boxes import (
    Boxes,
    compute_intersections,
    compute_ious,
    create_boxes,
    get_box_areas,
    get_box_centers,
    get_box_sizes,
)
from hvx.results.evidence import Detections
from hvx.results.volumes import Instance, Volumes

# A person touches an object if their mask enters its box, enlarged by this factor.
_CONTACT_SCALE = 1.3
# A detection with this score shows that an object is one person's, if everyone else's contact area
# is under this fraction of theirs.
_CERTAIN_SCORE, _MAX_RIVAL_FRACTION = 0.9, 0.2
# Detections are linked by their IoU relative to the person, across gaps of up to this duration.
_LINK_IOU, _MAX_GAP_SECONDS = 0.2, 1.6
_EXTENSION_SECONDS = 0.25


@dataclass(eq=False)
class _ObjectTrack:
    """`offsets` are boxes relative to the centroid of the person's mask on each of `frames`."""

    frames: list[int] = field(default_factory=list)
    offsets: list[Boxes] = field(default_factory=list)
    is_owned: bool = False


class HeldObjectTracker:
    """Call `add_pass` for each frame with object detections, in order, and then `get_boxes`.

    An object belongs to a person while it stays in contact with them, provided that on at least one
    pass nobody else could be holding it.
    """

    def __init__(self, volumes: Volumes) -> None:
        self._shots, self._fps = volumes.shots, volumes.fps
        # By person id and second: the tracks that a frame in that second can use or extend.
        self._tracks: dict[tuple[int, int], list[_ObjectTrack]] = defaultdict(list)

    def add_pass(
        self,
        frame: int,
        objects: Detections,
        owners: Sequence[Instance],
        others: Collection[Instance],
        untracked: Boxes,
    ) -> None:
        """Find the objects of `owners`. `untracked` holds the boxes of people who have no mask."""
        for row in objects[np.argsort(-objects[:, 4])]:
            box = row[:4]
            roi = create_boxes(get_box_centers(box), _CONTACT_SCALE * get_box_sizes(box))
            left, top, right, bottom = roi.round().astype(int).tolist()
            contacts = [
                np.count_nonzero(person.extract_region(top, bottom, left, right))
                for person in (*owners, *others)
            ]
            total = sum(contacts) + compute_intersections(roi[None], untracked).sum()
            for person, contact in zip(owners, contacts, strict=False):
                if contact and get_box_areas(box) < person.mask.size:
                    track = self._link_detection(frame, person, box)
                    is_exclusive = total - contact < _MAX_RIVAL_FRACTION * contact
                    track.is_owned |= bool(is_exclusive and row[4] >= _CERTAIN_SCORE)

    def get_boxes(self, frame: int, person: Instance) -> Boxes:
        """Return the (N, 4) boxes of the objects that `person` holds or wears on `frame`."""
        offsets = []
        for track in self._tracks.get((person.id, int(frame / self._fps)), ()):
            nearest = min(max(frame, track.frames[0]), track.frames[-1])
            if track.is_owned and self._is_near(frame, nearest, _EXTENSION_SECONDS):
                index = bisect_left(track.frames, nearest)
                pair = slice(max(index - 1, 0), index + 1)
                columns = np.transpose(track.offsets[pair])
                offsets.append([np.interp(frame, track.frames[pair], c) for c in columns])
        return np.array(offsets) + _compute_origin(person) if offsets else np.zeros((0, 4))

    def _link_detection(self, frame: int, person: Instance, box: Boxes) -> _ObjectTrack:
        seconds, offset = frame / self._fps, box - _compute_origin(person)
        tracks = self._tracks[person.id, int(seconds)]
        active = [t for t in tracks if self._is_near(frame, t.frames[-1], _MAX_GAP_SECONDS)]
        ious = compute_ious(offset[None], np.reshape([t.offsets[-1] for t in active], (-1, 4)))[0]
        track = active[ious.argmax()] if ious.max(initial=0) > _LINK_IOU else _ObjectTrack()
        for second in range(int(seconds - _EXTENSION_SECONDS), int(seconds + _MAX_GAP_SECONDS) + 1):
            if track not in self._tracks[person.id, second]:
                self._tracks[person.id, second].append(track)
        # The detector often returns several boxes for one object.
        if frame not in track.frames[-1:]:
            track.frames.append(frame)
            track.offsets.append(offset)
        return track

    def _is_near(self, frame: int, other: int, seconds: float) -> bool:
        """Return whether two frames are at most `seconds` apart, in one shot."""
        if abs(frame - other) > seconds * self._fps:
            return False
        return bisect_left(self._shots, frame + 1) == bisect_left(self._shots, other + 1)


def _compute_origin(person: Instance) -> Boxes:
    y, x = center_of_mass(person.mask)
    return np.array([person.left + x, person.top + y] * 2)
