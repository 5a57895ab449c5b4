"""Test `matte` on composites outside its training distribution, and compare with pymatting."""

from io import BytesIO

import numpy as np
import pymatting
import pytest
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt, gaussian_filter, shift
from skimage import data

from hvx import ops
from hvx.ops.band import Band
from hvx.ops.matting import Matting

SIDE = 208
HAIR_COLOR = np.array([0.22, 0.13, 0.08])


def make_head_alpha(seed, side=SIDE):
    """Return the alpha of a disc with radial hair strands on one side."""
    random = np.random.default_rng(seed)
    y, x = (np.mgrid[:side, :side] + 0.5) * SIDE / side - SIDE / 2
    angle, waves = np.arctan2(y, x)[..., None], random.integers(20, 130, 12)
    strands = np.sin(waves * angle + random.uniform(0, 7, 12)).mean(-1)
    width = 1.5 + 8 * (x / 76).clip(0, 1)
    return ((76 - np.hypot(x, y)) / width + 0.5 + strands * (width - 1.5) / 8).clip(0, 1)


def make_gradient_background(seed):
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    color = np.random.default_rng(seed).uniform(0.55, 0.85, 3)
    return color * (1 - 0.2 * x + 0.1 * y)[..., None]


def load_photo_background(seed, left=0):
    """Return a crop of a photograph that is not in the training set."""
    top = 30 + 60 * seed
    return 0.25 + 0.75 * data.stereo_motorcycle()[0][top:, 20 + left :][:SIDE, :SIDE] / 255


def composite_hair(alpha, background):
    return alpha[..., None] * HAIR_COLOR + (1 - alpha[..., None]) * background


def make_coarse_mask(alpha, seed):
    """Return a mask without strands, offset by up to two pixels."""
    error = np.random.default_rng(seed).uniform(-1.5, 1.5, 2)
    return shift(gaussian_filter(alpha, 2.5), error, order=1) > 0.5


def run_matte(masks, images):
    frames = torch.tensor(np.array(images), dtype=torch.float32).permute(0, 3, 1, 2)
    alpha, foreground = ops.matte(torch.tensor(np.array(masks)), frames)
    return alpha.numpy(), foreground.permute(0, 2, 3, 1).numpy()


def find_edge_band(alpha):
    return distance_transform_edt(alpha % 1 == 0) <= 8


def run_closed_form_matting(image, mask):
    phi = distance_transform_edt(mask) - distance_transform_edt(~mask)
    return pymatting.estimate_alpha_cf(image, np.where(abs(phi) > 8, mask, 0.5))


def simulate_camera(image):
    """Add sensor noise and JPEG chroma subsampling."""
    noisy = image + np.random.default_rng(0).normal(0, 0.01, image.shape)
    Image.fromarray(np.uint8(255 * noisy.clip(0, 1))).save(file := BytesIO(), "JPEG", quality=90)
    return np.asarray(Image.open(file)) / 255


def test_matte_has_lower_error_than_pymatting():
    errors = []
    for seed, background in enumerate(
        [
            make_gradient_background(0),
            make_gradient_background(1),
            load_photo_background(0),
            load_photo_background(1),
            load_photo_background(2),
            load_photo_background(3),
        ]
    ):
        truth = make_head_alpha(seed)
        image, mask, band = (
            simulate_camera(composite_hair(truth, background)),
            make_coarse_mask(truth, seed),
            find_edge_band(truth),
        )
        reference = run_closed_form_matting(image, mask)
        actual = [result[0] for result in run_matte([mask], [image])]
        row = [abs(mask - truth)[band].mean()]
        for alpha, colors in (
            actual,
            (reference, pymatting.estimate_foreground_ml(image, reference)),
        ):
            on_black = alpha[..., None] * colors - truth[..., None] * HAIR_COLOR
            row += [abs(alpha - truth)[band].mean(), abs(on_black)[band].mean()]
        errors.append(row)
    mask_error, alpha, colors, reference_alpha, reference_colors = np.mean(errors, 0)
    assert alpha < mask_error / 2
    assert alpha < reference_alpha
    assert colors < reference_colors


@pytest.mark.parametrize("seed", range(3))
def test_matte_removes_background_spill(seed):
    truth = make_head_alpha(seed)
    image = composite_hair(truth, np.array([0.1, 0.9, 0.2]))
    [alpha], [foreground] = run_matte([make_coarse_mask(truth, seed)], [image])
    soft = (alpha > 0.1) & (alpha < 0.9)
    assert soft.sum() > 500
    assert abs(foreground - HAIR_COLOR)[soft].mean() < 0.1 * abs(image - HAIR_COLOR)[soft].mean()
    assert abs(foreground - image)[alpha == 1].max() < 1e-5


@pytest.mark.parametrize("pan", [0, 2])
def test_matte_stabilizes_static_edge_under_mask_jitter(pan):
    truth = make_head_alpha(0)
    images = [composite_hair(truth, load_photo_background(1, pan * index)) for index in range(9)]
    masks = [make_coarse_mask(truth, index // 3) for index in range(9)]
    stateless = np.concatenate([run_matte([m], [i])[0] for m, i in zip(masks, images, strict=True)])

    def measure_flicker(alpha):
        return abs(np.diff(np.array(alpha, float)[:, find_edge_band(truth)], axis=0)).mean(1).max()

    stateful_flicker = measure_flicker(run_matte(masks, images)[0])
    assert stateful_flicker < measure_flicker(masks) / 5
    assert stateful_flicker < measure_flicker(stateless) / 2


@pytest.mark.parametrize("speed", [0.3, 1, 4])
def test_matte_limits_ghosting_on_moving_edge(speed):
    truths = [shift(make_head_alpha(0), (0, speed * (index - 4)), order=1) for index in range(9)]
    images, masks = (
        [composite_hair(t, load_photo_background(1)) for t in truths],
        [make_coarse_mask(t, 0) for t in truths],
    )
    stateful, stateless = run_matte(masks, images)[0][-1], run_matte(masks[-1:], images[-1:])[0][0]
    assert abs(stateful - truths[-1]).mean() < 1.35 * abs(stateless - truths[-1]).mean()


def composite_textured_hair(alpha, background):
    hair = HAIR_COLOR + 0.04 * np.random.default_rng(0).normal(size=(SIDE, SIDE, 1)).clip(-2, 2)
    return alpha[..., None] * hair + (1 - alpha[..., None]) * background


def test_matte_ignores_mask_jump_on_static_texture():
    truth = make_head_alpha(0)
    images = [
        composite_textured_hair(truth, load_photo_background(1, 2 * index)) for index in range(3)
    ]
    masks = np.array([truth > 0.5] * 2 + [distance_transform_edt(truth < 0.5) < 5])
    alpha = run_matte(masks, images)[0]
    assert abs(alpha[2] - alpha[1]).sum() < (masks[2] ^ masks[1]).sum() / 6


def test_matte_keeps_moving_hand_opaque_near_static_body():
    truth, hand = make_head_alpha(0), np.zeros((SIDE, SIDE), bool)
    hand[80:130, 8:26] = True
    images = [composite_textured_hair(truth, make_gradient_background(0))] * 2 + [
        composite_textured_hair(np.maximum(truth, hand), make_gradient_background(0))
    ]
    alpha = run_matte([truth > 0.5] * 2 + [(truth > 0.5) | hand], images)[0]
    assert alpha[2, distance_transform_edt(hand) > 2].mean() > 0.95


def test_clean_plate_reduces_alpha_error():
    truth, background = make_head_alpha(1), load_photo_background(2)
    mask, image = make_coarse_mask(truth, 1), composite_hair(truth, background)
    empty_mask = np.zeros_like(mask)
    with_plate, without_plate = (
        run_matte([empty_mask, mask], [background, image])[0][1],
        run_matte([mask], [image])[0][0],
    )
    assert abs(with_plate - truth).mean() < 0.9 * abs(without_plate - truth).mean()


def test_late_detection_does_not_corrupt_alpha():
    truth = make_head_alpha(1)
    mask, image = make_coarse_mask(truth, 1), composite_hair(truth, load_photo_background(2))
    late = run_matte([np.zeros_like(mask)] * 3 + [mask] * 3, [image] * 6)[0][3:]
    stateless = run_matte([mask], [image])[0]
    assert abs(late - truth).mean((1, 2)).max() < 1.3 * abs(stateless - truth).mean()


def test_matte_constrains_small_person_to_mask_in_clutter():
    y, x = np.mgrid[:SIDE, :SIDE]
    mask = np.hypot((x - 100) / 12, (y - 100) / 50) < 1
    image = np.random.default_rng(0).random((SIDE, SIDE, 3)) / 2 + 0.3 * mask[..., None]
    [alpha], _ = run_matte([mask], [image])
    assert alpha[distance_transform_edt(~mask) > 3].max() == 0
    assert alpha[distance_transform_edt(mask) > 3].min() > 0.999


def test_matte_preserves_detail_above_working_resolution():
    truth = np.zeros((1081, 1100))
    truth[:416, :416] = make_head_alpha(0, 416)
    # Stripes one pixel wide vanish when the frame is downsampled by 2.
    stripes = np.resize([1, -1], 1100) * ((truth > 0.3) & (truth < 0.7))
    image = composite_hair(truth + 0.2 * stripes, np.full(3, 0.8))
    [alpha], _ = run_matte([truth > 0.5], [image])
    assert (alpha - truth)[stripes != 0] @ stripes[stripes != 0] / abs(stripes).sum() > 0.15
    assert abs(alpha - truth - 0.2 * stripes)[find_edge_band(truth)].mean() < 0.03


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (90, 131)])
def test_matte_preserves_pixels_outside_band(size):
    generator = torch.Generator().manual_seed(0)
    frames = torch.rand(2, 3, *size, generator=generator)
    masks = (torch.arange(size[1]) >= 60).expand(2, *size)
    alpha, foreground = ops.matte(masks, frames)
    far = (torch.arange(size[1]) - 60).abs() > 24
    assert torch.equal(alpha[..., far], masks[..., far].float())
    assert torch.equal(foreground[..., far], frames[..., far])
    assert 0 <= min(alpha.min(), foreground.min()) <= max(alpha.max(), foreground.max()) <= 1


def test_dense_band_matches_sparse_band(monkeypatch):
    truths = [shift(make_head_alpha(0), (0, 9 * index), order=1) for index in range(3)]
    masks, images = (
        [make_coarse_mask(t, 0) for t in truths],
        [composite_hair(t, load_photo_background(1)) for t in truths],
    )
    sparse = run_matte(masks, images)
    monkeypatch.setattr("hvx.ops.band.is_host_readable", lambda tensor: False)
    assert len(Band.from_mask(torch.zeros(1, 2, 3, dtype=torch.bool)).cells) == 6
    for actual, expected in zip(run_matte(masks, images), sparse, strict=True):
        assert abs(actual - expected).max() < 1e-4


def test_matting_matches_for_uint8_and_float():
    truth = make_head_alpha(0)
    mask = torch.tensor(make_coarse_mask(truth, 0))[None]
    image = (
        (255 * torch.tensor(composite_hair(truth, load_photo_background(0))))
        .byte()
        .permute(2, 0, 1)[None]
    )
    alpha, foreground = Matting(255).process_frame(mask, image)
    expected = ops.matte(mask, image / 255)
    assert (alpha - expected[0]).abs().max() < 1e-4
    assert (foreground - 255 * expected[1]).abs().max() < 0.51
