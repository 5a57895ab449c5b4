"""Which detection is which track's, what that proves, and whose a new mask is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import logit

from hvx.boxes import compute_intersections, compute_ious, get_box_areas
from hvx.runtime.chunks import Chunk
from hvx.settings.pipeline import Settings
from hvx.tracking.detection import Detection, Size, boxes_of, wanted
from hvx.tracking.keyframes import KeyFrame, likeness, overlaps, union_in
from hvx.tracking.track import RECENT, Status, Track

# What a mask loses, beside its likeness and quality, when its area changes by a factor of e.
_JUMP = 0.3


def associate(
    tracks: Sequence[Track], detections: Sequence[Detection], settings: Settings
) -> dict[int, Detection]:
    """Return track number -> detection, by the overlap of their boxes and by the user's ids.

    As in ByteTrack, sure detections go first, and weak ones to the tracks that are left.
    """
    if not tracks or not detections:
        return {}
    overlap = compute_ious(np.stack([track.boxes[-1] for track in tracks]), boxes_of(detections))
    overlap *= np.equal.outer([t.given for t in tracks], [one.given for one in detections])
    # A track with no mask is where it was at the last look, and has moved since.
    overlap *= overlap >= [[settings.detector.match / (2 - track.followed)] for track in tracks]
    overlap *= [1 + (one.score >= settings.detector.min_score) for one in detections]
    overlap *= np.array([[1 + track.followed] for track in tracks])
    pairs = zip(*linear_sum_assignment(overlap, maximize=True), strict=True)
    return {tracks[t].number: detections[n] for t, n in pairs if overlap[t, n]}


def is_new(found: Detection, seen: Sequence[Track], size: Size, settings: Settings) -> bool:
    """Whether a box may hold someone who is wanted, beside those whom its look has `seen`."""
    if not wanted(found.box, size, settings.follow):
        return False
    if found.score >= settings.detector.certain:
        return True
    # A box round a known person adds their bicycle or their bag, and one on them is a part.
    known = np.reshape([track.boxes[-1] for track in seen], (-1, 4))
    held = compute_intersections(found.box[None], known)[0]
    min_overlap = settings.tracking.same * get_box_areas(found.box)
    around = held > np.maximum(min_overlap, 0.9 * get_box_areas(known))
    covered = union_in(found.box, (16, 16), [track.keys[-1] for track in seen]).mean()
    return not around.any() and covered <= settings.keyframes.covered


def is_gone(
    hidden: Track, visible: Sequence[Track], frame: int, chunk: Chunk, settings: Settings
) -> bool:
    """Whether to stop looking for someone: they are long gone, out of the frame, or found anew."""

    def looks(track: Track) -> np.ndarray:
        return np.sum([key.signature * key.area for key in track.keys], 0)

    box, away = hidden.expected_box(frame), frame - hidden.frames[-1]
    inside = compute_intersections(box[None], np.array([[0, 0, *chunk.size]]))[0, 0]
    if away > settings.tracking.patience * chunk.fps or inside < 0.7 * get_box_areas(box):
        return True
    since = hidden.frames[-1] - settings.reid.handover
    newer = (t for t in visible if t.number > hidden.number and t.frames[0] > since)
    return any(likeness(looks(hidden), looks(track)) >= settings.same_person for track in newer)


def evidence_of(found: Detection | None, size: Size, settings: Settings) -> float:
    """Return the log odds that a look adds, on a (width, height) frame.

    A large person leaves the detector in no doubt, so a middling score means less on a large box.
    """
    own = settings.tracking
    if found is None:
        return -own.miss
    score, usual = logit(np.clip([found.score, settings.detector.min_score], 0.01, 0.995))
    larger = np.log2(found.size(size) / settings.detector.small).clip(-2, 1)
    return float(max(score - usual + own.start - own.size * larger, -own.miss / 2))


def weigh(
    track: Track, found: Detection | None, frame: int, size: Size, settings: Settings
) -> Track:
    """Return a track after a look of the detector, which may have ended it."""
    own, evidence = settings.tracking, evidence_of(found, size, settings)
    if evidence < 0 and track.followed:
        key = track.keys[-1]
        # The less of a person shows, the likelier the detector is to miss them.
        shown = np.sqrt(key.area / (size[0] * size[1])) / (settings.detector.small / 2)
        trusted = track.support >= own.confirm and key.confidence > own.sure
        evidence *= min(max(shown, 0.25), 1) / (1 + trusted)
    track = track.weighed(frame, evidence, own.most)
    if track.followed:
        track = replace(track, keys=[*track.keys[:-1], compared(track.keys[-1], found)])
    if found and not track.followed:
        track = track.at(frame, found.box)
    return track if track.evidence > 0 else track.ended(track.support >= own.confirm)


def compared(key: KeyFrame, found: Detection | None) -> KeyFrame:
    """Return a key frame that says how well its detection bears it out."""
    if found is None or key.box is None:
        return replace(key, detected=0)
    iou = float(compute_ious(key.box[None], found.box[None])[0, 0])
    return replace(key, detected=found.score * iou)


class Claim(NamedTuple):
    """A prompted mask restarts the track `owner`, and ends those that had only parts of it."""

    owner: int
    parts: list[int]


def claim(
    key: KeyFrame, track: Track, visible: Sequence[Track], seen: set[int], settings: Settings
) -> Claim | None:
    """Say whose a mask is that `track`'s detection prompted, or None if it is not to be used.

    `seen` numbers the tracks that have detections of their own, and so are someone else.
    """
    if key.box is None:
        return None
    others = [other for other in visible if other.number != track.number]
    if track.given >= 0:
        same = [other.number for other in others if other.given == track.given]
        return Claim(min([track.number, *same]), [])
    covered, iou = overlaps(key, [other.keys[-1] for other in others])
    within = covered * key.area / [other.keys[-1].area for other in others]
    unseen = np.array([other.number not in seen for other in others], bool)
    is_part = unseen & ((within > settings.keyframes.covered) | (iou > settings.tracking.mend))
    if covered[~is_part].sum() > settings.tracking.claimed / (1 + track.followed):
        return None
    parts = [other for other, part in zip(others, is_part, strict=True) if part]
    if track.followed or not parts:
        return Claim(track.number, [other.number for other in parts])
    owner = max(parts, key=lambda other: other.support)
    return Claim(owner.number, [other.number for other in [track, *parts] if other is not owner])


def settle(
    moved: Sequence[tuple[Track, KeyFrame]], resting: Sequence[Track], settings: Settings
) -> dict[int, KeyFrame]:
    """Return track number -> key frame. Of two tracks on one body, the steadier keeps it.

    A hidden person's mask is drawn to whoever hides them, and a mask spreads to like clothes.
    """

    def continues(track: Track, key: KeyFrame) -> float:
        if key.box is None or not (before := track.shown[-RECENT:]):
            return 0
        alike = likeness(np.sum([old.signature for old in before], 0), key.signature)
        jump = abs(np.log(key.area / before[-1].area))
        return alike + key.quality - _JUMP * jump + 0.1 * (track.status == Status.VISIBLE)

    own, keys = settings.tracking, dict[int, KeyFrame]()
    for track, key in sorted(moved, key=lambda pair: -continues(*pair)):
        _, iou = overlaps(key, [*keys.values(), *(other.keys[-1] for other in resting)])
        key, whole = key.absent() if iou.max(initial=0) > own.same else key, key.area
        for other in keys.values():
            if overlaps(key, [other])[0][0] * whole > own.claimed * min(whole, other.area):
                key = key.without(other)
        keys[track.number] = key if key.area > (1 - own.same) * whole else key.absent()
    return keys
