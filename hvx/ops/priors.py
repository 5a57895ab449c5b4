"""The geometric prior (Eq. 10 to 12): Φ should be a distance that increases inward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import (
    check_at_least,
    check_positive,
    check_tensor,
    check_unit_range,
    promote_floats,
)
from hvx.ops.filters import make_positions

# Keeps |∇Φ| differentiable, and the flux bounded, where Φ is flat.
_GRADIENT_EPSILON = 0.01
_RADIUS = 4.0


def _compute_forward_differences(phi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return forward differences, which are zero on the far border, and their squared length."""
    dx = F.pad(phi[..., 1:] - phi[..., :-1], (0, 1))
    dy = F.pad(phi[..., 1:, :] - phi[..., :-1, :], (0, 0, 0, 1))
    return dx, dy, (dx * dx).addcmul_(dy, dy).add_(_GRADIENT_EPSILON)


@promote_floats
def inward_direction(inside: Tensor, radius: float = _RADIUS) -> Tensor:
    """Return α of Eq. 12: the (..., 2, H, W) direction to the foreground's local center of mass.

    It has unit length near the contour, and fades to zero where the mass is uniform.

    Args:
        inside: (..., H, W), each pixel's foreground probability.
        radius: the neighborhood's radius, in pixels.

    Example:
        >>> right_half = (torch.arange(16) >= 8).float().expand(16, 16)
        >>> inward_direction(right_half)[0, 8, 7].round(decimals=2)
        tensor(1.)
    """
    check_tensor("inside", inside, "H", "W")
    check_unit_range("inside", inside)
    check_positive(radius=radius)
    return compute_inward_direction(inside, radius)


def compute_inward_direction(inside: Tensor, radius: float = _RADIUS) -> Tensor:
    """Return `inward_direction` without argument validation, for use in loops."""

    def make_kernels(length: int) -> tuple[Tensor, Tensor]:
        offsets = make_positions(length, inside) - make_positions(length, inside)[:, None]
        mass = (1 - offsets.abs() / radius).clamp(min=0)
        mass = mass / mass.sum(-1, keepdim=True)
        # Center the moments, so that the image border does not act as a contour.
        return mass, mass * (offsets - (mass * offsets).sum(-1, keepdim=True))

    (rows, row_moments), (columns, column_moments) = map(make_kernels, inside.shape[-2:])
    x, y = rows @ (inside @ column_moments.T), row_moments @ (inside @ columns.T)
    scale = (x * x).addcmul_(y, y).add_(1e-4).rsqrt()
    return torch.stack([x * scale, y * scale], -3)


def compute_prior_weight(phi: Tensor, band: int) -> Tensor:
    """Return the prior's weight at each pixel: 0 far from the contour, where a capped Φ is flat."""
    return (1 - phi.abs() / (band - 1)).clamp(min=0)


@promote_floats
def log_prior(
    phi: Tensor, inward: Tensor, magnitude: Tensor | float = 1.0, direction: Tensor | float = 1.0
) -> Tensor:
    """Return each pixel's log p(Φ) of Eq. 10 to 12, without its constant.

    Args:
        phi: (..., H, W).
        inward: (..., 2, H, W) from `inward_direction`.
        magnitude, direction: the precisions 1/σm² and 1/σd², as numbers or for each pixel.

    Example:
        >>> ramp, right = torch.arange(4.0).expand(4, 4), torch.tensor([1.0, 0]).view(2, 1, 1)
        >>> bool(log_prior(ramp, right.expand(2, 4, 4))[0, 0] > -1e-4)
        True
    """
    check_tensor("phi", phi, "H", "W")
    check_tensor("inward", inward, 2, *phi.shape[-2:], batch=phi.shape[:-2])
    check_at_least(0, magnitude=magnitude, direction=direction)
    dx, dy, squared = _compute_forward_differences(phi)
    length = squared.sqrt()
    cosine = (inward[..., 0, :, :] * dx + inward[..., 1, :, :] * dy) / length
    return -0.5 * (magnitude * (length - 1) ** 2 + direction * (cosine - 1) ** 2)


def compute_prior_force(
    phi: Tensor, inward: Tensor | None, magnitude: Tensor | float, direction: Tensor | float
) -> Tensor:
    """Return the gradient of the summed `log_prior`; without `inward`, of its magnitude term."""
    dx, dy, squared = _compute_forward_differences(phi)
    inverse = squared.rsqrt()
    gradient_gain = (1 - inverse) * magnitude
    if inward is None:
        flux_x, flux_y = gradient_gain * dx, gradient_gain * dy
    else:
        ax, ay = inward.unbind(-3)
        cosine = (ax * dx).addcmul_(ay, dy) * inverse
        inward_gain = (cosine - 1) * inverse * direction
        gradient_gain = gradient_gain.addcmul(inward_gain * cosine, inverse, value=-1)
        flux_x = (gradient_gain * dx).addcmul_(inward_gain, ax)
        flux_y = (gradient_gain * dy).addcmul_(inward_gain, ay)
    flux_x, flux_y = F.pad(flux_x[..., :-1], (1, 1)), F.pad(flux_y[..., :-1, :], (0, 0, 1, 1))
    return (flux_x[..., 1:] - flux_x[..., :-1]).add_(flux_y[..., 1:, :]).sub_(flux_y[..., :-1, :])
