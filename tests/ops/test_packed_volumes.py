"""Compare stages 3 and 4 on concatenated runs with per-frame reference loops."""

import itertools
import math
import random

import pytest
import torch
from fixtures import assert_close, compute_iou, make_moving_disc, make_noise, on_devices

from hvx import ops
from hvx.ops.bottom_up import (
    compute_color_evidence,
    measure_disagreement,
    propagate_keyframes,
    smooth_volume,
)
from hvx.ops.filters import resize_images
from hvx.ops.schedule import make_schedule

SIZE, FLOW_SIZE = (20, 24), (10, 12)
# Three runs: with an odd gap, an even gap and non-keyframe ends; of one frame; with one keyframe.
RUNS = [range(0, 10), range(10, 11), range(11, 15)]
KEYFRAMES = [1, 4, 8, 10, 13]
ENERGY = ops.Energy(width=1.2, magnitude=0.1, direction=0.2, temporal=0.3, step=0.8)


def find_run(frame, runs=RUNS):
    return next(run for run in runs if frame in run)


def find_nearest_keyframe(frame, keys=KEYFRAMES, runs=RUNS):
    return min((key for key in keys if key in find_run(frame, runs)), key=lambda k: abs(k - frame))


def make_packed_volume(device):
    clips = [make_moving_disc(n, len(run), SIZE, (1, n % 2)) for n, run in enumerate(RUNS)]
    frames, masks = (torch.cat(parts).to(device) for parts in zip(*clips, strict=True))
    phi = ops.signed_distance(masks, 6).double() + 0.3 * make_noise(0, *masks.shape).to(device)
    schedule = make_schedule(len(frames), KEYFRAMES, [run.start for run in RUNS], device)
    return frames, phi, ops.measure_motion(frames), schedule


def measure_flow(frames, start, end):
    return ops.measure_motion(frames[[start, end]]).flow[1]


@pytest.mark.parametrize("seed", range(20))
def test_schedule_visits_each_frame_once_from_nearest_keyframe_in_run(seed):
    rng, runs, keys = random.Random(seed), [], []
    for _ in range(rng.randint(1, 4)):
        start = runs[-1].stop if runs else 0
        runs.append(range(start, start + rng.randint(1, 12)))
        keys += sorted(set(rng.choices(runs[-1], k=3)))
    length = runs[-1].stop
    schedule = make_schedule(length, keys, [run.start for run in runs])
    origin = {key: key for key in keys}
    for sources, targets in (step.tolist() for step in schedule.steps):
        assert all(abs(a - b) == 1 for a, b in zip(sources, targets, strict=True))
        assert len(origin.keys() | targets) == len(origin) + len(targets)
        origin |= {b: origin[a] for a, b in zip(sources, targets, strict=True)}
    expected = [find_nearest_keyframe(t, keys, runs) for t in range(length)]
    assert [origin[t] for t in range(length)] == expected
    assert schedule.keyframes[schedule.nearest_keyframe].tolist() == expected
    assert len(schedule.steps) == max(abs(t - key) for t, key in enumerate(expected))
    has_neighbor = [[t + side in find_run(t, runs) for side in (-1, 1)] for t in range(length)]
    assert schedule.has_neighbor.bool().tolist() == has_neighbor


@pytest.mark.parametrize("keys", [[], [3, 1], [1, 1], [-1], [6], [0, 1]])
def test_schedule_rejects_invalid_keys(keys):
    with pytest.raises(ValueError, match="keys"):
        make_schedule(6, keys, [0, 3])


@on_devices
def test_color_evidence_pools_keyframes_in_run_and_adjacent_stripes(device):
    frames, phi, _, schedule = make_packed_volume(device)
    evidence = compute_color_evidence(frames, phi[KEYFRAMES].sigmoid(), schedule, 5.0)
    bins = ops.color_bins(frames, 12)
    stripes = [slice(top, top + 5) for top in range(0, 20, 5)]
    for t, target_stripe in itertools.product(range(len(frames)), range(4)):
        weights = [max(1 - abs(stripe - target_stripe) / 1.2, 0) for stripe in range(4)]
        models = sum(
            ops.color_models(bins[key, stripe], phi[key, stripe].sigmoid(), 12)
            * (weight * math.exp(-abs(key - find_nearest_keyframe(t)) / 5))
            for key in KEYFRAMES
            for stripe, weight in zip(stripes, weights, strict=True)
            if key in find_run(t)
        )
        assert_close(
            evidence[t, stripes[target_stripe]],
            ops.color_log_ratio(models)[bins[t, stripes[target_stripe]]],
            1e-5,
        )


@on_devices
@pytest.mark.parametrize(("rigid", "motion_weight"), [(False, 0.0), (True, 0.5)])
def test_propagation_matches_per_frame_loop(device, rigid, motion_weight):
    frames, phi, motion, schedule = make_packed_volume(device)
    color = make_noise(1, *phi.shape).to(device)
    expected = {key: phi[key] for key in KEYFRAMES}
    for t in sorted(
        set(range(len(frames))) - set(KEYFRAMES), key=lambda t: abs(t - find_nearest_keyframe(t))
    ):
        source = t - 1 if find_nearest_keyframe(t) < t else t + 1
        inside = resize_images(expected[source] / ENERGY.width, FLOW_SIZE).sigmoid()
        backward_flow = measure_flow(frames, t, source)
        backward_flow = (
            ops.register(motion.grey[t], backward_flow, inside) if rigid else backward_flow
        )
        splatted = ops.forward_warp(inside, measure_flow(frames, source, t)).clamp(0.02, 0.98)
        evidence = color[t] + motion_weight * resize_images((splatted / (1 - splatted)).log(), SIZE)
        expected[t] = ops.evolve(
            ops.backward_warp(expected[source], backward_flow), evidence, 3, ENERGY
        )
    result = propagate_keyframes(
        phi[KEYFRAMES], color, motion, schedule, 3, ENERGY, motion_weight, rigid
    )
    assert_close(result, torch.stack([expected[t] for t in range(len(frames))]), 1e-6)


@on_devices
@pytest.mark.parametrize("rigid", [False, True])
def test_smoothing_is_synchronous_and_stays_within_each_run(device, rigid):
    frames, start, motion, schedule = make_packed_volume(device)
    evidence = make_noise(1, *start.shape).to(device)
    free = [t for t in range(len(frames)) if t not in (1, 8)]
    senders = {t: [s for s in (t - 1, t + 1) if s in find_run(t)] for t in free}
    flows = {(t, s): measure_flow(frames, t, s) for t in free for s in senders[t]}
    for t, s in flows if rigid else ():
        flows[t, s] = ops.register(
            motion.grey[t], flows[t, s], resize_images(start[t], FLOW_SIZE).sigmoid()
        )

    phi = start.clone()
    for _ in range(3):
        old = phi.clone()
        for t in free:
            pull = sum(ops.backward_warp(old[s], flows[t, s]) for s in senders[t]) + 0 * old[t]
            stiffness = old.new_full((1, 1), len(senders[t]))
            message = 2 * ENERGY.temporal * pull, 2 * ENERGY.temporal * stiffness
            phi[t] = ops.evolve(old[t], evidence[t], 2, ENERGY, message)

    arguments = start, evidence, motion, schedule.has_neighbor, torch.tensor(free, device=device)
    assert_close(smooth_volume(*arguments, 3, 2, ENERGY, rigid), phi, 1e-6)
    assert_close(
        smooth_volume(*arguments, 3, 2, ENERGY, rigid, 99.0),
        smooth_volume(*arguments, 1, 2, ENERGY, rigid),
    )


@on_devices
def test_disagreement_increases_for_inconsistent_keyframe(device):
    frames, masks = (part.to(device) for part in make_moving_disc(0, 9))
    masks[8] = masks[8].roll(20, -2)
    phi = ops.propagate(ops.signed_distance(masks[::4]).double(), frames, [0, 4, 8], iterations=0)
    meeting_frames = make_schedule(9, [0, 4, 8], device=device).meeting_frames
    consistent, inconsistent = measure_disagreement(
        phi, ops.measure_motion(frames), meeting_frames
    ).tolist()
    assert consistent < 0.3 < 0.6 < inconsistent


@on_devices
def test_propagate_tracks_disc_from_single_keyframe(device):
    frames, masks = (part.to(device) for part in make_moving_disc(0, 11))
    phi = ops.propagate(ops.signed_distance(masks[3:4]), frames.float(), [3])
    assert compute_iou(masks[3], masks[10]) < 0.4
    assert compute_iou(phi > 0, masks).min() > 0.9


@on_devices
def test_refine_reduces_mask_jitter(device):
    frames, masks = (part.to(device) for part in make_moving_disc(0, 8))
    rough = torch.stack([mask.roll(2 * (-1) ** t, -2) for t, mask in enumerate(masks)])
    refined = ops.refine(ops.signed_distance(rough), frames.float()) > 0
    assert compute_iou(refined, masks).mean() > (1 + compute_iou(rough, masks).mean()) / 2
