"""Test the interpolation network and its input cues."""

import numpy as np
import pytest
import torch
from fixtures import assert_close, compute_iou, make_moving_disc, make_texture, on_devices

from hvx.ops import Motion, backward_warp, measure_motion, redistance, signed_distance
from hvx.ops.filters import blur_images
from hvx.propagation.cues import (
    BAND,
    compute_color_tables,
    compute_flow_to_keyframes,
    gather_cues,
    pair_with_keyframes,
)
from hvx.propagation.interpolation_network import (
    InterpolationNetwork,
    compute_expected_error,
    predict_log_odds,
)
from training import interpolation as training


def make_inputs(frames, masks, keys, starts=(0,)):
    frames = frames.float()
    pairs = pair_with_keyframes(len(frames), keys, starts, frames.device)
    keyframes = torch.cat([frames[keys], signed_distance(masks[keys], BAND)[:, None]], 1)
    return frames, keyframes, pairs, compute_flow_to_keyframes(measure_motion(frames), pairs)


def make_waving_clip(seed, angles):
    """Return frames and masks of a body that rotates a thin arm, and the arm's masks."""
    y, x = torch.meshgrid(torch.arange(128.0) - 64, torch.arange(96.0) - 30, indexing="ij")
    angle = torch.tensor(angles)[:, None, None]
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    body = (x / 16) ** 2 + (y / 48) ** 2 < 1
    arm = (across.abs() < 4) & (along > 0) & (along < 54) & ~body
    foreground = 0.3 * make_texture(seed, 3, 128, 96) + torch.tensor([0.55, 0.2, 0.1]).view(3, 1, 1)
    background = 0.2 + 0.5 * make_texture(seed + 1, 3, 128, 96)
    return torch.where((arm | body)[:, None], foreground, background), arm | body, arm


@pytest.mark.parametrize("seed", range(10))
def test_keyframe_pairs_and_chained_flow_match_per_frame_loop(seed):
    random = np.random.default_rng(seed)
    starts = [0, *sorted(random.choice(np.arange(1, 24), 2, replace=False).tolist())]
    runs = np.split(np.arange(24), starts[1:])
    keys = sorted({int(key) for run in runs for key in random.choice(run, 2)})
    shifts = torch.tensor(random.normal(size=(48, 2)), dtype=torch.float32)
    pairs = pair_with_keyframes(24, keys, starts)
    flow = compute_flow_to_keyframes(
        Motion(torch.empty(0), shifts[..., None, None].repeat(1, 1, 4, 4)), pairs
    )

    assert pairs.rows.tolist() == [row for row in range(24) if row not in keys]
    for n, row in enumerate(pairs.rows.tolist()):
        run_keys = [key for run in runs if row in run for key in keys if key in run]
        ends = [key for key in run_keys if key < row][-1:] + [key for key in run_keys if key > row][
            :1
        ]
        near, far = sorted([ends[0], ends[-1]], key=lambda key: abs(key - row))
        assert [keys[k] for k in pairs.keyframe_indices[n]] == [near, far]
        assert_close(
            pairs.far_weight[n], abs(near - row) / (abs(near - row) + abs(far - row)), 1e-6
        )
        for side, key in enumerate((near, far)):
            flow_indices = [2 * t + (key > row) for t in range(row, key, 1 if key > row else -1)]
            assert_close(flow[n, side, :, 1, 2], shifts[flow_indices].sum(0), 1e-4)


def test_background_cue_compensates_pan_and_detects_change():
    wide = make_texture(0, 3, 64, 80).float()
    frames = torch.stack([wide[..., 2 * t : 2 * t + 64] for t in range(3)])
    frames[1, :, 20:28, 20:28] = 1
    frames, keys, pairs, flow = make_inputs(frames, torch.zeros(3, 64, 64, dtype=bool), [0, 2])
    tables = compute_color_tables(keys[:, :3], keys[:, 3])
    changed = gather_cues(
        frames[1:2], keys[pairs.keyframe_indices], tables[pairs.keyframe_indices], flow
    )[0, :, 2]
    assert changed[:, 20:28, 20:28].min() > 0.5
    assert changed[:, 32:, 8:-8].mean() < -0.5


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keys", [[0, 2], [0]])
def test_network_segments_limb_that_optical_flow_misses(device, dtype, keys):
    frames, masks, arm = (part.to(device) for part in make_waving_clip(0, [-0.8, 0.0, 0.8]))
    frames, keyframes, pairs, flow = make_inputs(frames, masks, keys)
    predicted = predict_log_odds(frames, keyframes, pairs, flow, dtype)[0] > 0
    assert (backward_warp(keyframes[0, 3], flow[0, 0]) > 0)[arm[1]].float().mean() < 0.5
    assert predicted[arm[1]].float().mean() > 0.85
    assert compute_iou(predicted, masks[1]) > 0.92


@pytest.mark.parametrize("seed", range(3))
def test_network_preserves_static_subpixel_contour(seed):
    frames, masks, _ = make_waving_clip(seed, [0.3] * 9)
    frames += 0.008 * torch.randn(frames.shape, generator=torch.Generator().manual_seed(seed))
    frames, keyframes, pairs, flow = make_inputs(frames.clamp(0, 1), masks, [0, 8])
    keyframes[:, 3] = key = redistance(blur_images(masks[0].float(), 2.5) - 0.5, BAND)
    log_odds = predict_log_odds(frames, keyframes, pairs, flow)
    phi, edge = redistance(log_odds, BAND), key.abs() < 0.75
    assert (phi - key)[:, edge].abs().mean() < 0.15
    assert phi.diff(dim=0)[:, edge].abs().mean() < 0.05
    assert compute_expected_error(log_odds).max() < 0.03


def test_expected_error_increases_under_occlusion():
    frames, masks = make_moving_disc(0, 5, (64, 64), (2, 1))
    frames[2] = make_texture(5, 3, 64, 64) * 0.2
    errors = compute_expected_error(predict_log_odds(*make_inputs(frames, masks, [0, 4])))
    assert errors[1] > 3 * max(errors[0], errors[2])
    assert compute_expected_error(torch.full((4, 4), -1000.0)) == 1


@pytest.mark.parametrize("size", [(48, 40), (50, 45), (192, 128), (320, 256)])
def test_network_accepts_any_crop_size(size):
    frames, masks = make_moving_disc(1, 3, size, (2, 1))
    assert (
        compute_iou(predict_log_odds(*make_inputs(frames, masks, [0, 2]))[0] > 0, masks[1]) > 0.93
    )


@on_devices
def test_prediction_is_independent_of_other_runs_and_batch_size(device):
    first, second = (
        [part.to(device) for part in make_moving_disc(seed, 4, (48, 48))] for seed in (0, 1)
    )
    unbatched = predict_log_odds(*make_inputs(*second, [0, 3]), batch_size=1)
    both = (torch.cat(parts) for parts in zip(first, second, strict=True))
    packed = predict_log_odds(*make_inputs(*both, [1, 4, 7], [0, 4]))[3:]
    assert_close(packed.sigmoid(), unbatched.sigmoid(), 0.02)


def test_errors_name_invalid_argument():
    frames, keys, pairs, flow = make_inputs(*make_moving_disc(0, 3, (32, 32)), [0, 2])
    valid = {"frames": frames, "keyframes": keys, "pairs": pairs, "flow": flow}
    invalid = [("frames", frames[:, :2]), ("frames", frames.long()), ("keyframes", keys[..., :16])]
    for name, value in [*invalid, ("flow", flow[:, :1]), ("batch_size", 0)]:
        with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
            predict_log_odds(**valid | {name: value})
    with pytest.raises(ValueError, match="frame 2"):
        pair_with_keyframes(4, [0], [0, 2])


def test_network_makes_no_host_transfer_on_meta_device():
    pairs = pair_with_keyframes(4, [0, 3], device="meta")
    with torch.device("meta"):
        frames, keys = torch.empty(2, 3, 32, 24), torch.empty(2, 4, 32, 24)
        network = InterpolationNetwork()
        motion = Motion(frames, torch.empty(8, 2, 16, 12))
    tables, memory = compute_color_tables(keys[:, :3], keys[:, 3]), network.encode_keyframes(keys)
    indices, flow = pairs.keyframe_indices, compute_flow_to_keyframes(motion, pairs)
    cues = gather_cues(frames, keys[indices], tables[indices], flow)
    log_odds, _ = network(frames, cues, memory[pairs.keyframe_indices], pairs.far_weight)
    assert log_odds.is_meta and log_odds.shape == (2, 32, 24)


def test_training_is_deterministic(monkeypatch):
    monkeypatch.setattr("training.interpolation_clips._SWATCHES", 4)
    monkeypatch.setattr(training, "choose_network_dtype", lambda _: torch.float32)

    def train_weights(steps):
        pool = training.generate_examples(0, (32, 32))
        return torch.nn.utils.parameters_to_vector(
            parameter.contiguous()
            for parameter in training.train_network(pool, pool, steps).parameters()
        )

    with torch.random.fork_rng():
        first, second, shorter = train_weights(3), train_weights(3), train_weights(2)
    assert first.equal(second) and not first.equal(shorter)
