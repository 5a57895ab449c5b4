"""Carry a prompted mask back in time: a new person's, or a better one of someone known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hvx.boxes import Boxes, compute_ious
from hvx.runtime.tasks import Task
from hvx.settings.pipeline import Settings
from hvx.tracking.association import associate, weigh
from hvx.tracking.detection import Detection
from hvx.tracking.follow import follow
from hvx.tracking.keyframes import KeyFrame, overlaps
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import Status, Track

# Box IoU at which a trace has run into someone who was followed at the time.
_MET = 0.5
# Mask IoU at which a key frame needs no mending.
_ALIKE = 0.95


class Past(NamedTuple):
    """What is known of the frames that a trace runs through.

    Attributes:
        limit: the earliest frame that it may reach.
        looks: rows of frame, box and score, from the detector.
        places: rows of frame, track and box, for those whose key frames are no longer kept.
    """

    limit: int
    tracks: Sequence[Track]
    looks: Boxes
    places: Boxes


def backtrack(
    segmenter: Segmenter, track: Track, past: Past, small: bool, settings: Settings
) -> Task[Track]:
    """Return a track with key frames from before its first.

    The detector's earlier looks are weighed as the trace passes them, as later ones will be.
    """
    first, own, chunk = track.keys[0], settings.keyframes, segmenter.chunk
    nearest = [] if first.memory is None or first.memory is track.memories[0] else [first.memory]
    backward = replace(track, keys=[first], frames=track.frames[:1], boxes=track.boxes[:1])
    memories = [track.memories[0], *nearest]
    backward = replace(backward, status=Status.VISIBLE, confirmed=first.frame, memories=memories)
    others = [other for other in past.tracks if other.number != track.number]
    places = past.places[past.places[:, 1] != track.number]
    while backward.status == Status.VISIBLE and (frame := backward.keys[-1].frame) > past.limit:
        frame = max(frame - 1 - (frame - 1 - chunk.run_start) % own.stride, past.limit)
        key, near = (yield from follow(segmenter, backward, frame, small)), _near(others, frame)
        taken = _is_taken(key, near, places, own.covered)
        backward = backward.advanced(key.absent() if taken else key, own.memories)
        if backward.status == Status.VISIBLE and len(seen := past.looks[past.looks[:, 0] == frame]):
            shown = {n: k for n, k in near.items() if k.box is not None}
            rivals = [Track(n, Status.VISIBLE).advanced(k, 0) for n, k in shown.items()]
            detections = [Detection(row[1:5], row[5]) for row in seen]
            found = associate([backward, *rivals], detections, settings)
            backward = weigh(backward, found.get(track.number), frame, chunk.size, settings)
    # A trace that the looks have ended had lost the person when they last spoke for it.
    kept = [k for k in backward.keys[1:] if backward.followed or k.frame >= backward.confirmed]
    return replace(track.preceded(kept), support=backward.support)


def retrace(segmenter: Segmenter, track: Track, settings: Settings) -> Task[Track]:
    """Return a track whose last key frame has mended those before it, as far back as they differ.

    A first prompt may take only the legs, say. Otherwise the mask would jump where it is mended.
    """
    frames, boxes = track.frames[-1:], track.boxes[-1:]
    backward = replace(track, keys=track.keys[-1:], frames=frames, boxes=boxes)
    for old in track.keys[-2::-1]:
        if old.frame <= track.done or old.box is None:
            break
        key = yield from follow(segmenter, backward, old.frame)
        if not settings.tracking.mend < overlaps(key, [old])[1][0] < _ALIKE:
            break
        backward = backward.advanced(key, settings.keyframes.memories)
        track = track.revised(replace(key, detected=old.detected))
    return track


def with_places(places: Boxes, tracks: Sequence[Track], since: int) -> Boxes:
    """Add where the tracks have been, and forget the places from before frame `since`."""
    rows = [
        [frame, track.number, *box]
        for track in tracks
        for frame, box in zip(track.frames, track.boxes, strict=True)
        if track.keys
    ]
    places = np.concatenate([places, np.reshape(rows, (-1, 6))])
    return np.unique(places[places[:, 0] >= since], axis=0)


def _near(tracks: Sequence[Track], frame: int) -> dict[int, KeyFrame]:
    """Return the nearest key frame of each track that was followed at the time."""
    return {
        track.number: min(track.keys, key=lambda key: abs(key.frame - frame))
        for track in tracks
        if track.keys[0].frame <= frame and (track.followed or frame <= track.keys[-1].frame)
    }


def _is_taken(key: KeyFrame, near: dict[int, KeyFrame], places: Boxes, covered: float) -> bool:
    """Whether a mask lies on someone else: by their masks while those are kept, then by boxes."""
    if key.box is None:
        return False
    if overlaps(key, list(near.values()))[0].sum() > covered:
        return True
    for other in np.setdiff1d(places[:, 1], list(near)):
        frames, _, boxes = np.split(places[places[:, 1] == other], [1, 2], 1)
        then = boxes[[np.abs(frames - key.frame).argmin()]]
        if frames[0, 0] <= key.frame <= frames[-1, 0] and compute_ious(key.box[None], then) > _MET:
            return True
    return False
