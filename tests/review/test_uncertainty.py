import numpy as np
import pytest

from hvx.corrections import apply_corrections
from hvx.results.correction_entries import get_marked_frames
from hvx.results.volumes import Volumes
from hvx.review.timeline import Timeline


def test_uncertain_frames_include_low_confidence_and_dropouts_but_not_cuts_or_exits():
    labels = np.zeros((60, 8, 8), int)
    labels[5:20] = labels[30:50] = 1
    labels[48:50, 1:] = 0  # A gradual exit
    store = Volumes.from_labels(labels, start=100, fps=4).store
    store._execute_query("UPDATE frames SET shot = 1 WHERE frame IN (105, 130)")
    store._execute_query("UPDATE patches SET confidence = 0.1 WHERE frame IN (140, 141)")
    timeline = Timeline()
    assert timeline.describe_revision(Volumes(store))["doubts"][:3] == [
        (1, 140),
        (1, 120),
        (1, 105),
    ]
    apply_corrections(store, [{"split": 1, "frame": 125, "new_id": 4}], pytest.fail)
    assert timeline.describe_revision(Volumes(store))["doubts"][:2] == [(4, 140), (1, 120)]


def test_marked_frames_follow_id_changes():
    marks = [
        {"id": person_id, "frame": frame} for person_id, frame in ((1, 3), (1, 9), (2, 5), (6, 1))
    ]
    id_edits = [{"split": 1, "frame": 9, "new_id": 4}, {"merge": [2, 4]}, {"drop": 6}]
    assert dict(get_marked_frames(marks + id_edits)) == {1: [3], 2: [5, 9]}
