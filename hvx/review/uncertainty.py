"""Rank one person's frames by how likely their mask is to be wrong."""

import numpy as np
from numpy.typing import NDArray

_SUPPRESSION_RADIUS_SECONDS = 0.5
# Exits and occlusions are gradual. A frame without a mask, next to a frame with this fraction of
# the median area, is therefore probably a tracking failure, and ranks as _DROPOUT_CONFIDENCE.
_MIN_AREA_FRACTION, _DROPOUT_CONFIDENCE = 0.5, 0.3


def rank_uncertain_frames(
    confidence: NDArray, area: NDArray, is_cut: NDArray, fps: float, excluded: list[int]
) -> list[tuple[float, int]]:
    """Return (confidence, index) in ascending order, after non-maximum suppression in time.

    The arrays have one element per frame. `area` is 0 where the person has no mask, and `is_cut`
    is true where a shot starts. The indices in `excluded` are suppressed, with their neighbors.
    """
    has_mask, radius = area > 0, round(_SUPPRESSION_RADIUS_SECONDS * fps)
    is_large = area >= _MIN_AREA_FRACTION * np.median(area[has_mask])
    is_adjacent = (
        np.r_[False, is_large[:-1] & ~is_cut[1:]] | np.r_[is_large[1:] & ~is_cut[1:], False]
    )
    scores = np.where(has_mask, confidence, _DROPOUT_CONFIDENCE)
    is_eligible, ranking = has_mask | is_adjacent, []

    def suppress_neighbors(index: int) -> None:
        is_eligible[max(index - radius, 0) : max(index + radius + 1, 0)] = False

    for index in excluded:
        suppress_neighbors(index)
    for index in scores.argsort(kind="stable").tolist():
        if is_eligible[index]:
            ranking.append((float(scores[index]), index))
            suppress_neighbors(index)
    return ranking
