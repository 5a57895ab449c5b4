"""HOTA (Luiten et al., 2021), IDF1 (Ristani et al., 2016) and CLEAR MOT's identity switches."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from hvx.metrics.overlaps import Overlaps, index_people

EPSILON = 1e-12  # so that an IoU equal to a threshold passes it
HOTA_THRESHOLDS = np.arange(1, 20) / 20 - EPSILON
MATCH_THRESHOLD = 0.5 - EPSILON


@dataclass(frozen=True)
class TrackScores:
    """HOTA with its detection and association parts, IDF1, and the count of identity switches."""

    hota: float
    det_a: float
    ass_a: float
    idf1: float
    switches: int


def score_tracks(frames: list[Overlaps]) -> TrackScores:
    """Score identities over a sequence. Unlike J&F, these penalize false positives."""
    truth, pred, indices = index_people(frames)
    truth_length, pred_length = np.zeros((len(truth), 1)), np.zeros((1, len(pred)))
    affinity, match_counts = np.zeros((2, len(truth), len(pred)))
    for frame, (rows, columns) in zip(frames, indices, strict=True):
        iou = frame.iou
        truth_length[rows, 0] += 1
        pred_length[0, columns] += 1
        iou_union = iou.sum(0, keepdims=True) + iou.sum(1, keepdims=True) - iou
        affinity[rows, columns] += iou / np.maximum(iou_union, EPSILON)
        match_counts[rows, columns] += iou >= MATCH_THRESHOLD
    lengths = truth_length + pred_length
    mask_count = truth_length.sum() + pred_length.sum()

    matched = _count_hota_matches(frames, indices, affinity / (lengths - affinity))
    true_positives = matched.sum((1, 2))
    detection = true_positives / np.maximum(mask_count - true_positives, 1)
    association = (matched**2 / (lengths - matched)).sum((1, 2)) / np.maximum(true_positives, 1)
    id_true_positives = match_counts[linear_sum_assignment(match_counts, maximize=True)].sum()
    hota = float(np.sqrt(detection * association).mean())
    det_a, ass_a = float(detection.mean()), float(association.mean())
    idf1 = float(2 * id_true_positives / max(mask_count, 1))
    return TrackScores(hota, det_a, ass_a, idf1, _count_switches(frames))


def _count_hota_matches(
    frames: list[Overlaps], indices: list[tuple[NDArray, ...]], alignment: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (thresholds, G, P): the number of frames on which each pair matches."""
    matched = np.zeros((len(HOTA_THRESHOLDS), *alignment.shape))
    for frame, (rows, columns) in zip(frames, indices, strict=True):
        iou = frame.iou
        g, p = linear_sum_assignment(alignment[rows, columns] * iou, maximize=True)
        matched[:, rows[g, 0], columns[0, p]] += iou[g, p] >= HOTA_THRESHOLDS[:, None]
    return matched


def _count_switches(frames: list[Overlaps]) -> int:
    """Count the matches whose predicted id differs from that person's previous match."""
    switches = 0
    previous: dict[int, int] = {}
    current: dict[int, int] = {}
    for frame in frames:
        if not (frame.truth and frame.pred):
            continue
        iou = frame.iou
        continued = np.array([[current.get(g) == p for p in frame.pred] for g in frame.truth])
        # A match from the previous frame has priority while its IoU reaches `MATCH_THRESHOLD`.
        priority = (iou + continued * (len(frame.truth) + 1)) * (iou >= MATCH_THRESHOLD)
        pairs = zip(*linear_sum_assignment(priority, maximize=True), strict=True)
        current = {frame.truth[g]: frame.pred[p] for g, p in pairs if priority[g, p]}
        switches += sum(previous.get(g, p) != p for g, p in current.items())
        previous |= current
    return switches
