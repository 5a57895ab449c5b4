"""The metrics against naive whole-frame references and against trackeval."""

import itertools
import math

import numpy as np
import pytest
import torch
from label_scenes import generate_label_scene
from scipy.ndimage import binary_dilation, zoom

from hvx.errors import HvxError
from hvx.metrics import compare, score, score_tracks


def compute_reference_jf(a, b):
    if not (a.any() or b.any()):
        return 1.0, 1.0
    radius = math.ceil(0.008 * math.hypot(*a.shape))
    disk = np.hypot(*(np.indices((2 * radius + 1,) * 2) - radius)) <= radius
    boundaries = []
    for mask in (a, b):
        down, right = (np.minimum(np.arange(n) + 1, n - 1) for n in mask.shape)
        boundaries.append(
            (mask ^ mask[down]) | (mask ^ mask[:, right]) | (mask ^ mask[down][:, right])
        )
    p, r = (
        (boundary & binary_dilation(other, disk)).sum() / max(boundary.sum(), 1)
        for boundary, other in (boundaries, boundaries[::-1])
    )
    return (a & b).sum() / (a | b).sum(), 2 * p * r / (p + r) if p + r else 0.0


@pytest.mark.parametrize("seed", range(4))
def test_j_and_f_equal_the_best_of_all_assignments(seed):
    pred, truth = generate_label_scene(seed)
    scores = score(torch.from_numpy(pred), torch.from_numpy(truth))
    pred = np.where(truth == 255, 0, pred)
    table = {
        (g, p): np.array(
            [compute_reference_jf(a == g, b == p) for a, b in zip(truth, pred, strict=True)]
        )
        for g in (1, 2, 3)
        for p in np.unique(pred)[1:]
    }
    best = max(
        np.mean([table[g, p] for g, p in enumerate(order, 1)])
        for order in itertools.permutations(np.unique(pred)[1:], 3)
    )
    assert scores.jf == pytest.approx(best)
    for g, person in scores.people.items():
        assert np.stack([person.j, person.f], 1) == pytest.approx(table[g, person.match])


@pytest.mark.parametrize("size", [(9, 700), (200, 300), (300, 420)])
def test_compare_matches_reference_at_larger_tolerances(size):
    rng = np.random.default_rng(0)
    pred, truth = (zoom(rng.integers(0, 4, (3, 5)), np.divide(size, (3, 5)), order=0) for _ in "ab")
    pred = np.roll(pred, (4, 5), (0, 1))
    [frame] = compare([pred], [truth])
    expected = [
        [compute_reference_jf(truth == g, pred == p) for p in frame.pred] for g in frame.truth
    ]
    assert np.dstack([frame.iou, frame.boundary]) == pytest.approx(np.array(expected))


def test_precision_and_recall_are_means_over_labelled_masks():
    pred, truth = np.zeros((2, 3, 10, 10), int)
    truth[:2, :4] = 1
    pred[0, :2], pred[1, :8], pred[2] = 7, 7, 7
    scores = score(pred, truth)
    assert (scores.precision, scores.recall) == (0.75, 0.75)
    assert scores.f_score == pytest.approx(2 / 3)
    assert scores.people[1].j.tolist() == [0.5, 0.5, 0]
    assert scores.found == 1


def test_unmatched_person_scores_zero_on_all_frames():
    pred, truth = np.zeros((2, 10, 20, 20), int)
    truth[0, :4], pred[5, 15:] = 1, 1
    scores = score(pred, truth)
    assert (scores.jf, scores.f_score, scores.found, scores.people[1].match) == (0, 0, 0, None)
    assert score(0 * pred, truth).jf == 0


def test_union_ignores_identities():
    pred, truth = np.zeros((2, 1, 10, 10), int)
    truth[0, :4], pred[0, :2], pred[0, 2:4] = 1, 3, 4
    assert score(pred, truth, union=True).jf == 1
    assert score(pred, truth).j == 0.5


def test_empty_truth_scores_nan_and_counts_predicted_ids():
    scores = score(np.ones((2, 4, 4), int), np.zeros((2, 4, 4), int))
    assert math.isnan(scores.jf)
    assert scores.predicted == 1


def test_score_rejects_mismatched_sizes():
    with pytest.raises(HvxError, match="5x4 but the truth is 4x4"):
        score(np.ones((1, 4, 5), int), np.ones((1, 4, 4), int))


def build_trackeval_input(pred, truth):
    pred = np.where(truth == 255, 0, pred)
    truth = np.where(truth == 255, 0, truth)
    data = {"num_timesteps": len(pred), "similarity_scores": []}
    for name, labels in (("gt", truth), ("tracker", pred)):
        ids = np.unique(labels)[1:]
        data[f"{name}_ids"] = [ids.searchsorted(np.unique(frame)[1:]) for frame in labels]
        data[f"num_{name}_ids"] = len(ids)
        data[f"num_{name}_dets"] = sum(map(len, data[f"{name}_ids"]))
    for a, b in zip(truth, pred, strict=True):
        a, b = (labels.ravel() == np.unique(labels)[1:, None] for labels in (a, b))
        data["similarity_scores"].append((a[:, None] & b).sum(2) / (a[:, None] | b).sum(2))
    return data


@pytest.mark.parametrize("seed", range(6))
def test_track_scores_agree_with_trackeval(seed):
    metrics = pytest.importorskip("trackeval").metrics
    pred, truth = generate_label_scene(seed, frames=25)
    actual = score_tracks(compare(pred, truth))
    data, quiet = build_trackeval_input(pred, truth), {"PRINT_CONFIG": False}
    hota = metrics.HOTA().eval_sequence(data)
    assert actual.hota == pytest.approx(hota["HOTA"].mean())
    assert actual.det_a == pytest.approx(hota["DetA"].mean())
    assert actual.ass_a == pytest.approx(hota["AssA"].mean())
    assert actual.idf1 == pytest.approx(metrics.Identity(quiet).eval_sequence(data)["IDF1"])
    assert actual.switches == metrics.CLEAR(quiet).eval_sequence(data)["IDSW"] > 0


def test_hota_is_zero_for_empty_labels():
    empty, full = np.zeros((2, 4, 4), int), np.ones((2, 4, 4), int)
    for pred, truth in ((empty, empty), (empty, full), (full, empty)):
        assert score_tracks(compare(pred, truth)).hota == 0
