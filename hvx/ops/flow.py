"""Dense optical flow by pyramidal Lucas-Kanade."""

import torch
from torch import Tensor

from hvx.ops.checks import (
    check_at_least,
    check_positive,
    check_tensor,
    check_unit_range,
    promote_floats,
)
from hvx.ops.filters import blur_images, compute_gradient, resize_images
from hvx.ops.warp import make_sampling_grid, sample_channels

_MIN_LEVEL_SIDE = 10


@promote_floats
def optical_flow(
    first: Tensor, second: Tensor, iterations: int = 2, radius: float = 4.0, damping: float = 1e-3
) -> Tensor:
    """Return the (..., 2, H, W) flow for which `second(x + flow(x))` matches `first(x)`.

    Args:
        first, second: (..., C, H, W) images in [0, 1], grayscale or color.
        iterations: Gauss-Newton steps on each level of the pyramid.
        radius: of the neighborhood with constant motion, in pixels of each level.
        damping: the squared gradient below which a pixel takes its neighbors' flow.

    Example:
        >>> x = torch.arange(32.0).expand(1, 32, 32)
        >>> flow = optical_flow((x / 8).sin() ** 2, ((x - 1) / 8).sin() ** 2)
        >>> flow[0, 16, 16].round(decimals=1)
        tensor(1.)
    """
    check_tensor("first", first, "C", "H", "W")
    check_tensor("second", second, *first.shape)
    check_unit_range("first", first)
    check_unit_range("second", second)
    check_at_least(0, iterations=iterations)
    check_positive(radius=radius, damping=damping)
    return _solve_pyramid(first, second, iterations, radius, damping)


def _solve_pyramid(
    first: Tensor, second: Tensor, iterations: int, radius: float, damping: float
) -> Tensor:
    channels, height, width = first.shape[-3:]
    if min(height, width) >= 2 * _MIN_LEVEL_SIDE:
        halves = [resize_images(images, (height // 2, width // 2)) for images in (first, second)]
        coarse = _solve_pyramid(halves[0], halves[1], iterations, radius, damping)
        flow = resize_images(2 * coarse, (height, width))
    else:
        flow = first.new_zeros(*first.shape[:-3], 2, height, width)

    def compute_dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-3) if channels > 1 else (a * b).squeeze(-3)

    # The gradient is that of the two images' sum, which doubles every term of the system.
    damping = 4 * channels * damping
    for _ in range(iterations):
        warped = sample_channels(second, make_sampling_grid(flow, (height, width)))
        dx, dy = compute_gradient(first + warped)
        error, (u, v) = first - warped, flow.unbind(-3)
        xx, xy = compute_dot(dx, dx) + damping, compute_dot(dx, dy)
        yy = compute_dot(dy, dy) + damping
        # Solving for the total flow, not its increment, lets neighbors correct each other.
        bx = (xx * u).addcmul_(xy, v).add_(compute_dot(dx, error), alpha=2)
        by = (yy * v).addcmul_(xy, u).add_(compute_dot(dy, error), alpha=2)
        xx, xy, yy, bx, by = blur_images(torch.stack([xx, xy, yy, bx, by]), radius)
        solved = [(yy * bx).addcmul_(xy, by, value=-1), (xx * by).addcmul_(xy, bx, value=-1)]
        flow = torch.stack(solved, -3) / (xx * yy).addcmul_(xy, xy, value=-1).unsqueeze(-3)
    return flow
