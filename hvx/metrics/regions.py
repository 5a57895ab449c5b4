"""J and F as in DAVIS's unsupervised task, and the paper's pixel precision and recall."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from hvx.metrics.overlaps import Overlaps, index_people


@dataclass(frozen=True)
class PersonScores:
    """Scores of one ground-truth id against its matched predicted id. Arrays are (T,).

    J and F are 1 on a frame where both are absent. If `match` is None, all scores are 0.
    """

    match: int | None
    present: NDArray[np.bool_]
    j: NDArray[np.float64]
    f: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    @property
    def f_score(self) -> NDArray[np.float64]:
        return 2 * self.j / (1 + self.j)

    @property
    def found(self) -> bool:
        """Whether J is at least 0.5 on at least half of the frames that show the person."""
        return bool((self.j[self.present] >= 0.5).mean() >= 0.5)


@dataclass(frozen=True)
class Scores:
    """Means over the labelled people; NaN if there are none.

    Attributes:
        j, f, jf: region overlap, boundary F and their mean, over all frames.
        precision, recall, f_score: the paper's measures, over each person's labelled masks.
        found: the number of labelled people for whom `PersonScores.found` is true.
        predicted: the number of predicted ids.
        people: the scores by ground-truth id.
    """

    j: float
    f: float
    jf: float
    precision: float
    recall: float
    f_score: float
    found: int
    predicted: int
    people: dict[int, PersonScores] = field(repr=False)


def score_regions(frames: list[Overlaps]) -> Scores:
    """Match each labelled person to one identity for the whole sequence, and score the pairs."""
    matches = _match_ids(frames)
    people = {truth_id: _score_person(frames, truth_id, matches[truth_id]) for truth_id in matches}

    def compute_mean(name: str) -> float:
        uses_all_frames = name in ("j", "f")
        means = [getattr(p, name)[p.present | uses_all_frames].mean() for p in people.values()]
        return float(np.mean(means)) if means else math.nan

    names = "j", "f", "precision", "recall", "f_score"
    j, f, precision, recall, f_score = map(compute_mean, names)
    found_count = sum(person.found for person in people.values())
    pred_count = len({pred_id for frame in frames for pred_id in frame.pred})
    return Scores(j, f, (j + f) / 2, precision, recall, f_score, found_count, pred_count, people)


def _match_ids(frames: list[Overlaps]) -> dict[int, int | None]:
    """Return the assignment with the highest J&F."""
    truth, pred, indices = index_people(frames)
    total, overlap, present_count = np.zeros((3, len(truth), len(pred)))
    for frame, (rows, columns) in zip(frames, indices, strict=True):
        total[rows, columns] += (frame.iou + frame.boundary) / 2
        overlap[rows, columns] += frame.intersection
        present_count[rows[:, 0]] += 1
        present_count[:, columns[0]] += 1
        present_count[rows, columns] -= 1
    # A pair with no intersection never matches, even if both are absent on most frames.
    total = np.where(overlap > 0, total + len(frames) - present_count, 0)
    matches: dict[int, int | None] = dict.fromkeys(truth)
    for g, p in zip(*linear_sum_assignment(total, maximize=True), strict=True):
        if overlap[g, p]:
            matches[truth[g]] = pred[p]
    return matches


def _score_person(frames: list[Overlaps], truth_id: int, match: int | None) -> PersonScores:
    j, f, precision, recall = np.zeros((4, len(frames)))
    for t, frame in enumerate(frames if match is not None else []):
        if truth_id in frame.truth and match in frame.pred:
            g, p = frame.truth.index(truth_id), frame.pred.index(match)
            overlap, areas = frame.intersection[g, p], frame.truth_area[g] + frame.pred_area[p]
            j[t], f[t] = overlap / (areas - overlap), frame.boundary[g, p]
            precision[t] = overlap / frame.pred_area[p]
            recall[t] = overlap / frame.truth_area[g]
        elif truth_id not in frame.truth and match not in frame.pred:
            j[t] = f[t] = 1
    present = np.array([truth_id in frame.truth for frame in frames])
    return PersonScores(match, present, j, f, precision, recall)
