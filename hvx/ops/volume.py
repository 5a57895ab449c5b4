"""Propagation and refinement of a whole volume, each in one call."""

from collections.abc import Sequence

from torch import Tensor

from hvx.ops.bottom_up import compute_color_evidence, propagate_keyframes, smooth_volume
from hvx.ops.checks import check_at_least, check_tensor, promote_floats
from hvx.ops.level_set import Energy
from hvx.ops.motion import measure_motion
from hvx.ops.schedule import make_schedule

_COLOR_DECAY_FRAMES = 8.0


@promote_floats
def propagate(
    phi: Tensor,
    frames: Tensor,
    keys: Sequence[int] | Tensor,
    iterations: int = 5,
    energy: Energy = Energy(),  # noqa: B008 (immutable)
    color: Tensor | float = 1.0,
    motion: float = 1.0,
    rigid: bool = False,
) -> Tensor:
    """Propagate the level sets of a few keyframes to every frame (the paper's stage 3).

    Args:
        phi: (..., K, H, W), positive inside.
        frames: (..., T, 3, H, W) in [0, 1].
        keys: the K frame indices of `phi`, in increasing order.
        iterations: level-set steps on each frame.
        energy: the posterior's constants and the step size.
        color, motion: the weights of the two cues of Eq. 9.
        rigid: register by a similarity transform, as the paper does, instead of the dense flow.

    Returns:
        (..., T, H, W), equal to `phi` on the keyframes.

    Example:
        >>> import torch
        >>> propagate(torch.randn(2, 16, 12), torch.rand(6, 3, 16, 12), [0, 4]).shape
        torch.Size([6, 16, 12])
    """
    keys = keys.tolist() if isinstance(keys, Tensor) else keys
    check_tensor("phi", phi, len(keys), "H", "W")
    check_tensor("frames", frames, *phi.shape[:-3], "T", 3, *phi.shape[-2:])
    check_at_least(0, iterations=iterations, color=color, motion=motion)
    energy.check()
    schedule = make_schedule(frames.shape[-4], keys, device=phi.device)
    flow, inside = measure_motion(frames), (phi / energy.width).sigmoid()
    cue = color * compute_color_evidence(frames, inside, schedule, _COLOR_DECAY_FRAMES)
    return propagate_keyframes(phi, cue, flow, schedule, iterations, energy, motion, rigid)


@promote_floats
def refine(
    phi: Tensor,
    frames: Tensor,
    rounds: int = 2,
    iterations: int = 2,
    energy: Energy = Energy(),  # noqa: B008 (immutable)
    color: Tensor | float = 1.0,
    rigid: bool = False,
) -> Tensor:
    """Fit level sets to their frames and to one another (the paper's stage 4). Differentiable.

    Args:
        phi: (..., T, H, W), positive inside.
        frames: (..., T, 3, H, W) in [0, 1].
        rounds: the number of temporal message passes.
        iterations: level-set steps in each round.
        energy: the posterior's constants and the step size.
        color: the weight of the color cue, whose models come from `phi` itself.
        rigid: as in `propagate`.

    Example:
        >>> import torch
        >>> refine(torch.randn(4, 16, 12), torch.rand(4, 3, 16, 12)).shape
        torch.Size([4, 16, 12])
    """
    check_tensor("phi", phi, "T", "H", "W")
    check_tensor("frames", frames, *phi.shape[:-2], 3, *phi.shape[-2:])
    check_at_least(0, rounds=rounds, iterations=iterations, color=color)
    energy.check()
    if not (length := phi.shape[-3]):
        return phi.clone()
    schedule = make_schedule(length, range(length), device=phi.device)
    flow, inside = measure_motion(frames), (phi / energy.width).sigmoid()
    cue = color * compute_color_evidence(frames, inside, schedule, _COLOR_DECAY_FRAMES)
    phi = phi.clamp(-energy.band, energy.band)
    has_neighbor, rows = schedule.has_neighbor, schedule.keyframes
    return smooth_volume(phi, cue, flow, has_neighbor, rows, rounds, iterations, energy, rigid)
