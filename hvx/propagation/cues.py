"""The interpolation network's input cues, from the keyframes on either side of each frame."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.color import color_bins, color_models, compute_stripe_log_ratio, look_up, split_stripes
from hvx.ops.filters import resize_images
from hvx.ops.motion import Motion
from hvx.ops.schedule import DeviceLike, find_adjacent_keyframes, upload_values
from hvx.ops.warp import make_pixel_grid, make_sampling_grid, sample_channels

# The cap of a keyframe's |Φ|, in pixels.
BAND = 6
_COLOR_LEVELS = 12
# The L1 RGB difference at which noise and a real change are equally likely.
_NOISE_LEVEL = 0.12


class KeyframePairs(NamedTuple):
    """The N non-keyframes of a volume, each paired with two keyframes, the nearer first.

    A frame with a keyframe on one side only is paired with it twice.
    """

    rows: Tensor  # (N,) frame indices
    keyframe_indices: Tensor  # (N, 2), into the volume's keyframes
    far_weight: Tensor  # (N,), the farther keyframe's interpolation weight, from 0 to 0.5
    flow_indices: Tensor  # (N, 2), the entry of `Motion.flow` for one frame toward each keyframe
    # For each distance d from 1, (2, n) indices into the 2N (frame, keyframe) pairs: those at
    # distance d, and those with the same keyframes at distance d + 1.
    steps: list[Tensor]


def pair_with_keyframes(
    length: int, keys: Sequence[int], starts: Sequence[int] = (0,), device: DeviceLike = "cpu"
) -> KeyframePairs:
    """Pair frames with keyframes. The arguments are those of `make_schedule`.

    Example:
        >>> pair_with_keyframes(5, [0, 3]).keyframe_indices.tolist()
        [[0, 1], [1, 0], [1, 1]]
    """
    rows, pairs, far_weights = sorted(set(range(length)) - set(keys)), list[tuple[int, int]](), []
    adjacent = find_adjacent_keyframes(length, keys, starts)
    for row in rows:
        near, far = (keys[k] for k in adjacent[row])
        pairs += [(row, near), (row, far)]
        far_weights.append(abs(row - near) / (abs(row - near) + abs(row - far)))
    pair_indices = {pair: n for n, pair in enumerate(pairs)}
    steps: dict[int, list[tuple[int, int]]] = {}
    for n, (row, key) in enumerate(pairs):
        if (neighbor := row + (1 if key > row else -1)) != key:
            steps.setdefault(abs(row - key), []).append((pair_indices[neighbor, key], n))

    upload = partial(upload_values, device=device)
    keyframe_indices = upload([adjacent[row] for row in rows]).view(-1, 2)
    far_weight = upload(far_weights, dtype=torch.float32)
    flow_indices = upload([2 * row + (key > row) for row, key in pairs]).view(-1, 2)
    step_indices = [upload(steps[distance]).T for distance in sorted(steps)]
    return KeyframePairs(upload(rows), keyframe_indices, far_weight, flow_indices, step_indices)


@promote_floats
def compute_flow_to_keyframes(motion: Motion, pairs: KeyframePairs) -> Tensor:
    """Return the (N, 2, 2, h, w) flow from frames to their keyframes, chained frame by frame."""
    check_tensor("motion.flow", motion.flow, "2T", 2, "h", "w")
    chained = motion.flow[pairs.flow_indices.flatten()]
    size = (chained.shape[2], chained.shape[3])
    for source, target in pairs.steps:
        flow = chained[target]
        chained[target] = flow + sample_channels(chained[source], make_sampling_grid(flow, size))
    return chained.unflatten(0, (-1, 2))


def compute_color_tables(images: Tensor, phi: Tensor) -> Tensor:
    """Return each keyframe's log(Pf / Pb) for each stripe and color bin."""
    bins, inside = color_bins(images, _COLOR_LEVELS), (3 * phi).sigmoid()
    models = color_models(split_stripes(bins), split_stripes(inside), _COLOR_LEVELS)
    return compute_stripe_log_ratio(models)


@promote_floats
def gather_cues(frames: Tensor, keyframes: Tensor, tables: Tensor, flow: Tensor) -> Tensor:
    """Return (N, 2, 4, H, W): four cues from −1 to 1, from each of a frame's two keyframes.

    The cues are the keyframe's warped Φ, the photometric error of that warp, the difference from
    the keyframe's background, and the color posterior.

    Args:
        frames: (N, 3, H, W).
        keyframes: (N, 2, 4, H, W), RGB and Φ.
        tables: from `compute_color_tables`.
        flow: from `compute_flow_to_keyframes`.
    """
    check_tensor("frames", frames, "N", 3, "H", "W")
    size = (frames.shape[-2], frames.shape[-1])
    check_tensor("keyframes", keyframes, len(frames), 2, 4, *size)
    check_tensor("flow", flow, len(frames), 2, 2, "h", "w")

    def warp_keyframes(flow: Tensor) -> tuple[Tensor, Tensor]:
        warped = sample_channels(keyframes, make_sampling_grid(flow, size))
        change = (warped[:, :, :3] - frames[:, None]).abs_().sum(2)
        return warped[:, :, 3], (change - _NOISE_LEVEL) / (change + _NOISE_LEVEL)

    phi, warp_error = warp_keyframes(flow)
    weight = resize_images((phi < -3) * (1 - warp_error) ** 2, (flow.shape[-2], flow.shape[-1]))
    affine_phi, affine_error = warp_keyframes(_fit_affine_flow(flow, weight))  # camera motion
    bins = split_stripes(color_bins(frames, _COLOR_LEVELS))
    color = look_up(tables, bins[:, None]).flatten(-3, -2)
    cues = [phi / BAND, warp_error, affine_error * (affine_phi < 0), (color / 5).clamp_(-1, 1)]
    return torch.stack(cues, 2)


def _fit_affine_flow(flow: Tensor, weight: Tensor) -> Tensor:
    """Fit an affine flow robustly, by iteratively reweighted least squares."""
    coordinates = make_pixel_grid(flow).flatten(1) / flow.shape[-2] - 0.5
    basis = torch.cat([coordinates, torch.ones_like(coordinates[:1])])
    ridge = 1e-2 * torch.eye(3, dtype=flow.dtype, device=flow.device)
    values, weight = flow.flatten(-2), weight.flatten(-2).unsqueeze(-2)
    robust_weight = weight
    for _ in range(3):
        weighted = (robust_weight * basis).mT
        a, b, c = (basis @ weighted + ridge).unbind(-1)
        # Invert by cofactors, because torch.linalg synchronizes with the GPU.
        inverse = torch.stack([b.cross(c, -1), c.cross(a, -1), a.cross(b, -1)], -1)
        determinant = (a * inverse[..., 0]).sum(-1)[..., None, None]
        fitted = (values @ weighted) @ (inverse / determinant) @ basis
        robust_weight = weight / (0.1 + (fitted - values).square().sum(-2, keepdim=True))
    return fitted.view_as(flow)
