"""Stages 3 and 4 of the paper, on a volume with keyframes."""

from collections.abc import Callable

import torch
from torch import Tensor

from hvx.ops.color import color_bins, color_models, compute_stripe_log_ratio, look_up, split_stripes
from hvx.ops.filters import resize_images
from hvx.ops.level_set import Energy, evolve
from hvx.ops.motion import Motion
from hvx.ops.registration import register
from hvx.ops.schedule import Schedule
from hvx.ops.temporal import make_neighbor_grids, temporal_messages
from hvx.ops.warp import backward_warp, forward_warp, sample_images

_LOGIT_EPSILON = 0.02
_COLOR_LEVELS = 12


def compute_color_evidence(
    frames: Tensor, inside: Tensor, schedule: Schedule, decay_frames: float
) -> Tensor:
    """Return the color cue log(Pf / Pb) of (..., T, 3, H, W) frames, from the keyframes' colors.

    `inside` is the keyframes' (..., K, H, W) foreground probability. The color counts of a keyframe
    `decay_frames` from the nearest one have weight 1/e.
    """
    bins = split_stripes(color_bins(frames, _COLOR_LEVELS))
    keyframe_bins = bins.index_select(-4, schedule.keyframes)
    counts = color_models(keyframe_bins, split_stripes(inside), _COLOR_LEVELS)
    weights = (-schedule.keyframe_distances / decay_frames).exp().to(counts.dtype)
    tables = compute_stripe_log_ratio((weights @ counts.flatten(-3)).view_as(counts))
    return look_up(tables.index_select(-3, schedule.nearest_keyframe), bins).flatten(-3, -2)


def advance_level_sets(
    phi: Tensor,
    color: Tensor,
    gray: Tensor,
    forward_flow: Tensor,
    backward_flow: Tensor,
    iterations: int,
    energy: Energy,
    motion_weight: float,
    rigid: bool,
) -> Tensor:
    """Propagate level sets by one frame. `color` and `gray` belong to the target frames."""
    inside = resize_images(phi / energy.width, (gray.shape[-2], gray.shape[-1])).sigmoid()
    warped = backward_warp(phi, register(gray, backward_flow, inside) if rigid else backward_flow)
    if motion_weight and iterations:
        log_odds = forward_warp(inside, forward_flow).logit(_LOGIT_EPSILON) * motion_weight
        # Eq. 9 multiplies the cues, so their log ratios add.
        color = color + resize_images(log_odds, (phi.shape[-2], phi.shape[-1]))
    return evolve(warped, color, iterations, energy)


def propagate_keyframes(
    keyframe_phi: Tensor,
    color: Tensor,
    motion: Motion,
    schedule: Schedule,
    iterations: int,
    energy: Energy,
    motion_weight: float,
    rigid: bool,
    step: Callable[..., Tensor] = advance_level_sets,
) -> Tensor:
    """Propagate (..., K, H, W) level sets to all frames. `step` may be a compiled equivalent."""
    phi = torch.zeros_like(color).index_copy_(-3, schedule.keyframes, keyframe_phi)
    for source, target in schedule.steps:
        is_forward = (target > source).long()
        target_cues = color.index_select(-3, target), motion.grey.index_select(-3, target)
        forward_flow = motion.flow.index_select(-4, 2 * source + is_forward)
        backward_flow = motion.flow.index_select(-4, 2 * target + 1 - is_forward)
        inputs = phi.index_select(-3, source), *target_cues, forward_flow, backward_flow
        target_phi = step(*inputs, iterations, energy, motion_weight, rigid)
        phi.index_copy_(-3, target, target_phi)
    return phi


def measure_disagreement(phi: Tensor, motion: Motion, meeting_frames: Tensor) -> Tensor:
    """Return (..., M): 1 − IoU of the forward and backward propagations at `meeting_frames`."""
    backward_flow = motion.flow.index_select(-4, 2 * meeting_frames + 2)
    forward = backward_warp(phi.index_select(-3, meeting_frames), backward_flow).mul(4).sigmoid()
    backward = phi.index_select(-3, meeting_frames + 1).mul(4).sigmoid()
    union = forward.maximum(backward).sum((-2, -1))
    return (forward - backward).abs().sum((-2, -1)) / union.clamp(min=1)


def evolve_with_messages(
    phi: Tensor,
    evidence: Tensor,
    neighbor_phi: Tensor,
    grids: Tensor,
    precision: Tensor,
    iterations: int,
    energy: Energy,
) -> Tensor:
    """Evolve level sets under the messages of their (..., 2n, H, W) unregistered neighbors."""
    registered = sample_images(neighbor_phi, grids).unflatten(-3, (-1, 2))
    return evolve(phi, evidence, iterations, energy, temporal_messages(registered, precision))


def smooth_volume(
    phi: Tensor,
    evidence: Tensor,
    motion: Motion,
    has_neighbor: Tensor,
    free_rows: Tensor,
    rounds: int,
    iterations: int,
    energy: Energy,
    rigid: bool,
    tolerance: float = 0.0,
    step: Callable[..., Tensor] = evolve_with_messages,
) -> Tensor:
    """Optimize (..., T, H, W) level sets jointly by synchronous message passing (Eq. 15).

    Args:
        has_neighbor: (T, 2), as in `Schedule`.
        free_rows: the frames to optimize. The others, such as keyframes, only send messages.
        rounds, iterations, energy, rigid: as in `refine`.
        tolerance: stop when a round's mean absolute change of Φ is below this. A nonzero value
            synchronizes with the device after each round.
        step: `evolve_with_messages` or a compiled equivalent.
    """
    directions = torch.arange(2, device=free_rows.device)
    has_neighbor = has_neighbor[free_rows]
    senders = (free_rows[:, None] + has_neighbor * (2 * directions - 1)).flatten()
    flow = motion.flow.index_select(-4, (2 * free_rows[:, None] + directions).flatten())
    free_phi, evidence = phi.index_select(-3, free_rows), evidence.index_select(-3, free_rows)
    free_motion = Motion(motion.grey.index_select(-3, free_rows), flow)
    grids = make_neighbor_grids(free_phi, free_motion, rigid)
    precision = has_neighbor.to(phi.dtype) * energy.temporal
    for _ in range(rounds):
        previous, neighbor_phi = free_phi, phi.index_select(-3, senders)
        free_phi = step(previous, evidence, neighbor_phi, grids, precision, iterations, energy)
        phi = phi.index_copy(-3, free_rows, free_phi)
        if tolerance and (free_phi - previous).abs().mean() < tolerance:
            break
    return phi
