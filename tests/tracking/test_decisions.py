"""The tracker's decisions, each from plain values and with no network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools import mask as coco

from hvx.boxes import compute_ious
from hvx.config import load_config
from hvx.models import mask_selection
from hvx.models.protocols import Proposals, Segments
from hvx.runtime.chunks import Chunk
from hvx.tracking import association, scheduler
from hvx.tracking.backtrack import Past, backtrack, retrace, with_places
from hvx.tracking.detection import Detection, Look
from hvx.tracking.follow import follow
from hvx.tracking.keyframes import KeyFrame, overlaps
from hvx.tracking.prompts import Prompt, improves
from hvx.tracking.reid import Gallery, identify
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import Status, Track

SETTINGS = load_config().settings
SIZE = (200, 100)
CHUNK = Chunk([torch.zeros(3, 100, 200, dtype=torch.uint8)] * 300, 0, 0, 300, 0, 25, True)


def look(*weights):
    return np.array([*weights, *[0] * (8 - len(weights))], np.float32)


def key(box, frame=0, signature=None):
    logits = torch.full(SIZE[::-1], -8.0)
    logits[box[1] : box[3], box[0] : box[2]] = 8
    signature = look(1) if signature is None else signature
    window, memory = np.array([0, 0, *SIZE]), torch.tensor(frame)
    return KeyFrame(frame, window, logits, np.array(box, float), 0.9, signature, memory)


def track(number, box, frames=(0,), signature=None, **fields):
    made = Track(number).begun(key(box, frames[0], signature))
    for frame in frames[1:]:
        made = made.advanced(key(box, frame, signature), 3)
    return replace(made, **fields)


def seen(box, score=0.99):
    return Detection(np.array(box, float), score)


@pytest.mark.parametrize("seed", range(5))
def test_overlaps_of_boxes_and_of_masks_equal_pycocotools(seed):
    corners = np.random.default_rng(seed).integers(0, 50, (6, 2))
    boxes = np.c_[corners, corners + np.random.default_rng(seed + 9).integers(5, 50, (6, 2))]
    sized = np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].astype(float)
    expected = coco.iou(sized, sized, [0] * 6)
    assert compute_ious(boxes, boxes) == pytest.approx(expected)
    keys = [key(box) for box in boxes]
    assert overlaps(keys[0], keys)[1] == pytest.approx(expected[0])


def test_a_track_keeps_its_prompted_memory_and_the_latest():
    followed = track(1, [10, 10, 30, 60], frames=(0, 4, 8, 12))
    assert [int(memory) for memory in followed.memories] == [0, 12, 8]
    hidden = followed.advanced(key([10, 10, 30, 60], 16).absent(), 3)
    assert (followed.status, hidden.status) == (Status.VISIBLE, Status.HIDDEN)
    assert hidden.frames == followed.frames
    assert [one.ended().status for one in (hidden, Track(2))] == [Status.ENDED, Status.WITHDRAWN]


def test_a_sure_detection_goes_before_a_closer_weak_one():
    weak, sure = seen([10, 10, 30, 60], 0.4), seen([13, 10, 33, 60])
    tracks = [track(1, [10, 10, 30, 60]), track(2, [150, 10, 170, 60])]
    assert association.associate(tracks, [weak, sure], SETTINGS) == {1: sure}


def test_a_middling_score_speaks_for_a_small_person_and_against_a_large_one():
    small, large = seen([0, 0, 4, 8], 0.75), seen([0, 0, 40, 90], 0.75)
    assert association.evidence_of(small, SIZE, SETTINGS) > 0
    assert association.evidence_of(large, SIZE, SETTINGS) < 0


def test_a_track_that_shows_little_outlives_more_misses():
    def misses(box):
        one, count = track(1, box, evidence=6, support=6), 0
        while one.followed:
            one, count = association.weigh(one, None, count, SIZE, SETTINGS), count + 1
        assert one.status == Status.ENDED
        return count

    assert misses([10, 10, 12, 14]) > 2 * misses([10, 10, 50, 90])


def test_a_second_box_on_a_known_person_or_round_their_bicycle_is_nobody_new():
    known = [track(1, [50, 10, 80, 70])]
    boxes = {"part": [52, 12, 78, 40], "bicycle": [45, 8, 90, 80], "other": [90, 10, 120, 70]}
    new = [n for n, b in boxes.items() if association.is_new(seen(b, 0.92), known, SIZE, SETTINGS)]
    assert new == ["other"]


def test_a_whole_body_goes_to_the_track_of_its_part_and_ends_the_other_parts():
    head, legs = track(1, [50, 10, 80, 25], support=9), track(2, [50, 50, 80, 70], support=2)
    whole, new = key([50, 10, 80, 70]), Track(3)
    assert association.claim(whole, new, [head, legs], set(), SETTINGS) == (1, [3, 2])
    # With detections of their own, they are other people.
    assert association.claim(whole, new, [head, legs], {1, 2}, SETTINGS) is None


def test_a_body_that_two_tracks_lie_on_goes_to_the_one_that_it_looks_like():
    red, blue = (track(n, [50, 10, 80, 70], signature=look(*[0] * n, 1)) for n in (1, 2))
    body = key([50, 10, 80, 70], 4, look(0, 0, 1))
    keys = association.settle([(red, body), (blue, body)], [], SETTINGS)
    assert [keys[n].box is None for n in (1, 2)] == [True, False]


@pytest.mark.parametrize("drawn", [False, True])
def test_pixels_that_two_masks_claim_go_to_the_one_that_did_not_jump(drawn):
    # Either a spectator's mask is drawn onto the dancer, or the dancer's spreads over them.
    dancer = track(1, [50, 10, 110 if drawn else 90, 70])
    spectator = track(2, [90, 10, 110, 22 if drawn else 70])
    moved = [(dancer, key([50, 10, 110, 70], 4)), (spectator, key([90, 10, 110, 70], 4))]
    keys = association.settle(moved, [], SETTINGS)
    assert [keys[n].area for n in (1, 2)] == pytest.approx([3600, 0] if drawn else [2400, 1200])
    assert keys[1].box[2] == pytest.approx(110 if drawn else 90)
    assert (keys[1].memory is None) != drawn


def test_the_stride_halves_while_a_shape_changes_and_the_mask_is_in_doubt():
    walker, boxes = track(1, [10, 10, 30, 70]), ([60, 10, 80, 70], [0, 50, 60, 70])
    keys = [replace(key(box, 4), confidence=sure) for sure in (0.7, 0.9) for box in boxes]
    assert [scheduler.next_stride(walker, k, SETTINGS.keyframes) for k in keys] == [4, 2, 4, 4]


def answered(task, answer):
    """Run a task by hand, and return its result with the requests that it made."""
    made = []
    try:
        while True:
            for request in next(task):
                request.result = answer(request)
                made.append(request)
    except StopIteration as end:
        return end.value, made


def test_a_person_who_is_not_found_gets_one_wider_look_and_is_then_hidden():
    def nobody(_):
        return Segments(torch.full((96, 64), -8.0), torch.tensor(0), torch.tensor(0), torch.ones(8))

    task = follow(Segmenter(CHUNK, SETTINGS.keyframes), track(1, [90, 40, 100, 60]), 4)
    found, (near, wide) = answered(task, nobody)
    assert found.box is None
    assert (wide.roi[:2] < near.roi[:2]).all() and (wide.roi[2:] > near.roi[2:]).all()


@pytest.mark.parametrize("remembered", ["masks", "places"])
def test_a_trace_stops_where_the_person_was_already_followed(remembered):
    def whole(request):
        mask = key(box).mask_in(request.roi, (96, 64))
        logits = torch.where(torch.from_numpy(mask), 8.0, -8)
        return Segments(logits, torch.tensor(0.9), torch.tensor(0), torch.from_numpy(look(1)))

    box, nothing = [90, 20, 110, 80], np.zeros((0, 6))
    before = track(1, box, (0, 20, 40)).ended()
    past = Past(0, [before], nothing, nothing)
    if remembered == "places":
        past = Past(0, [], nothing, with_places(nothing, [before], 0))
    task = backtrack(
        Segmenter(CHUNK, SETTINGS.keyframes), track(2, box, (60,)), past, False, SETTINGS
    )
    assert answered(task, whole)[0].frames == [44, 48, 52, 56, 60]


def test_a_prompt_takes_a_part_away_only_on_a_sure_detection():
    whole = Track(1).begun(replace(key([50, 10, 80, 70]), confidence=0.7))
    legs = key([50, 40, 80, 70])
    segmenter = Segmenter(CHUNK, SETTINGS.keyframes)
    prompt = Prompt.of(seen(legs.box), segmenter, np.zeros((0, 4)))
    verdicts = [
        improves(whole, seen(legs.box, s), prompt, legs, SIZE, SETTINGS) for s in (0.92, 0.99)
    ]
    assert verdicts == [False, True]


@pytest.mark.parametrize(
    ("height", "scores", "scales"),
    [
        (0.6, [0.8], [1]),
        (0.2, [0.99], [1]),
        (0.2, [0.8], [1, 1.35]),
        (0.1, [0.8] * 2, [1, 1.35]),
        (0.1, [0.8] * 4, [1] * 6),
    ],
)
def test_the_detector_looks_closer_the_smaller_and_the_more_people_are(height, scores, scales):
    def person(_):
        boxes = [[0.1 * n + 0.1, 0.3, 0.1 * n + 0.13, 0.3 + height] for n in range(len(scores))]
        return Proposals(torch.tensor(boxes), torch.tensor(scores), torch.zeros(len(scores), 0, 0))

    _, made = answered(Look(CHUNK, 0, SETTINGS.detector).whole(), person)
    assert [request.scale for request in made] == scales


def test_a_mask_that_takes_what_goes_on_outside_its_box_loses_to_one_that_does_not():
    # A head in a box, with wall on both sides of the box's outline. The prior knows nothing.
    head = torch.zeros(32, 32, dtype=torch.bool)
    head[8:, 12:20] = True
    box, within = torch.tensor([[0.25, 0.25, 0.75, 1]]), torch.zeros_like(head)
    within[8:, 8:24] = True
    features = torch.eye(2)[head[::4, ::4].long()][None]
    logits = torch.where(torch.stack([head, within, within & ~head]), 8.0, -8)[None]
    prior = torch.zeros(1, 32, 32)
    assert mask_selection.score_contrast(logits, box, prior, features)[0].tolist() == pytest.approx(
        [0.5, 0, -0.5], abs=0.01
    )
    assert not mask_selection.score_contrast(
        logits, torch.tensor([[0.0, 0, 1, 1]]), prior, features
    ).any()


@pytest.mark.parametrize(("done", "mended"), [(-1, [4, 8]), (4, [8])])
def test_a_better_prompt_mends_the_key_frames_before_it_that_are_still_open(done, mended):
    whole, legs = [80, 20, 100, 80], [80, 50, 100, 80]
    made = track(1, whole, done=done)
    for frame in (4, 8):
        made = made.advanced(key(legs, frame), 3)
    segmenter = Segmenter(CHUNK, SETTINGS.keyframes)

    def person(request):
        inside = torch.from_numpy(key(whole).mask_in(request.roi, segmenter.grid))
        signature = torch.from_numpy(look(1))
        return Segments(torch.where(inside, 8.0, -8), torch.tensor(0.9), torch.tensor(0), signature)

    found, _ = answered(retrace(segmenter, made.begun(key(whole, 12)), SETTINGS), person)
    assert [k.frame for k in found.keys if k.area > 1000] == [0, *mended, 12]
    assert found.keys[0] is made.keys[0]


def test_a_coarse_mask_that_spills_out_of_a_small_box_is_sure_of_nothing_there():
    coarse = np.ones((10, 20), np.float32)
    coarse[:, :9] = -1
    found = Detection(np.array([90.0, 40, 110, 70]), 0.99, -1, coarse, np.array([0, 0, *SIZE]))
    prompt = Prompt.of(found, Segmenter(CHUNK, SETTINGS.keyframes), np.zeros((0, 4)))
    within = key([89, 39, 111, 71]).mask_in(prompt.window, prompt.prior.shape)
    assert prompt.prior[within].max() > 0 >= prompt.prior[~within].max()


def test_a_coarse_mask_tells_a_head_and_shoulders_from_the_wall_round_them():
    y, x = np.mgrid[:100, :200]
    body = (np.hypot(x - 100, y - 40) < 38) | ((y > 70) & (abs(x - 100) < 98))
    coarse = np.where(body[2::5, 2::5], 1, -1).astype(np.float32)
    found = Detection(np.array([2.0, 2, 198, 100]), 0.99, -1, coarse, np.array([0, 0, *SIZE]))
    segmenter = Segmenter(CHUNK, SETTINGS.keyframes)
    prompt = Prompt.of(found, segmenter, np.zeros((0, 4)))
    hints = prompt.points[2:].astype(int)
    assert body[hints[:, 1], hints[:, 0]].tolist() == [label == 1 for label in prompt.labels[2:]]
    person, wall = (
        replace(key([0, 0, 200, 100]), logits=torch.where(torch.tensor(mask), 8.0, -8))
        for mask in (body, ~body)
    )
    assert prompt.misfit(person) < 0.15 < 1 < prompt.misfit(wall)
    # Where somebody else may be, the coarse mask is not trusted.
    assert len(Prompt.of(found, segmenter, np.array([[0.0, 0, 170, 100]])).labels) == 2


def test_a_hazy_mask_is_less_stable_than_a_crisp_one():
    ramp = torch.linspace(-1, 1, 1001)[None]
    assert mask_selection.score_stability(2 * ramp) == pytest.approx(1 / 3, abs=0.01)
    assert mask_selection.score_stability(100 * ramp) == pytest.approx(0.98, abs=0.01)


def ids_of(*tracks, shots=(0, 100, 200)):
    pixels = {one.number: 1 for one in tracks}
    return identify(Gallery(), tracks, pixels, shots, CHUNK, SETTINGS).ids


def test_people_who_return_after_a_cut_get_their_own_ids_wherever_they_stand():
    left, right = [10, 10, 30, 70], [150, 10, 170, 70]
    places = [(left, 0, 0), (right, 0, 1), (right, 100, 0), (left, 100, 1), (left, 200, 2)]
    tracks = [
        track(n, box, (start, start + 90), look(*[0] * who, 1))
        for n, (box, start, who) in enumerate(places, 1)
    ]
    assert ids_of(*tracks) == {1: 1, 2: 2, 3: 1, 4: 2, 5: 3}


def test_one_of_two_lookalikes_gets_a_new_id_rather_than_a_guess():
    twins = [track(n, [60 * n, 10, 60 * n + 20, 70], (0, 90), look(1, n / 20)) for n in (1, 2)]
    assert ids_of(*twins, track(3, [10, 10, 30, 70], (100, 190), look(1, 0.06)))[3] == 3


def test_a_track_that_begins_where_a_lookalike_ends_continues_it():
    first, twin = track(1, [10, 10, 30, 70], (0, 40)), track(2, [150, 10, 170, 70], (0, 90))
    assert ids_of(first, twin, track(3, [14, 10, 34, 70], (39, 90))) == {1: 1, 2: 2, 3: 1}
