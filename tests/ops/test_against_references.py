"""Compare each batched op with scipy or with a loop over frames and pixels."""

import itertools
import math
import statistics
from collections import defaultdict

import numpy as np
import pytest
import torch
from fixtures import assert_close, make_noise, make_texture, on_devices
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree
from torchvision.ops import masks_to_boxes

from hvx import ops
from hvx.ops import distance, templates
from hvx.ops.edges import fit_edge_model, snap_to_edges

pytestmark = on_devices


def make_test_masks():
    """Return blobs, isolated pixels, a single corner pixel and its complement."""
    masks = torch.cat([make_noise(0, 3, 23, 37, sigma=3) > 0.8, make_noise(1, 2, 23, 37) > 2])
    corner = torch.zeros(1, 23, 37, dtype=torch.bool)
    corner[0, -1, 0] = True
    return torch.cat([masks, corner, ~corner])


@pytest.mark.parametrize("band", [None, 1, 2, 6, 11, 12, 30, 181, 182])
def test_distances_match_scipy(device, band):
    masks = make_test_masks()
    if band:
        assert (ops.distance_to(masks.to(device) & False, band) == band).all()
    outside, inside = (
        np.stack([ndimage.distance_transform_edt(mask) for mask in side.numpy()]).clip(max=band)
        for side in (~masks, masks)
    )
    assert_close(ops.distance_to(masks.to(device), band), outside, 1e-5)
    signed = np.where(masks, inside - 0.5, 0.5 - outside)
    assert_close(ops.signed_distance(masks.to(device), band), signed, 1e-5)


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 1), (2, 3), (128, 127), (200, 256)])
def test_distances_match_scipy_on_thin_and_large_images(device, size):
    mask = torch.zeros(size, dtype=torch.bool)
    mask[0, -1] = True
    assert_close(
        ops.distance_to(mask.to(device)), ndimage.distance_transform_edt(~mask.numpy()), 1e-5
    )


@pytest.mark.parametrize("size", [(1, 40), (37, 23), (230, 140), (90, 520)])
@pytest.mark.parametrize("band", [None, 12, 30, 254, 255, 300])
def test_all_distance_implementations_match_kd_tree(device, size, band):
    corner = torch.zeros(1, *size, dtype=torch.bool)
    corner[0, 0, -1] = True
    masks = torch.cat(
        [make_noise(0, 1, *size, sigma=9) > 0.8, make_noise(1, 1, *size) > 2, corner, ~corner]
    )
    masks = torch.cat([masks, corner & False, corner | True])
    cap, pixels = band or math.ceil(math.hypot(*size)), np.indices(size).reshape(2, -1).T
    sample_indices = np.random.default_rng(0).choice(len(pixels), 300)
    outside, inside = (
        np.stack(
            [KDTree(np.argwhere(mask)).query(pixels[sample_indices])[0] for mask in side]
        ).clip(max=cap)
        for side in (masks.numpy(), ~masks.numpy())
    )
    masks, signed = masks.to(device), inside - outside + np.where(inside, -0.5, 0.5)
    assert_close(ops.distance_to(masks, band).flatten(1)[:, sample_indices], outside, 1e-4)
    assert_close(ops.signed_distance(masks, band).flatten(1)[:, sample_indices], signed, 1e-4)
    # Also test the non-CPU implementation, which a CPU-only run would not reach.
    assert_close(
        distance._compute_fixed_pass_distance(masks, cap).flatten(1)[:, sample_indices],
        outside,
        1e-4,
    )


def test_redistance_recovers_a_circle_to_a_fraction_of_a_pixel(device):
    y, x = torch.meshgrid(*[torch.arange(40.0, device=device)] * 2, indexing="ij")
    radius = torch.hypot(x - 19.3, y - 20.6)
    phi, truth = ops.redistance(11.4**2 - radius**2), 11.4 - radius
    assert torch.equal(phi > 0, truth > 0)
    assert (phi - truth)[truth.abs() < 0.3].abs().max() < 0.02
    assert (phi - truth).abs().max() < 0.55


def compute_reference_forward_warp(image, flow):
    height, width = image.shape
    splats = defaultdict(list)
    for y, x in np.ndindex(height, width):
        row, column = round(y + flow[1, y, x]), round(x + flow[0, y, x])
        if 0 <= row < height and 0 <= column < width:
            splats[row, column].append(image[y, x])
    means = {position: statistics.mean(values) for position, values in splats.items()}
    result = np.zeros_like(image)
    for y, x in np.ndindex(height, width):
        neighborhood = itertools.product(range(y - 1, y + 2), range(x - 1, x + 2))
        neighbors = [means[position] for position in neighborhood if position in means]
        result[y, x] = means.get((y, x), statistics.median_low(neighbors or [0]))
    return result


@pytest.mark.parametrize("flow_scale", [0.0, 0.8, 3.0, 12.0])
def test_forward_warp_averages_collisions_and_fills_holes_with_the_median(device, flow_scale):
    images, flow = make_noise(0, 3, 10, 13), make_noise(1, 3, 2, 10, 13) * flow_scale
    expected = np.stack(
        [
            compute_reference_forward_warp(*pair)
            for pair in zip(images.numpy(), flow.numpy(), strict=True)
        ]
    )
    assert_close(ops.forward_warp(images.to(device), flow.to(device)), expected)


def compute_reference_backward_warp(image, flow):
    coordinates = np.indices(image.shape) + np.asarray(flow)[::-1]
    return ndimage.map_coordinates(image, coordinates, order=1, mode="nearest")


def test_backward_warp_matches_scipy(device):
    images, flow = make_noise(0, 3, 10, 13), make_noise(1, 3, 2, 10, 13) * 3
    expected = np.stack(
        [compute_reference_backward_warp(*pair) for pair in zip(images, flow, strict=True)]
    )
    assert_close(ops.backward_warp(images.to(device), flow.to(device)), expected)


@pytest.mark.parametrize("warp", [ops.backward_warp, ops.forward_warp])
def test_warp_broadcasts_flow_over_channels(device, warp):
    images, flow = make_noise(0, 3, 3, 10, 13).to(device), make_noise(1, 3, 2, 10, 13).to(device)
    expected = torch.stack([warp(channel, flow) for channel in images.unbind(1)], 1)
    assert_close(warp(images, flow[:, None]), expected)
    with pytest.raises(ValueError, match=r"^flow"):
        warp(images, flow)


def test_propagate_accepts_tensor_keys(device):
    phi, frames = make_noise(0, 2, 12, 10).to(device), make_texture(1, 4, 3, 12, 10).to(device)
    assert_close(
        ops.propagate(phi, frames, torch.tensor([0, 3])), ops.propagate(phi, frames, [0, 3])
    )


def test_backward_warp_rescales_coarse_flow(device):
    image = make_noise(0, 12, 16)
    coarse = torch.tensor([0.5, -1.25]).double().view(2, 1, 1).expand(2, 6, 4)
    expected = compute_reference_backward_warp(image, np.array([2.0, -2.5]).reshape(2, 1, 1))
    assert_close(ops.backward_warp(image.to(device), coarse.to(device)), expected)


def make_similarity_flow(size, shift, angle, scale):
    """Return the flow of a rotation and a scaling about the center, then a translation."""
    y, x = np.indices(size) - (np.array(size).reshape(2, 1, 1) - 1) / 2
    moved = (x + 1j * y) * (scale * np.exp(1j * angle) - 1) + complex(*shift)
    return torch.from_numpy(np.stack([moved.real, moved.imag]))


MOTIONS = [((0, 0), 0, 1), ((0.4, -0.3), 0, 1), ((4, 3), 0, 1), ((1, -2), 0.06, 1.04)]


@pytest.mark.parametrize("channels", [1, 3])
def test_flow_recovers_known_motions(device, channels):
    size = (64, 80)
    truth = torch.stack([make_similarity_flow(size, *motion) for motion in MOTIONS])
    second = (
        make_texture(0, channels, *size) + make_noise(1, channels, *size, sigma=6).sigmoid()
    ) / 2
    first = torch.tensor(
        np.array(
            [[compute_reference_backward_warp(plane, flow) for plane in second] for flow in truth]
        )
    )
    flow = ops.optical_flow(first.float().to(device), second.expand_as(first).float().to(device))
    errors = (flow.cpu() - truth)[..., 8:-8, 8:-8].norm(dim=1).mean((1, 2))
    assert errors.max() < 0.25, errors


def test_motion_interleaves_backward_and_forward_flow(device):
    image = make_texture(0, 3, 64, 64).float().to(device)
    frames = torch.stack([image.roll(shift, -1) for shift in (0, 2, 6)])
    flow = ops.measure_motion(frames, shrink=2).flow[..., 8:-8, 8:-8].mean((-2, -1))
    assert_close(flow, [[0, 0], [1, 0], [-1, 0], [2, 0], [-2, 0], [0, 0]], 0.1)


def test_register_recovers_similarity_transform(device):
    size = (40, 30)
    image, weight = make_texture(0, *size), (make_noise(1, *size, sigma=5) > 0).double()
    truth = torch.stack([make_similarity_flow(size, *motion) for motion in MOTIONS])
    flow = torch.where(weight > 0, truth + 0.2 * make_noise(2, *truth.shape), 9.0)
    rigid = ops.register(image.to(device), flow.to(device), weight.to(device))
    assert (rigid.cpu() - truth).abs().max() < 0.15


def test_register_matches_lucas_kanade_least_squares(device):
    size = (20, 24)
    image, weight, flow = (
        make_texture(0, *size),
        make_noise(1, *size).abs(),
        make_noise(2, 2, *size, sigma=6),
    )
    slope = np.stack(np.gradient(np.pad(image, 1, "edge")))[::-1, 1:-1, 1:-1]
    motions = ((1, 0), 0, 1), ((0, 1), 0, 1), ((0, 0), 0, 2), ((0, 0), 1, 1)
    basis = np.stack([make_similarity_flow(size, *motion) for motion in motions])
    root = weight.sqrt().numpy()
    system = ((basis * slope).sum(1) * root).reshape(4, -1).T
    solution = np.linalg.lstsq(system, ((flow.numpy() * slope).sum(0) * root).ravel())[0]
    rigid = ops.register(image.to(device), flow.to(device), weight.to(device))
    assert_close(rigid, np.tensordot(solution, basis, 1), 0.01)


@pytest.mark.parametrize("size", [(7, 5), (40, 33), (9, 50)])
def test_resample_matches_pillow_bilinear(device, size):
    images = make_noise(0, 3, 48, 60).float()
    boxes = torch.tensor([[10, 8, 40, 38], [20.5, 12.25, 31, 30.5], [9, 7, 50, 40]])
    expected = [
        Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR, box)
        for image, box in zip(images.numpy(), boxes.tolist(), strict=True)
    ]
    assert_close(ops.resample(images.to(device), boxes.to(device), size), np.stack(expected), 1e-4)


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (200, 33)])
def test_sparse_resample_matches_dense_values_and_gradients(device, size, monkeypatch):
    images = make_noise(0, 2, 1, 170, 161).to(device).mT.requires_grad_()
    boxes = [[10.2, 8.1, 140, 99.3], [-30.5, -12.2, 31, 300.7], [150.1, 140.2, 190.4, 163.3]]
    boxes = images.new_tensor([*boxes, [-900.1, 5.2, 900.2, 7.1], [5.3] * 4]).requires_grad_()

    def resample_with_gradients(boxes):
        resampled = ops.resample(images, boxes, size)
        return resampled, *torch.autograd.grad(resampled.sin().sum(), (images, boxes))

    large = [resample_with_gradients(box_batch) for box_batch in (boxes, *boxes)]
    monkeypatch.setattr("hvx.ops.crops._MIN_SPARSE_SIDE", 1000)
    torch.testing.assert_close(
        large, [resample_with_gradients(box_batch) for box_batch in (boxes, *boxes)]
    )


def test_resample_replicates_border(device):
    image = make_noise(0, 6, 7)
    padded = ops.resample(image.to(device), image.new_tensor([-2, -2, 9, 8]).to(device), (10, 11))
    assert_close(padded, np.pad(image, 2, "edge"))


@pytest.mark.parametrize("stretch", [1, 4])
def test_mask_boxes_match_torchvision_with_exclusive_ends(device, stretch):
    masks = make_test_masks().repeat_interleave(stretch, -1)
    assert_close(
        ops.mask_boxes(masks.to(device)), masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    )
    assert not ops.mask_boxes(torch.zeros(3, 4, dtype=torch.bool, device=device)).any()


def count_colors(image, weights, levels):
    colors, grid = image.flatten(1).T.numpy(), [(0, 1)] * 3
    return np.histogramdd(colors, levels, grid, weights=np.ravel(weights))[0]


def smooth_counts(counts, spread):
    """Distribute each count over nearby colors, conserving the total at the cube's faces."""
    kernel = (1 - np.abs(np.arange(-3, 4)) / spread).clip(0)
    kernel = np.einsum("i,j,k", kernel, kernel, kernel)
    normalizer = ndimage.correlate(np.ones_like(counts), kernel, mode="constant")
    return ndimage.correlate(counts / normalizer, kernel, mode="constant")


def test_color_models_and_posteriors_match_numpy(device):
    levels, spread, floor = 8, 1.6, 0.2
    images, inside = make_texture(0, 2, 3, 12, 10), make_noise(1, 2, 12, 10).sigmoid()
    bins = ops.color_bins(images.to(device), levels)
    models = ops.color_models(bins, inside.to(device), levels)
    evidence = ops.look_up(ops.color_log_ratio(models, spread, floor), bins)
    for n, image in enumerate(images):
        counts = [count_colors(image, weights, levels) for weights in (inside[n], 1 - inside[n])]
        assert_close(models[n], np.reshape(counts, (2, -1)))
        pf, pb = (smooth_counts(c, spread) / c.sum() + floor / levels**3 for c in counts)
        assert_close(evidence[n], np.log(pf / pb)[tuple((image * levels).long().numpy())], 1e-6)


def test_color_bins_match_for_uint8_and_float(device):
    ramp = torch.arange(256, dtype=torch.uint8, device=device).expand(3, 1, 256)
    expected = (ramp[0].long() // 16) * (256 + 16 + 1)
    assert ops.color_bins(ramp).equal(expected)
    assert ops.color_bins(ramp / 255).equal(expected)


def test_the_inward_direction_points_at_the_local_center_of_mass(device):
    inside, radius = (make_noise(0, 24, 28, sigma=4) > 0).double(), 4
    alpha = ops.inward_direction(inside.to(device), radius).cpu().numpy()
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1][::-1]
    kernel = (1 - np.abs(offsets) / radius).prod(0)
    moments = np.stack([ndimage.correlate(inside, kernel * offset) for offset in offsets])
    length = np.hypot(*moments) / kernel.sum()
    is_defined = np.pad(length[4:-4, 4:-4] > 0.1, 4)
    assert is_defined.sum() > 50
    assert (
        np.abs(
            alpha[:, is_defined] - moments[:, is_defined] / np.hypot(*moments[:, is_defined])
        ).max()
        < 0.01
    )
    assert np.abs(ops.inward_direction(torch.ones(9, 9, device=device)).cpu().numpy()).max() < 1e-3


def compute_chi_squared(first, second):
    p, q = np.ravel(first) / np.sum(first), np.ravel(second) / np.sum(second)
    return sum((a - b) ** 2 / (a + b) for a, b in zip(p, q, strict=True) if a + b) / 2


def compute_polar_histogram(mask):
    y, x = 2 * (np.argwhere(mask).T + 0.5) / np.reshape(mask.shape, (2, 1)) - 1
    rings, sectors = [0, 0.25, 0.5, 0.75, 2], np.linspace(-math.pi, math.pi, 13)
    return np.histogram2d(np.hypot(x, y), np.arctan2(y, x), (rings, sectors))[0]


def test_template_distances_match_eq_2_to_4(device):
    images = make_texture(0, 2, 3, 32, 24)
    bank = ops.signed_distance(make_noise(1, 3, 32, 24, sigma=5) > 0, 6).double()
    masks, distances = ops.score_templates(bank.to(device), images.to(device))
    for k, n in np.ndindex(2, 3):
        start, mask = (bank[n] > 0).numpy(), masks[k, n].bool().cpu().numpy()
        assert (start != mask).any()
        unbatched = ops.score_templates(bank[n, None], images[k])[0][0]
        assert np.array_equal(unbatched, mask)

        shape = compute_chi_squared(compute_polar_histogram(start), compute_polar_histogram(mask))
        color = compute_chi_squared(
            count_colors(images[k], mask, 12), count_colors(images[k], ~mask, 12)
        )
        contour = np.argwhere(mask & ~ndimage.binary_erosion(mask, border_value=1))
        edges = np.argwhere(templates.detect_edges(images[k]).numpy())
        edge = np.linalg.norm(contour[:, None] - edges, axis=-1).min(1).clip(max=8).mean()
        assert_close(distances[k, n], [shape, color, edge], 1e-6)


def test_detect_edges_finds_square_contour(device):
    square = np.zeros((32, 32), bool)
    square[8:20, 10:24] = True
    image = torch.from_numpy(square).float().expand(3, 32, 32)
    edges = templates.detect_edges(image.to(device)).cpu().numpy()
    assert not (edges & (ndimage.binary_erosion(square) | ~ndimage.binary_dilation(square))).any()
    assert (ndimage.binary_dilation(edges) | ndimage.binary_erosion(square))[square].all()


def test_an_upsampled_contour_snaps_to_the_images_edge(device):
    y, x = torch.meshgrid(*[torch.arange(96.0, device=device)] * 2, indexing="ij")
    truth = x < 48 + 3 * (y / 3).sin()
    image, full_box = (0.2 + 0.6 * truth).expand(3, -1, -1), x.new_tensor([0, 0, 96, 96])
    field, guide = (
        ops.resample((48 - x) / 4, full_box, (24, 24)),
        ops.resample(image, full_box, (24, 24)),
    )
    unsnapped, snapped = (
        snap_to_edges(fit_edge_model(field, guide, strength), image) for strength in (0.0, 2.5)
    )
    assert_close(unsnapped, ops.resample(field, full_box / 4, (96, 96)), 1e-4)
    assert ((snapped > 0) != truth).sum() < ((unsnapped > 0) != truth).sum() / 4


def test_probabilistic_template_matches_eq_1_and_5(device):
    masks, distances, kappa = (
        (make_noise(0, 2, 5, 6, 7) > 0).double(),
        make_noise(1, 2, 5, 3),
        make_noise(2, 4),
    )
    result = ops.probabilistic_template(masks.to(device), distances.to(device), kappa.to(device))
    for k in range(2):
        odds = [math.exp(kappa[0] + sum(kappa[1:] * r)) for r in distances[k]]
        weights = [value / (1 + value) for value in odds]
        assert_close(
            result[k], sum(w * h for w, h in zip(weights, masks[k], strict=True)) / sum(weights)
        )
