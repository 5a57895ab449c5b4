"""The motion between the neighboring frames of a volume."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from kornia.color import rgb_to_grayscale
from torch import Tensor

from hvx.ops.checks import check_at_least, check_tensor, check_unit_range, promote_floats
from hvx.ops.filters import resize_images
from hvx.ops.flow import optical_flow


class Motion(NamedTuple):
    """Flow at a coarser resolution than the frames.

    Attributes:
        grey: (..., T, h, w), the grayscale frames at the flow's resolution.
        flow: (..., 2T, 2, h, w). Entry 2t is the flow from frame t to t − 1, and entry 2t + 1
            from t to t + 1. Flow that would leave the volume is zero.
    """

    grey: Tensor
    flow: Tensor


@promote_floats
def measure_motion(
    frames: Tensor,
    shrink: int = 2,
    iterations: int = 2,
    color: bool = True,
    flow: Callable[..., Tensor] = optical_flow,
) -> Motion:
    """Measure the flow in both directions between all adjacent (..., T, 3, H, W) frames.

    Args:
        frames: in [0, 1].
        shrink: the downsampling factor from the frames to the flow.
        iterations: as in `optical_flow`.
        color: match RGB instead of grayscale, which is slightly more accurate and slower.
        flow: `optical_flow` or a compiled equivalent.

    Example:
        >>> measure_motion(torch.rand(5, 3, 32, 24)).flow.shape
        torch.Size([10, 2, 16, 12])
    """
    check_tensor("frames", frames, "T", 3, "H", "W")
    check_at_least(1, shrink=shrink)
    height, width = frames.shape[-2:]
    size = (max(height // shrink, 1), max(width // shrink, 1))
    if color:
        resized = resize_images(frames, size)
        gray = rgb_to_grayscale(resized)
    else:
        resized = gray = resize_images(rgb_to_grayscale(frames), size)
    check_unit_range("frames", resized)
    targets = stack_neighbors(resized.transpose(-4, -3)).transpose(-4, -3)
    return Motion(gray.squeeze(-3), flow(resized.repeat_interleave(2, -4), targets, iterations))


def stack_neighbors(volume: Tensor) -> Tensor:
    """Return the (..., 2T, H, W) target frames of `Motion.flow`, replicating the end frames."""
    previous = torch.cat([volume[..., :1, :, :], volume[..., :-1, :, :]], -3)
    following = torch.cat([volume[..., 1:, :, :], volume[..., -1:, :, :]], -3)
    return torch.stack([previous, following], -3).flatten(-4, -3)
