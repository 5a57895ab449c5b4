"""Metrics based on per-frame mask matching: MOTS scores, identity across cuts, and AUROC."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from hvx.metrics import VOID
from hvx.results.volumes import Instance

MATCH_IOU = 0.5
# The matches per shot that assign an id to a person. Fewer may be coincidental.
MIN_MATCHED_FRAMES = 3


@dataclass(frozen=True)
class IouTable:
    """The IoUs of one frame's G labelled people and P predicted masks."""

    truth: NDArray[np.int64]  # (G,)
    pred: NDArray[np.int64]  # (P,)
    iou: NDArray[np.float64]  # (G, P)
    confidence: NDArray[np.float64]  # (P,)


def build_iou_table(instances: Sequence[Instance], truth: NDArray[np.uint8]) -> IouTable:
    """As in MOTS, drop an unmatched mask that lies mostly on `VOID` pixels."""
    areas = np.bincount(truth.ravel(), minlength=VOID + 1)
    people = np.flatnonzero(areas[1:VOID]) + 1
    counts = [np.bincount(truth[i.slices][i.mask], minlength=VOID + 1) for i in instances]
    histogram = np.array(counts, float).reshape(-1, VOID + 1).T
    intersection, sizes = histogram[people], histogram.sum(0)
    iou = intersection / (areas[people, None] + sizes - intersection)
    kept = (iou >= MATCH_IOU).any(0) | (histogram[VOID] <= sizes / 2)
    ids = np.array([instance.id for instance in instances], np.int64)
    confidence = np.array([instance.confidence for instance in instances], float)
    return IouTable(people, ids[kept], iou[:, kept], confidence[kept])


def compute_mots_scores(clips: Sequence[Sequence[IouTable]]) -> dict[str, float]:
    """Return trackeval's scores, combined over `clips` by `combine_sequences`."""
    from trackeval.metrics import CLEAR, HOTA

    data = [_convert_to_trackeval(tables) for tables in clips]
    clear, hota = (
        metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, data))))
        for metric in (CLEAR({"PRINT_CONFIG": False}), HOTA())
    )
    return {
        "sMOTSA": float(clear["sMOTA"]),
        "HOTA": float(hota["HOTA"].mean()),
        "recall": float(clear["CLR_Re"]),
        "precision": float(clear["CLR_Pr"]),
        "switches": int(clear["IDSW"]),
    }


def _convert_to_trackeval(tables: Sequence[IouTable]) -> dict[str, Any]:
    data = {"num_timesteps": len(tables), "similarity_scores": [table.iou for table in tables]}
    for side, ids in (("gt", [t.truth for t in tables]), ("tracker", [t.pred for t in tables])):
        unique_ids = np.unique(np.concatenate(ids))
        data[f"{side}_ids"] = [unique_ids.searchsorted(frame_ids) for frame_ids in ids]
        data[f"num_{side}_ids"], data[f"num_{side}_dets"] = len(unique_ids), sum(map(len, ids))
    return data


def count_identity_events(shots: Sequence[Sequence[IouTable]]) -> Counter[str]:
    """Count id retention and merges across cuts.

    A person's id in a shot is the one that matches them on the most frames. A reappearance is a
    shot where they have an id, after an earlier such shot. It is retained if the two ids are equal.
    """
    counts: Counter[str] = Counter()
    latest: dict[int, int] = {}
    people_by_id: dict[int, set[int]] = defaultdict(set)
    for tables in shots:
        pairs = Counter(
            (int(table.truth[g]), int(table.pred[p]))
            for table in tables
            for g, p in np.argwhere(table.iou > MATCH_IOU)
        )
        current: dict[int, int] = {}
        for (person, pred_id), frames in pairs.most_common():
            if frames >= MIN_MATCHED_FRAMES:
                current.setdefault(person, pred_id)
                people_by_id[pred_id].add(person)
        for person in current.keys() & latest.keys():
            counts.update(reappearances=1, retained=int(current[person] == latest[person]))
        latest |= current
    counts.update(
        ids=len(people_by_id), merged=sum(len(people) > 1 for people in people_by_id.values())
    )
    return counts


def compute_auroc(confidence: NDArray[np.float64], is_false: NDArray[np.bool_]) -> float:
    """Return P(a false positive has lower confidence than a true positive). Ties count 0.5."""
    false_count, true_count = int(is_false.sum()), int((~is_false).sum())
    if not (false_count and true_count):
        return math.nan
    rank_sum = float(rankdata(confidence)[~is_false].sum())
    return (rank_sum - true_count * (true_count + 1) / 2) / (true_count * false_count)
