"""One person, one identity: the pipeline's logic, with networks that cannot err."""

import pytest
import torch
from color_models import PALETTE, ColorDetector, create_color_pipeline
from synthetic_scenes import (
    DEVICES,
    create_background,
    create_trajectory,
    extract_scene,
    render_scene,
)

from benchmarks.runs import run_pipeline
from hvx.metrics import compare, score, score_tracks
from hvx.pipeline.checkpoint import deserialize_state

# For detectors that are blind for seconds to someone in plain view.
LENIENT = {"tracking.miss": 0.2}


def assert_matches(result, truth, j=0.85):
    scores = score(result.labels, truth)
    assert len(result.volumes.ids) == len(scores.people)
    assert score_tracks(compare(result.labels, truth)).switches == 0
    assert min(person.j.mean() for person in scores.people.values()) > j


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["balanced", "best", "fast", "paper"])
def test_every_preset_follows_two_people_across_a_seam(preset, device):
    frames, truth = render_scene(60, create_trajectory(10, 0.7), create_trajectory(160, -0.5, y=35))
    assert_matches(extract_scene(frames, preset, device), truth, j=0.75)


def test_a_late_entrant_is_traced_back_to_their_first_frame():
    frames, truth = render_scene(70, create_trajectory(-20 - 41 * 2, 2))
    # This detector needs most of the person, which it first gets in the next chunk.
    result = extract_scene(
        frames, detector=ColorDetector(min_area_fraction=0.045), **{"tracking.doubtful": 0}
    )
    first = int(truth.flatten(1).any(1).int().argmax())
    assert first < 48
    assert result.volumes.people[0].first_frame == first
    assert_matches(result, truth)


def test_someone_found_long_after_they_came_is_traced_back_by_decoding_again():
    def approaching(t):
        return (30 + 0.3 * t, 30, 8 + t / 12, 16 + t / 4) if t >= 13 else None

    frames, truth = render_scene(170, approaching, create_trajectory(150))
    # This detector first sees them at about frame 130, two chunks later.
    result = extract_scene(frames, detector=ColorDetector(min_area_fraction=0.048), **LENIENT)
    assert sorted(person.first_frame for person in result.volumes.people) == [0, 13]
    assert result.person_frames == 170 + 157
    assert_matches(result, truth, j=0.75)


def test_a_trace_ends_where_the_detector_kept_seeing_nobody():
    frames, _ = render_scene(150, create_trajectory(20, 0.5))
    late = ColorDetector(get_score=lambda call: call > 10)
    (person,) = extract_scene(frames, detector=late).volumes.people
    assert person.first_frame > 100


def test_someone_who_leaves_has_no_mask_afterwards():
    frames, truth = render_scene(45, create_trajectory(140, 2.5))
    last = int(truth.flatten(1).any(1).nonzero().max())
    assert extract_scene(frames).volumes.people[0].last_frame == last


@pytest.mark.parametrize("hidden", [10, 50])
def test_a_hidden_person_has_no_mask_and_keeps_their_id(hidden):
    frames, truth = render_scene(
        45 + hidden, lambda t: None if 18 <= t < 18 + hidden else (40 + t / 2, 20, 20, 50)
    )
    result = extract_scene(frames)
    assert not result.labels[18 : 18 + hidden].any()
    assert_matches(result, truth)


def test_one_who_walks_out_and_returns_keeps_their_id_and_a_stranger_gets_another():
    frames, truth = render_scene(
        110,
        lambda t: (205 - 3 * abs(t - 30) if t < 55 else 130, 20, 20, 50) if t < 70 else None,
        lambda t: (130, 20, 20, 50) if t >= 80 else None,
    )
    assert_matches(extract_scene(frames), truth)


@pytest.mark.parametrize("device", DEVICES)
def test_two_who_cross_keep_their_ids(device):
    frames, truth = render_scene(
        60, create_trajectory(30, 2, y=10), create_trajectory(150, -2, y=30)
    )
    assert_matches(extract_scene(frames, device=device), truth)


def test_a_mirror_image_gets_its_own_id():
    frames, _ = render_scene(20, create_trajectory(20, 1))
    frames = torch.cat([frames, frames.flip(3)], 3)
    boxes = [[t, -1, x, 20, x + 20, 70, 1] for t in range(20) for x in (20 + t, 344 - t)]
    labels = extract_scene(frames, detections=torch.tensor(boxes).float()).labels
    assert [len(half.unique()) for half in (*labels.chunk(2, 2), labels)] == [2, 2, 3]


@pytest.mark.parametrize("preset", ["balanced", "paper"])
def test_a_crowd_of_thirty_is_all_tracked(preset):
    crowd = [
        create_trajectory(4 + 18 * (n % 10), 0.3, 4 + 31 * (n // 10), (11, 24)) for n in range(30)
    ]
    frames, truth = render_scene(13, *crowd)
    # Where thirty paints blur into the ground, they pass for each other.
    assert_matches(
        extract_scene(frames, preset, detector=ColorDetector(30, tolerance=0.02)), truth, j=0.7
    )


@pytest.mark.parametrize(("extras", "crowd", "small"), [(4, 6, 0), (5, 6, 5), (5, None, 0)])
def test_a_crowd_gets_small_windows_but_whoever_stands_out_does_not(extras, crowd, small):
    extra = [create_trajectory(60 + 22 * n, 0.3, 30, (14, 30)) for n in range(extras)]
    frames, truth = render_scene(13, create_trajectory(5, 0.3, 10, (30, 75)), *extra)
    pipeline = create_color_pipeline(detector=ColorDetector(6), **{"keyframes.crowd": crowd})
    network, heights = pipeline.mask_model, {}

    def track(crops, memories, real=network.segment_from_memories):
        heights.update({tuple(colour.tolist()): crops.shape[2] for colour in memories[:, 0, 0]})
        return real(crops, memories)

    network.segment_from_memories = track
    assert_matches(run_pipeline(pipeline, frames), truth)
    assert heights.pop(tuple((PALETTE[1] / 255).tolist())) == 192
    assert sorted(heights.values()) == [128] * small + [192] * (extras - small)


@pytest.mark.parametrize("box", [(90, 40, 4, 6), (2, 0, 188, 96), (30, 60, 90, 18)], ids=str)
def test_tiny_huge_and_lying_people_who_never_move_are_found(box):
    frames, truth = render_scene(30, lambda t: box)
    assert_matches(extract_scene(frames, detector=ColorDetector(min_area_fraction=0)), truth, j=0.7)


@pytest.mark.parametrize("preset", ["balanced", "paper"])
@pytest.mark.parametrize("length", [1, 2, 49, 50])
def test_any_length_is_covered_whole(preset, length):
    assert (
        extract_scene(render_scene(length, create_trajectory(50, 0.2))[0], preset)
        .labels.flatten(1)
        .any(1)
        .all()
    )


def test_with_nobody_and_a_still_camera_the_detector_rests():
    pipeline = create_color_pipeline()
    result = run_pipeline(pipeline, render_scene(120)[0])
    assert result.volumes.ids == []
    assert pipeline.detector.call_count == 2
    assert pipeline.mask_model.call_count == 0


def test_the_papers_detector_skips_an_empty_scene_but_misses_no_entrance():
    frames, truth = render_scene(97, lambda t: (50, 20, 20, 50) if t >= 88 else None)
    detector = ColorDetector()
    result = extract_scene(frames, "paper", detector=detector)
    assert result.volumes.people[0].first_frame == 88
    assert detector.call_count < 49 / 3
    assert_matches(result, truth, j=0.75)


def test_the_paper_skips_none_of_the_users_boxes():
    frames, _ = render_scene(12, create_trajectory(50))
    boxes = torch.tensor([[3, -1, 50, 20, 70, 70, 1], [9, -1, 5, 5, 5.5, 5.5, 1]])
    assert extract_scene(frames, "paper", detections=boxes).labels[3].any()


def test_a_hidden_person_who_is_found_anew_is_no_longer_looked_for():
    frames, _ = render_scene(48, lambda t: (20 if t < 18 else 150, 20, 20, 50))
    (result,) = create_color_pipeline().stream_results(lambda n: iter(frames[n:]), first=0, fps=25)
    lost, found = deserialize_state(result.checkpoint[1:], torch.device("cpu")).tracker.tracks
    assert lost.keys[-1].frame < lost.frames[-1] + 16
    assert result.identities == {lost.number: 1, found.number: 1}


def test_tiles_find_people_too_small_for_the_whole_frame_once_each():
    # The second stands where all four tiles overlap.
    frames, truth = render_scene(
        3, create_trajectory(20, size=(8, 8)), create_trajectory(92, y=44, size=(8, 8))
    )
    found = [
        extract_scene(
            frames, detector=ColorDetector(min_area_fraction=0.008), **{"detector.tiles": tiles}
        )
        for tiles in (1, 2)
    ]
    assert not found[0].volumes.ids
    assert_matches(found[1], truth)


def test_a_single_false_alarm_is_withdrawn():
    once = ColorDetector(get_score=lambda call: call == 1)
    assert (
        extract_scene(render_scene(70, create_trajectory(50))[0], detector=once).volumes.ids == []
    )


def test_a_track_that_the_detector_stops_confirming_is_ended():
    frames, thrice = (
        render_scene(200, create_trajectory(20, 0.2))[0],
        ColorDetector(get_score=lambda call: call <= 3),
    )
    keys = {"detector.max_interval": 0.5}
    (person,) = extract_scene(frames, detector=thrice, **keys).volumes.people
    assert 24 <= person.last_frame < 110


def test_weak_detections_add_up_to_a_person_who_is_then_traced_back():
    frames, truth = render_scene(60, create_trajectory(20, 0.2, size=(10, 16)))
    result = extract_scene(frames, detector=ColorDetector(get_score=lambda _: 0.8))
    assert result.volumes.people[0].first_frame == 0
    assert_matches(result, truth)
    assert result.volumes.store.get_candidates() == []


def test_what_stays_doubtful_is_nobody_but_is_stored_as_left_out():
    volumes = extract_scene(
        render_scene(30, create_trajectory(20))[0], detector=ColorDetector(get_score=lambda _: 0.6)
    ).volumes
    assert volumes.ids == []
    first, *_ = volumes.store.get_candidates()
    assert first == pytest.approx((0, 20, 20, 40, 70, 0.6), abs=1.5)


class Shop(ColorDetector):
    """Is sure of person 1, and gives person 2 a score of its own."""

    def __init__(self, score):
        super().__init__(people=2)
        self.score = score

    def __call__(self, images):
        found = super().__call__(images)
        return found._replace(scores=found.scores * found.scores.new_tensor([1, self.score]))


@pytest.mark.parametrize(
    ("score", "place", "passing", "is_person"),
    [
        pytest.param(0.94, create_trajectory(160), 0.8, False, id="a coat"),
        pytest.param(
            0.999, create_trajectory(160), 0.8, True, id="clearly a person, though frozen"
        ),
        pytest.param(0.94, lambda t: (160, 20, 20, 50 - 2 * (t > 9)), 0.8, True, id="a sitter"),
        pytest.param(0.94, create_trajectory(160), 0, True, id="a photograph"),
        pytest.param(
            0.94, lambda t: (160 + max(t - 110, 0) / 4, 20, 20, 50), 0.8, True, id="a wake"
        ),
    ],
)
def test_what_never_changes_in_a_live_picture_needs_a_sure_detector(
    score, place, passing, is_person
):
    frames, truth = render_scene(140, create_trajectory(5, passing), place)
    result = extract_scene(frames, detector=Shop(score), **{"detector.max_interval": 0.5})
    assert_matches(result, truth if is_person else truth * (truth == 1))


def test_a_coat_stays_nobody_after_someone_has_walked_past_it():
    frames, truth = render_scene(
        190, create_trajectory(-10, 1.2, y=55, size=(20, 40)), create_trajectory(110)
    )
    frames[:, :, 55:] = render_scene(190, create_trajectory(-10, 1.2, y=55, size=(20, 40)))[0][
        :, :, 55:
    ]
    frames[100:112, :, 45:55, 110:130] = 90
    result = extract_scene(frames, detector=Shop(0.94), **{"detector.max_interval": 0.5})
    assert len(result.volumes.ids) == 1
    assert not result.labels[:, :50].any()
    assert result.labels[100][truth[100] == 1].float().mean() > 0.95


def test_a_mask_that_the_detector_does_not_bear_out_has_less_confidence():
    frames, _ = render_scene(49, create_trajectory(20, 1))
    detector = ColorDetector(get_score=lambda call: call != 3)
    volumes = extract_scene(frames, detector=detector, **{"detector.max_interval": 0.5}).volumes
    confidence = [volumes.instances(t)[0].confidence for t in (12, 24, 36)]
    assert confidence[1] < 0.5 * min(confidence[::2])


def test_a_small_doubtful_mask_is_nobodys_but_is_kept_for_hiding():
    frames, _ = render_scene(
        49, create_trajectory(20, 0.1, size=(8, 14)), create_trajectory(100, 0.1)
    )
    detector = ColorDetector(get_score=lambda call: call != 3)
    keys = {"detector.max_interval": 0.5, "tracking.doubtful": 0.4}
    volumes = extract_scene(frames, detector=detector, **keys).volumes
    assert [len(volumes.instances(t)) for t in (12, 24, 36)] == [2, 1, 2]
    (loose,) = volumes.store.get_unassigned_patches(24, 0)
    assert loose.left < 30


def test_no_mask_crosses_a_cut_and_a_clear_face_keeps_its_id():
    before = render_scene(23, create_trajectory(20, 1), create_trajectory(120))
    after = render_scene(
        30, create_trajectory(140, -1), lambda t: None, create_trajectory(42), background_seed=1
    )
    frames, truth = (torch.cat(parts) for parts in zip(before, after, strict=True))
    result = extract_scene(frames)
    assert result.volumes.shots == [0, 23]
    assert_matches(result, truth)


def mix(first, second, share):
    return torch.lerp(first.float(), second.float(), share[:, None, None, None]).byte()


def test_a_flash_and_a_fast_pan_are_not_cuts():
    frames = render_scene(60, create_trajectory(20, 1))[0].clone()
    frames[20:22], frames[48], frames[33] = 255, 255, (frames[33] * 2.5).clamp(max=255)
    result = extract_scene(frames)
    assert (result.volumes.shots, result.volumes.ids) == ([0], [1])
    wall = create_background(0, 1600)
    places = [0] * 10 + list(range(0, 1200, 60)) + [1200] * 10
    assert extract_scene(torch.stack([wall[:, :, x : x + 192] for x in places])).volumes.shots == [
        0
    ]


@pytest.mark.parametrize("length", [6, 14])
def test_a_dissolve_begins_one_shot(length):
    share = ((torch.arange(80) - 40) / length + 0.5).clamp(0, 1)
    _, start = extract_scene(mix(create_background(0), create_background(1), share)).volumes.shots
    assert abs(start - 40) <= length / 2


@pytest.mark.parametrize("black", [1, 12])
def test_a_fade_through_black_begins_one_shot(black):
    time = torch.arange(90) - 40
    light = ((time.abs() - black // 2) / 10).clamp(0, 1)
    frames = mix(
        torch.zeros(1), mix(create_background(0), create_background(1), (time > 0).float()), light
    )
    _, start = extract_scene(frames).volumes.shots
    assert 0 < start - 40 <= black // 2 + 3


@pytest.mark.parametrize(
    ("choice", "kept"),
    [
        ({"follow.top": 1}, [2]),
        ({"follow.min_height": 0.4}, [2, 3]),
        ({"follow.region": [0, 0, 0.3, 1]}, [1]),
    ],
)
def test_choosing_whom_to_follow(choice, kept):
    people = (
        create_trajectory(10, size=(12, 30)),
        create_trajectory(70, size=(30, 70)),
        create_trajectory(150),
    )
    frames, truth = render_scene(55, *people)
    assert_matches(extract_scene(frames, **choice), truth * torch.isin(truth, torch.tensor(kept)))


@pytest.mark.parametrize("preset", ["balanced", "paper"])
def test_given_boxes_keep_their_ids(preset):
    frames, _ = render_scene(55, create_trajectory(10, 1), create_trajectory(150))
    rows = [[t, n, x, 20, x + 20, 70, 1] for t in range(55) for n, x in ((7, 10 + t), (3, 150))]
    labels = extract_scene(frames, preset, detections=torch.tensor(rows).float()).labels
    assert labels[:, 45, 160].unique().tolist() == [3]
    assert labels[range(55), 45, range(20, 75)].unique().tolist() == [7]
