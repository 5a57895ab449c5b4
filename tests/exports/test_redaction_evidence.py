"""Faces, person detections and appearance decide what `hide` covers where the tracker is wrong."""

import numpy as np
import pytest
from media_files import decode_video, write_video
from PIL import Image

from hvx.exports import write_export
from hvx.exports.redaction import create_mask_generator
from hvx.exports.redaction.canvas import RedactionCanvas
from hvx.exports.redaction.mask_generator import RedactionMaskGenerator
from hvx.results.evidence import FrameEvidence
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

SHAPE, FRAME_COUNT = (240, 320), 20
KEPT_BOX, KEPT_FACE = (100, 40, 220, 240), (110, 45, 150, 90)


def get_slices(box):
    left, top, right, bottom = map(round, box[:4])
    return slice(top, bottom), slice(left, right)


def create_result(boxes, get_faces=lambda _: [], get_people=lambda _: None):
    """Person n has the mask `boxes[n - 1]` on every frame."""
    labels = np.zeros((FRAME_COUNT, *SHAPE), int)
    for person_id, box in enumerate(boxes, 1):
        labels[:, *get_slices(box)] = person_id
    volumes = Volumes.from_labels(labels)
    for frame in range(FRAME_COUNT):
        rows = (
            r if r is None else np.reshape(r, (-1, 5))
            for r in (get_faces(frame), get_people(frame))
        )
        volumes.store.evidence.add_frames([FrameEvidence(frame, *rows)])
    return volumes


def render_alphas(volumes, keep=(), region="body"):
    generator = RedactionMaskGenerator(volumes, {person_id: [] for person_id in keep}, region)
    return np.stack([mask.alpha for mask in generator]), generator.risks.get_moments()


@pytest.mark.parametrize("region", ["body", "head"])
@pytest.mark.parametrize("seed", range(8))
def test_untracked_face_is_covered_through_misses(seed, region):
    rng = np.random.default_rng(seed)
    side, start, velocity = rng.uniform(10, 40), rng.uniform(80, 130, 2), rng.uniform(-2, 2, 2)
    boxes = [np.r_[start, start + side] + np.tile(velocity * n, 2) for n in range(FRAME_COUNT)]
    detected = {1, 18, *rng.choice(FRAME_COUNT, 8).tolist(), 6, 12}
    volumes = create_result([], lambda n: [[*boxes[n], 0.9]] * (n in detected))
    alphas, _ = render_alphas(volumes, region=region)
    assert all((a[get_slices(box)] == 255).all() for a, box in zip(alphas, boxes, strict=True))
    assert (alphas > 0).mean() < 0.1


def test_brief_weak_face_away_from_people_is_ignored():
    volumes = create_result([], lambda n: [[50, 50, 70, 70, 0.6]] * (n == 5))
    assert not render_alphas(volumes)[0].any()


def test_weak_detections_extend_a_face_track_only_briefly():
    labels = np.zeros((60, *SHAPE), int)
    volumes = Volumes.from_labels(labels)
    faces = [np.array([[50, 50, 70, 70, 0.4 if n else 0.9]]) for n in range(len(labels))]
    volumes.store.evidence.add_frames(FrameEvidence(n, rows, None) for n, rows in enumerate(faces))
    alphas, _ = render_alphas(volumes)
    assert (alphas[:12, 50:70, 50:70] == 255).all() and not alphas[25:].any()


def test_weak_face_that_a_kept_person_partly_occludes_is_covered():
    neighbor, face = (60, 100, 100, 240), (80, 105, 112, 140)
    volumes = create_result([KEPT_BOX, neighbor], lambda _: [[*KEPT_FACE, 1], [*face, 0.5]])
    alphas, _ = render_alphas(volumes, [1])
    assert (alphas[:, *get_slices(face)] == 255).all()
    assert not alphas[:, :, 122:].any()


def test_fast_kept_face_is_not_linked_to_a_stale_track():
    def get_faces(frame):
        top = 45 if frame < 10 else 70
        return [[110, top, 150, top + 40, 1]] + [[110, 80, 150, 120, 0.3]] * (frame == 3)

    assert not render_alphas(create_result([KEPT_BOX], get_faces), [1])[0].any()


def test_kept_outline_extends_over_an_untracked_person_but_not_their_face():
    face = (221, 60, 250, 90)
    people = [[*KEPT_BOX, 1], [215, 50, 290, 240, 1]]
    alphas, _ = render_alphas(
        create_result([KEPT_BOX], lambda _: [[*face, 1]], lambda _: people), [1]
    )
    assert alphas[:, 150:, 220:222].max() < 26 and (alphas[:, 150:, 228:290] == 255).all()
    assert (alphas[:, *get_slices(face)] == 255).all()


@pytest.mark.parametrize("corner", [(165, 50), (160, 100), (185, 200), (205, 60)])
@pytest.mark.parametrize("frames", [range(20), range(17, 20), range(1)])
def test_second_face_inside_a_kept_mask_is_covered(corner, frames):
    face = (*corner, corner[0] + 30, corner[1] + 35)
    volumes = create_result([KEPT_BOX], lambda n: [[*KEPT_FACE, 1]] + [[*face, 1]] * (n in frames))
    alphas, [moment] = render_alphas(volumes, [1])
    assert (alphas[frames][:, *get_slices(face)] == 255).all()
    assert not alphas[:, *get_slices(KEPT_FACE)].any()
    assert moment.reason == "a second face in kept id 1 is hidden"


def test_face_that_passes_into_the_mask_of_a_person_who_faces_away_is_covered():
    faces = [(10 + 8 * n, 50, 40 + 8 * n, 85) for n in range(FRAME_COUNT)]
    alphas, _ = render_alphas(create_result([KEPT_BOX], lambda n: [[*faces[n], 1]]), [1])
    assert all(
        (a[get_slices(box)] == 255).mean() > 0.8 for a, box in zip(alphas, faces, strict=True)
    )


def test_face_track_that_jumps_into_a_kept_mask_is_covered_outside_it():
    outside, inside = (70, 50, 98, 85), (94, 50, 122, 85)
    volumes = create_result([KEPT_BOX], lambda n: [[*(outside if n < 6 else inside), 1]])
    alphas, _ = render_alphas(volumes, [1])
    assert (alphas[:6, *get_slices(outside)] == 255).mean((1, 2)).min() > 0.8
    assert not alphas[6:, *get_slices(inside)].any()


def test_inset_face_within_the_kept_persons_face_is_covered():
    kept_face, inset = (110, 45, 210, 180), (145, 140, 175, 175)
    volumes = create_result([KEPT_BOX], lambda _: [[*kept_face, 1], [*inset, 1]])
    alphas, _ = render_alphas(volumes, [1])
    assert (alphas[:, *get_slices(inset)] == 255).all()
    assert not alphas[:, :115].any()


def test_clean_clip_is_unchanged_and_has_no_moment():
    volumes = create_result([KEPT_BOX], lambda _: [[*KEPT_FACE, 1]], lambda _: [[*KEPT_BOX, 1]])
    alphas, moments = render_alphas(volumes, [1])
    assert not alphas.any() and moments == []


@pytest.mark.parametrize("has_faces", [True, False])
def test_neighbor_inside_a_kept_mask_is_covered(has_faces):
    kept, neighbor = (100, 40, 170, 240), (172, 44, 220, 240)
    volumes = create_result(
        [KEPT_BOX],
        lambda _: [] if has_faces else None,
        lambda n: [[*kept, 1], [*neighbor, 0.95]] if n % 10 == 0 or not has_faces else None,
    )
    alphas, _ = render_alphas(volumes, [1])
    assert (alphas[:, *get_slices(neighbor)] == 255).all()
    assert not alphas[:, *get_slices((100, 40, 150, 240))].any()


@pytest.mark.parametrize("region", ["body", "head"])
def test_without_faces_a_bust_inside_a_kept_box_is_covered(region):
    bust, face = (150, 100, 215, 175), (165, 125, 200, 170)
    volumes = create_result(
        [KEPT_BOX], lambda _: None, lambda n: [[*KEPT_BOX, 1], [*bust, 0.6 if n % 5 else 0.95]]
    )
    assert (render_alphas(volumes, [1], region)[0][:, *get_slices(face)] == 255).all()


def test_head_region_covers_the_head_of_a_person_who_faces_away():
    labels = np.zeros((1, *SHAPE), int)
    head, torso, raised_arm = (150, 50, 170, 74), (138, 74, 182, 200), (182, 10, 188, 90)
    for box in head, torso, raised_arm:
        labels[0, *get_slices(box)] = 1
    volumes = Volumes.from_labels(labels)
    volumes.store.evidence.add_frames([FrameEvidence(0, np.zeros((0, 5)), None)])
    [alpha], _ = render_alphas(volumes, region="head")
    assert (alpha[get_slices(head)] == 255).all()
    assert not alpha[115:].any()


@pytest.mark.parametrize("center", [-8, 0, 10, 160, 315, 328])
@pytest.mark.parametrize("has_neighbor", [False, True])
def test_head_is_covered_at_any_position_without_its_face(center, has_neighbor):
    y, x = np.indices(SHAPE)
    head = np.hypot(x - center, (y - 50) / 1.25) < 20
    labels = (head | ((abs(x - center) < 36) & (y >= 72)))[None].astype(int)
    volumes = Volumes.from_labels(labels)
    faces = np.reshape([[center - 10, 190, center + 10, 215, 1]] * has_neighbor, (-1, 5))
    volumes.store.evidence.add_frames([FrameEvidence(0, faces, None)])
    [alpha], _ = render_alphas(volumes, region="head")
    assert (alpha[head] == 255).all()
    assert not alpha[135:170].any() and not alpha[:60][abs(x[:60] - center) > 36].any()


@pytest.mark.parametrize("seed", range(20))
def test_shape_contains_its_box_and_has_a_soft_edge(seed):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(60, 120, 2)
    box = np.r_[corner, corner + rng.uniform(3, 70, 2)]
    canvas = RedactionCanvas(*SHAPE[::-1])
    canvas.draw_box(box, rng.uniform(0, 0.6))
    alpha = canvas.render_mask([], []).alpha.astype(int)
    assert (alpha[get_slices(box)] == 255).all()
    assert max(abs(np.diff(alpha, axis=axis)).max() for axis in (0, 1)) < 110


def write_scene(path, colors):
    """The kept box has each of `colors` in turn."""
    images = np.full((len(colors), *SHAPE, 3), 90, np.uint8)
    images[:, *get_slices(KEPT_BOX)] = np.array(colors)[:, None, None]
    return open_source(write_video(path, images))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("aaaaaaaaaabbbbbbbbbb", "..........##########"),
        ("aaaaabbaaaaaaaaaaaaa", ".....##............."),
        ("aaaaaaaaaaaaaaaaaaab", "...................#"),
        ("baaaaaaaaaaaaaaaaaaa", "#..................."),
        ("aaaaabbbbbbbbbbbbbbb", "####################"),
    ],
)
def test_kept_id_is_covered_where_its_appearance_jumps(tmp_path, pattern, expected):
    colors = [{"a": (200, 150, 120), "b": (120, 90, 80)}[letter] for letter in pattern]
    video = write_scene(tmp_path / "a.mp4", colors)
    masks = create_mask_generator(create_result([KEPT_BOX]), video, [1])
    states = {(0, 0): ".", (255, 255): "#"}
    alphas = (mask.alpha[get_slices(KEPT_BOX)] for mask in masks)
    assert "".join(states[alpha.min(), alpha.max()] for alpha in alphas) == expected


def test_gradual_change_of_lighting_is_no_jump(tmp_path):
    video = write_scene(tmp_path / "a.mp4", np.linspace((220, 170, 140), (90, 60, 50), FRAME_COUNT))
    masks = create_mask_generator(create_result([KEPT_BOX]), video, [1])
    assert not any(mask.alpha.any() for mask in masks)


def test_check_sheet_shows_the_redacted_video(tmp_path):
    video = write_scene(tmp_path / "a.mp4", [(0, 0, 250)] * 10 + [(250, 0, 0)] * 10)
    volumes = create_result([KEPT_BOX])
    write_export("hide", volumes, tmp_path, video, keep=[1], hide="fill")
    sheet = np.asarray(Image.open(tmp_path / "hide_check.jpg"), int)
    assert sheet.shape[:2] == (404, 360)
    assert not (sheet[..., 0] - sheet[..., 1] > 100).any()
    assert volumes.store.metadata.hide_moments == [
        [10, "kept id 1 may be someone else, and is hidden"]
    ]


def test_blurred_background_retains_no_detail_of_an_unselected_person(tmp_path):
    outputs = []
    for index, offset in enumerate((0, 20)):
        images = np.full((FRAME_COUNT, *SHAPE, 3), 90, np.uint8)
        # The two stripe patterns have the same mean in every cell of 32 pixels or more.
        stripes = (np.arange(SHAPE[1]) + 0.8 * offset) // 16 % 2 * 255
        images[:, :, 96:288] = stripes[96:288, None]
        video = open_source(write_video(tmp_path / f"{index}.mp4", images))
        volumes = create_result([(0, 0, 40, 240), (96, 0, 288, 240)]).select([1])
        path = write_export("composite", volumes, tmp_path, video)
        outputs.append(np.array(decode_video(path)[1][0], float))
    assert abs(outputs[0] - outputs[1]).max() < 6
