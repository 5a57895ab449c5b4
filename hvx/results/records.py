"""The records that the pipeline passes to the store."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Increment it whenever resuming from an earlier build's checkpoint would fail or give other masks.
# An unfinished result with another value is restarted.
CHECKPOINT_FORMAT = 2


@dataclass(frozen=True)
class Patch:
    """One tracklet's mask on one frame, before overlaps are resolved.

    Attributes:
        track: the tracklet. It has at most one patch per frame. Tracklet -n holds the
            low-confidence masks of tracklet n, which are not shown.
        frame: the source's frame number.
        left, top: the offset of `scores` in the displayed frame, which contains it entirely.
        scores: (h, w), cropped to the mask's box and never empty. 0 is outside the mask. Where
            masks overlap, the highest score gets the pixel, and confidence breaks a tie.
        confidence: from 0 to 1.
        key: whether the mask came from the keyframe segmenter rather than from propagation.
    """

    track: int
    frame: int
    left: int
    top: int
    scores: NDArray[np.uint8]
    confidence: float
    key: bool


class Candidate(NamedTuple):
    """A detection with a score of at least `detector.likely` that no track covers."""

    frame: int
    left: float
    top: float
    right: float
    bottom: float
    score: float


@dataclass(frozen=True)
class ChunkResult:
    """The data that a chunk adds to a result.

    Attributes:
        stop: the number of the first unprocessed frame.
        patches: backtracking a new person may add patches on earlier frames.
        identities: tracklet -> person id, for each new tracklet and each whose person changed.
            Id 0 withdraws a false positive. The ids are compacted when the result is finished.
        shots: the first frame of each shot that starts in the chunk.
        seconds: the duration of each stage.
        checkpoint: the state from which the pipeline resumes after this chunk.
        candidates: the untracked detections, or None if they were not computed.
    """

    stop: int
    patches: list[Patch]
    identities: dict[int, int]
    shots: list[int]
    seconds: dict[str, float]
    checkpoint: bytes
    candidates: list[Candidate] | None = None
