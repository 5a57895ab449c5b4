"""Tell coats and racks from people who keep still.

The detector makes the same mistake on every look at an unchanged picture, so its looks do not add
up. Something that has not changed at all, while the rest of the picture has, is scenery unless the
detector is very sure of it. A person who breathes changes; a photograph changes nowhere.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hvx.boxes import Boxes, compute_ious
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import download_tensor, sample_crops
from hvx.settings.pipeline import Settings
from hvx.tracking.association import evidence_of
from hvx.tracking.detection import Detection
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.track import Track

_PATCH = (64, 32)
# A change of grey (0 to 1) that noise and compression do not reach.
_VISIBLE_CHANGE = 0.04


@dataclass(frozen=True)
class Still:
    """How a track's box looked when it was found, for as long as it stays there.

    Attributes:
        patch, inside: the box's grey levels, and the mask in it.
        evidence, looks: the sum of the detector's evidence, and the looks that gave it.
        scenery: whether it has been judged to be no person.
    """

    track: int
    frame: int
    box: Boxes
    patch: NDArray[np.float16]
    inside: NDArray[np.bool_]
    evidence: float = 0
    looks: int = 0
    scenery: bool = False

    @classmethod
    def of(cls, track: int, key: KeyFrame, chunk: Chunk) -> "Still":
        assert key.box is not None
        patch = _patch(chunk, key.frame, key.box).astype(np.float16)
        return cls(track, key.frame, key.box, patch, key.mask_in(key.box, _PATCH))

    def unchanged(self, chunk: Chunk, frame: int, settings: Settings) -> bool:
        changed = abs(_patch(chunk, frame, self.box) - self.patch) > _VISIBLE_CHANGE
        return (changed & self.inside).sum() <= settings.tracking.frozen * self.inside.sum()

    def holds(self, box: Boxes, settings: Settings) -> bool:
        return bool(compute_ious(self.box[None], box[None]) > settings.tracking.same)


def judge(
    stills: Sequence[Still],
    tracks: Sequence[Track],
    matches: Mapping[int, Detection],
    chunk: Chunk,
    frame: int,
    alive: bool,
    settings: Settings,
) -> tuple[list[Still], list[int]]:
    """Add a look. Return what is scenery or may yet prove to be, and the tracks to withdraw.

    `alive` is whether anything in the picture has changed since the last look.
    """
    own, false = settings.tracking, []
    kept, known = [one for one in stills if one.scenery], _in_place(stills, chunk, frame, settings)
    boxes = {track.number: track.boxes[-1] for track in tracks}
    for still in stills:
        if still.track not in boxes or not still.holds(boxes[still.track], settings):
            continue
        # A passer-by made known scenery look new for a moment.
        if any(old.holds(still.box, settings) for old in known):
            false.append(still.track)
            continue
        evidence = still.evidence + evidence_of(matches.get(still.track), chunk.size, settings)
        looks = still.looks + 1
        doubted = frame - still.frame >= own.still * chunk.fps and evidence < own.alive * looks
        scenery = alive and doubted and still.unchanged(chunk, frame, settings)
        kept.append(replace(still, evidence=evidence, looks=looks, scenery=scenery))
        false += [still.track] if scenery else []
    return kept, false


def without(
    found: list[Detection], stills: Sequence[Still], chunk: Chunk, frame: int, settings: Settings
) -> list[Detection]:
    """Return the detections that are not on scenery. Scenery that moves is a person after all."""
    known = _in_place(stills, chunk, frame, settings)
    return [one for one in found if not any(still.holds(one.box, settings) for still in known)]


def _in_place(stills: Sequence[Still], chunk: Chunk, frame: int, settings: Settings) -> list[Still]:
    return [one for one in stills if one.scenery and one.unchanged(chunk, frame, settings)]


def _patch(chunk: Chunk, frame: int, box: Boxes) -> NDArray[np.float32]:
    window = np.r_[np.floor(box[:2]), np.ceil(box[2:])].clip(0, chunk.size * 2).astype(int)
    gray = sample_crops([chunk[frame]], window[None], _PATCH)[0].mean(0)
    return download_tensor(gray).numpy().copy()
