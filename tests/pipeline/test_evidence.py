"""The scan that redaction uses examines every frame, whatever the tracker did."""

import logging

import numpy as np
import pytest
import torch
from color_models import ColorDetector, create_color_pipeline
from scipy.ndimage import gaussian_filter
from synthetic_scenes import create_trajectory, render_scene

from hvx.errors import HvxError
from hvx.jobs.evidence import collect_evidence
from hvx.models import faces
from hvx.models.protocols import ObjectProposals
from hvx.pipeline.evidence import find_change
from hvx.results.volumes import Volumes


def scan_frames(frames, labels, pipeline=None):
    store, pipeline = Volumes.from_labels(labels).store, pipeline or create_color_pipeline()
    collect_evidence(store, lambda: pipeline, lambda start: iter(frames[start:]), False)
    return [store.evidence.get_frame(frame) for frame in range(len(frames))]


@pytest.mark.parametrize("start", [1, 7, 14, 47, 50])
@pytest.mark.parametrize("length", [1, 4])
def test_untracked_passer_by_is_detected_on_every_frame(start, length):
    def get_box(frame):
        return (20 + 30 * (frame - start), 30, 20, 50) if 0 <= frame - start < length else None

    frames, truth = render_scene(56, get_box)
    evidence = scan_frames(frames, 0 * truth)
    detected = [row.frame for row in evidence if row.people is not None and len(row.people)]
    assert detected == list(range(start, start + length))


def test_objects_come_from_the_passes_that_detect_people():
    class BagDetector(ColorDetector):
        """The second color is an object."""

        def detect_with_objects(self, images):
            boxes, scores, masks = self(images)
            is_object = torch.arange(scores.shape[1]) == 1
            return ObjectProposals(boxes, scores * ~is_object, masks, scores * is_object)

    scene = render_scene(3, lambda _: (20, 30, 20, 50), lambda _: (70, 40, 20, 20))
    detector = BagDetector()
    first, middle, last = scan_frames(*scene, create_color_pipeline(detector=detector))
    for label, rows in enumerate((first.people, first.objects), 1):
        y, x = np.nonzero(np.asarray(scene[1][0]) == label)
        [row] = rows.tolist()
        assert row == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1, 1], abs=2)
    assert (middle.objects, len(last.objects), detector.call_count) == (None, 1, 2)


def test_tracked_motion_triggers_no_detection():
    evidence = scan_frames(*render_scene(30, create_trajectory(10, 4)))
    assert [row.frame for row in evidence if row.people is not None] == [0, 12, 24, 29]
    assert all(row.faces is not None for row in evidence)


@pytest.mark.parametrize("shift", [(0, 0), (3, -7), (-5, 12)])
def test_camera_shift_is_explained_and_an_object_is_not(shift):
    noise = np.random.default_rng(0).normal(size=(3, 90, 160))
    previous = np.float32(0.4 + gaussian_filter(noise, (0, 2, 2))).clip(0, 0.7)
    current = np.roll(previous, shift, (1, 2))
    assert not find_change(previous, current).any()
    current[:, 30:50, 70:78] = 1
    assert np.argwhere(find_change(previous, current))[[0, -1]].tolist() == [[30, 70], [49, 77]]


def test_without_face_weights_people_are_detected_on_every_frame(monkeypatch, caplog):
    def fail_download():
        raise HvxError("cannot get the face detector's weights (no network)")

    monkeypatch.setattr(faces, "fetch_face_weights", fail_download)
    pipeline = create_color_pipeline()
    del pipeline.face_detector
    with caplog.at_level(logging.WARNING, "hvx"):
        evidence = scan_frames(*render_scene(5, create_trajectory(10, 0)), pipeline)
    assert [(row.faces, len(row.people)) for row in evidence] == [(None, 1)] * 5
    [message] = caplog.messages
    assert "no network" in message and "every frame" in message


def test_interrupted_scan_resumes_at_its_last_chunk():
    frames, truth = render_scene(70, create_trajectory(10, 1))
    store, face_calls = Volumes.from_labels(0 * truth).store, []
    pipeline = create_color_pipeline(device="cpu")

    def detect_faces(batch):
        face_calls.append(len(batch))
        if len(face_calls) == 60:
            raise KeyboardInterrupt
        return [torch.zeros(0, 5) for _ in batch]

    pipeline.face_detector = detect_faces
    arguments = store, lambda: pipeline, lambda start: iter(frames[start:]), False
    with pytest.raises(KeyboardInterrupt):
        collect_evidence(*arguments)
    collect_evidence(*arguments)
    assert (store.evidence.count_frames(), len(face_calls)) == (70, 60 + 70 - 49)
