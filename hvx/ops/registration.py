"""Rigid Lucas-Kanade registration."""

import torch
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.filters import compute_gradient
from hvx.ops.warp import make_pixel_grid


@promote_floats
def register(image: Tensor, flow: Tensor, weight: Tensor) -> Tensor:
    """Return the flow of the similarity transform that best fits a region's motion.

    This minimizes the weighted Lucas-Kanade brightness error over translation, rotation and scale.
    The error is linearized about the dense flow, so one step replaces a pyramid of steps.

    Args:
        image: (..., H, W), the flow's grayscale source image.
        flow: (..., 2, H, W) from `optical_flow`.
        weight: (..., H, W), the region, as a weight for each pixel.

    Example:
        >>> image, shift = torch.eye(16), torch.ones(2, 16, 16)
        >>> torch.allclose(register(image.cumsum(1).sin(), shift, image + 1), shift, atol=0.01)
        True
    """
    check_tensor("image", image, "H", "W")
    check_tensor("flow", flow, 2, *image.shape[-2:], batch=image.shape[:-2])
    check_tensor("weight", weight, *image.shape[-2:], batch=flow.shape[:-3])
    x, y = (2 * make_pixel_grid(image) / max(image.shape[-2:]) - 1).flatten(1)
    dx, dy = (slope.flatten(-2) for slope in compute_gradient(image))
    dx, dy, u, v = torch.broadcast_tensors(dx, dy, *flow.flatten(-2).unbind(-2))
    # The brightness derivative for each parameter, then the brightness change under `flow`.
    scaling, rotation = (dx * x).addcmul(dy, y), (dy * x).addcmul(dx, y, value=-1)
    changes = torch.stack([dx, dy, scaling, rotation, (dx * u).addcmul(dy, v)], -2)
    system = (changes[..., :4, :] * weight.flatten(-2)[..., None, :]) @ changes.mT
    damping = 1e-3 * torch.eye(4, dtype=system.dtype, device=system.device)
    parameters = _solve_systems(torch.cat([system[..., :4] + damping, system[..., 4:]], -1))
    ones, zeros = torch.ones_like(x), torch.zeros_like(x)
    basis = torch.stack([ones, zeros, zeros, ones, x, y, -y, x]).view(4, -1)
    return (parameters @ basis).unflatten(-1, (2, *image.shape[-2:]))


def _solve_systems(system: Tensor) -> Tensor:
    """Solve (..., n, n + 1) positive-definite systems. Unlike torch.linalg, this never syncs."""
    identity = torch.eye(system.shape[-2], dtype=system.dtype, device=system.device)
    for i in range(system.shape[-2]):
        row = system[..., i, None, :] / system[..., i, i, None, None]
        system = system - (system[..., i, None] - identity[:, i, None]) * row
    return system[..., -1]
