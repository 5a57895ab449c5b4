"""`hide` spares what a kept person holds, and never another person's face or mask."""

import numpy as np
import pytest
from media_files import decode_video, write_video

from hvx.exports import write_export
from hvx.exports.held_objects import HeldObjectTracker
from hvx.exports.redaction.mask_generator import RedactionMaskGenerator
from hvx.results.evidence import FrameEvidence
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

SHAPE, FRAME_COUNT, NO_BOXES = (240, 320), 25, np.zeros((0, 4))
KEPT, BAG, BAG_CORE = (100, 40, 160, 230), (150, 130, 210, 200), (170, 140, 200, 190)
# A person without a mask, who stands behind the bag.
UNTRACKED = (162, 40, 222, 230)


def get_slices(box):
    left, top, right, bottom = map(round, box[:4])
    return slice(top, bottom), slice(left, right)


def create_result(neighbor=None, face=None, arrival_frame=12):
    """The detector runs on frames 0, 12 and 24. The others appear on `arrival_frame`."""
    labels = np.zeros((FRAME_COUNT, *SHAPE), int)
    labels[:, *get_slices(KEPT)] = 1
    if neighbor:
        labels[arrival_frame:, *get_slices(neighbor)] = 2
    volumes = Volumes.from_labels(labels)
    for frame in range(FRAME_COUNT):
        has_arrived = frame >= arrival_frame
        faces = np.reshape([(*face, 1)] if face and has_arrived else [], (-1, 5))
        people = np.array([(*KEPT, 1), (*UNTRACKED, 1)][: 1 + has_arrived])
        rows = (None, None) if frame % 12 else (people, np.array([(*BAG, 0.95)]))
        volumes.store.evidence.add_frames([FrameEvidence(frame, faces, *rows)])
    return volumes


def render_alphas(volumes, **options):
    return np.stack([mask.alpha for mask in RedactionMaskGenerator(volumes, {1: []}, **options)])


def test_bag_is_spared_in_front_of_a_hidden_person():
    spared, hidden = (render_alphas(create_result(), held_objects=flag) for flag in (True, False))
    assert not spared[:, *get_slices(BAG_CORE)].any()
    assert (hidden[12:, *get_slices(BAG_CORE)] == 255).all()
    assert (spared[:, :120] == hidden[:, :120]).all()


@pytest.mark.parametrize("neighbor", [None, (190, 40, 250, 230)])
def test_bag_that_could_be_someone_elses_is_hidden(neighbor):
    alphas = render_alphas(create_result(neighbor, arrival_frame=0))
    assert (alphas[:, *get_slices(BAG_CORE)] == 255).all()


@pytest.mark.parametrize("seed", range(6))
def test_other_faces_masks_and_fixed_boxes_are_covered_inside_the_bag(seed):
    corners = np.random.default_rng(seed).integers((168, 125), (200, 190), (3, 2))
    neighbor, face, fixed_box = (tuple(np.r_[corner, corner + 15].tolist()) for corner in corners)
    alphas = render_alphas(create_result(neighbor, face), fixed_boxes=[fixed_box])
    for box in neighbor, face, fixed_box:
        assert (alphas[12:, *get_slices(box)] == 255).all()


def test_object_follows_its_person_between_passes_and_not_across_a_cut():
    labels = np.zeros((FRAME_COUNT, *SHAPE), int)
    lefts = [20 + frame**2 // 4 for frame in range(FRAME_COUNT)]
    for frame, left in enumerate(lefts):
        labels[frame, 40:200, left : left + 40] = 1
    volumes = Volumes.from_labels(labels)
    volumes.shots = [0, 15]
    tracker = HeldObjectTracker(volumes)
    expected = [[left + 30, 100, left + 60, 140] for left in lefts]
    for frame in 0, 12:
        objects = np.array([(*expected[frame], 1), (280, 100, 310, 140, 1)])
        tracker.add_pass(frame, objects, volumes.instances(frame), [], NO_BOXES)
    actual = [tracker.get_boxes(n, *volumes.instances(n)) for n in range(FRAME_COUNT)]
    assert np.allclose(np.vstack(actual), expected[:15])


def test_evidence_without_an_objects_column_is_read_and_extended():
    evidence = Volumes.from_labels(np.zeros((2, *SHAPE), int)).store.evidence
    row = np.array([[1, 2, 3, 4, 1]], "<f4")
    evidence.execute_query("CREATE TABLE evidence (frame INTEGER PRIMARY KEY, faces, people)")
    evidence.execute_query("INSERT INTO evidence VALUES (0, ?, NULL)", row.tobytes())
    assert evidence.get_frame(0).objects is None
    evidence.add_frames([FrameEvidence(1, row, row, 2 * row)])
    assert evidence.get_frame(0).faces.tolist() == row.tolist()
    assert evidence.get_frame(1).objects.tolist() == (2 * row).tolist()


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"held_objects": False}, 130)])
def test_export_spares_the_bag_by_default(tmp_path, options, expected):
    video = open_source(write_video(tmp_path / "a.mp4", np.zeros((FRAME_COUNT, *SHAPE, 3), "B")))
    path = write_export("hide", create_result(), tmp_path, video, keep=[1], hide="fill", **options)
    assert decode_video(path)[1][-1][get_slices(BAG_CORE)].mean() == pytest.approx(expected, abs=5)
