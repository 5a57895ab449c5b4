"""The metrics of each set, for one clip or aggregated over several."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.data import SHOT_FRAMES, Clip, list_mask_files, read_masks
from benchmarks.matching import (
    MATCH_IOU,
    IouTable,
    build_iou_table,
    compute_auroc,
    compute_mots_scores,
    count_identity_events,
)
from hvx.metrics import Scores, score
from hvx.results.volumes import Volumes, render_label_images

type Metrics = dict[str, float]
# The sets with per-person ground truth, in which each mask has an IoU.
CONFIDENCE_SETS = ("action", "close-ups", "street")


class ClipResult:
    """A clip's result and its ground truth, on the frames that the result covers."""

    def __init__(self, clip: Clip, volumes: Volumes, data: Path) -> None:
        self.clip, self.volumes = clip, volumes
        self.frames = range(volumes.start, volumes.stop)
        files = [] if clip.set == "unlabelled" else list_mask_files(data, clip.name)
        self.is_complete = not files or self.frames == range(len(files))
        self._files = files[volumes.start : volumes.stop]

    @cached_property
    def regions(self) -> Scores:
        labels = (render_label_images(self.volumes, [frame])[0] for frame in self.frames)
        return score(labels, read_masks(self._files), union=self.clip.set == "union")

    @cached_property
    def tables(self) -> list[IouTable]:
        instances = map(self.volumes.instances, self.frames)
        return [
            build_iou_table(*pair) for pair in zip(instances, read_masks(self._files), strict=True)
        ]

    @cached_property
    def areas(self) -> list[list[int]]:
        """The mask areas of each frame."""
        return [[int(i.mask.sum()) for i in self.volumes.instances(n)] for n in self.frames]

    def list_confidences_and_ious(self) -> list[tuple[float, float]]:
        """Return each mask's confidence and its highest IoU with a labelled person."""
        scored_ids = set(self.volumes.ids)
        if self.clip.set == "action":
            # Spectators are unlabelled, so their masks are not false positives.
            scored_ids &= {person.match for person in self.regions.people.values()}
        return [
            (confidence, iou)
            for t in self.tables
            for pred_id, confidence, iou in zip(
                t.pred, t.confidence, t.iou.max(0, initial=0), strict=True
            )
            if pred_id in scored_ids
        ]


def _count_ids(results: Sequence[ClipResult]) -> Metrics:
    return {"ids": sum(len(result.volumes.ids) for result in results)}


def _count_people(results: Sequence[ClipResult]) -> Metrics:
    return {"people": sum(len({p for t in r.tables for p in t.truth}) for r in results)}


def _score_action(results: Sequence[ClipResult]) -> Metrics:
    scores = [result.regions for result in results]
    return {
        "J&F": fmean(s.jf for s in scores),
        "J": fmean(s.j for s in scores),
        "F": fmean(s.f_score for s in scores),
        "found": sum(s.found for s in scores),
        "people": sum(len(s.people) for s in scores),
    } | _count_ids(results)


def _score_union(results: Sequence[ClipResult]) -> Metrics:
    scores = [result.regions for result in results]
    return {
        "F": fmean(s.f_score for s in scores),
        "precision": fmean(s.precision for s in scores),
        "recall": fmean(s.recall for s in scores),
    } | _count_ids(results)


def _score_close_ups(results: Sequence[ClipResult]) -> Metrics:
    scores = [result.regions.j for result in results]
    return {"J": fmean(scores), "lowest J": min(scores)} | _count_ids(results)


def _score_street(results: Sequence[ClipResult]) -> Metrics:
    scores = compute_mots_scores([result.tables for result in results])
    return scores | _count_people(results) | _count_ids(results)


def _score_cuts(results: Sequence[ClipResult]) -> Metrics:
    counts: Counter[str] = Counter()
    for result in results:
        shots: dict[int, list[IouTable]] = {}
        for frame, table in zip(result.frames, result.tables, strict=True):
            shots.setdefault(frame // SHOT_FRAMES, []).append(table)
        counts += count_identity_events(list(shots.values()))
    return {
        "id retention": _divide_or_nan(counts["retained"], counts["reappearances"]),
        "reappearances": counts["reappearances"],
        "id merge rate": _divide_or_nan(counts["merged"], counts["ids"]),
        "matched ids": counts["ids"],
        "recall": _score_street(results)["recall"],
    }


def _score_unlabelled(results: Sequence[ClipResult]) -> Metrics:
    [result] = results
    mask_counts, total_areas = list(map(len, result.areas)), list(map(sum, result.areas))
    return _count_ids(results) | {
        "min per frame": min(mask_counts),
        "max per frame": max(mask_counts),
        # Without ground truth, this still reveals a partially missing mask.
        "min ÷ median area": _divide_or_nan(min(total_areas), median(total_areas)),
    }


def score_confidence(results: Sequence[ClipResult]) -> Metrics:
    """Score how well confidence separates false from true positives, pooling all masks."""
    pairs = [pair for result in results for pair in result.list_confidences_and_ious()]
    confidences, ious = np.reshape(pairs, (-1, 2)).T
    is_false = ious < MATCH_IOU
    area = compute_auroc(confidences, is_false)
    return {"AUROC": area, "false positives": int(is_false.sum()), "masks": len(ious)}


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


SCORERS: dict[str, Callable[[Sequence[ClipResult]], Metrics]] = {
    "action": _score_action,
    "union": _score_union,
    "empty": _count_ids,
    "close-ups": _score_close_ups,
    "street": _score_street,
    "cuts": _score_cuts,
    "unlabelled": _score_unlabelled,
}
