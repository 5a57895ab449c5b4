"""Score predicted labels against ground truth.

`compare` reduces each frame to a small overlap table, so memory does not depend on the frame size.
`score_regions` and `score_tracks` take those tables.
"""

from collections.abc import Iterable

from numpy.typing import ArrayLike

from hvx.metrics.overlaps import VOID, Overlaps, compare
from hvx.metrics.regions import PersonScores, Scores, score_regions
from hvx.metrics.tracks import TrackScores, score_tracks

__all__ = [
    "VOID",
    "Overlaps",
    "PersonScores",
    "Scores",
    "TrackScores",
    "compare",
    "score",
    "score_regions",
    "score_tracks",
]


def score(pred: Iterable[ArrayLike], truth: Iterable[ArrayLike], union: bool = False) -> Scores:
    """Return J, F and the paper's measures for (T, H, W) labels, or streams of (H, W) labels.

    0 is background, and 255 in `truth` is ignored. `union` merges all ids into one.
    """
    return score_regions(compare(pred, truth, union=union))
