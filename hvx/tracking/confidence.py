"""How far a key frame's mask can be trusted, from 0 to 1."""

import numpy as np

from hvx.tracking.keyframes import KeyFrame, likeness
from hvx.tracking.track import RECENT, Track

# Pixels under which the mask model has had little to go on, though it does not know that.
_AMPLE = 2500
# Likeness to a track's detected masks: most wrong masks have less than the first, and most right
# ones more than the second.
_STRAYED, _SAME = 0.85, 0.92


def key_confidence(track: Track, key: KeyFrame) -> float:
    """The mask model is as sure of a wall as of a person, so the nearest looks count too.

    The detector also misses people who are contorted or half hidden. Its silence means far more
    if the mask no longer resembles those that it bore out.
    """
    looks = {one.frame: one.detected for one in track.keys if one.detected is not None}
    frames = sorted(looks)
    detected = float(np.interp(key.frame, frames, [looks[n] for n in frames])) if looks else 1
    confirmed = (one for one in track.keys if one.detected)
    nearest = sorted(confirmed, key=lambda one: abs(one.frame - key.frame))
    alike = max((likeness(one.signature, key.signature) for one in nearest[:RECENT]), default=1)
    least = float(np.interp(alike, [_STRAYED, _SAME], [0.01, 0.1]))
    return key.quality * max(detected, least) ** 0.5 * min(key.area / _AMPLE, 1) ** 0.15
