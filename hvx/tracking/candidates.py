"""The likely people who were left out. Hiding bystanders needs them, and so does a warning."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hvx.boxes import compute_ious
from hvx.results.records import Candidate


def left_out(
    seen: Iterable[Candidate], boxes: Mapping[int, Sequence[Sequence[float]]], match: float
) -> list[Candidate]:
    """Return those that match none of the `boxes` round the masks on their frame."""
    return [
        one
        for one in seen
        if not (
            compute_ious(np.array([one[1:5]]), np.reshape(boxes[one.frame], (-1, 4))) > match
        ).any()
    ]
