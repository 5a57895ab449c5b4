"""Exact Euclidean distance transforms."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import check_at_least, check_tensor, promote_floats
from hvx.ops.distance_cpu import compute_cpu_distance
from hvx.ops.filters import compute_gradient

# The longest distance whose square fits in int8.
_MAX_INT8_DISTANCE = 11


def distance_to(masks: Tensor, band: int | None = None) -> Tensor:
    """Return each pixel's distance to the nearest pixel of the mask.

    Args:
        masks: (..., H, W) bool.
        band: distances are exact up to this many pixels and capped there. Smaller is faster.
            By default it is the image's diagonal, so every distance is exact.

    Example:
        >>> distance_to(torch.tensor([[True, False, False]]))
        tensor([[0., 1., 2.]])
    """
    cap = _get_distance_cap(masks, band)
    if masks.is_cpu and cap > _MAX_INT8_DISTANCE:
        return compute_cpu_distance(masks, cap, False)
    return _compute_fixed_pass_distance(masks, cap)


def _get_distance_cap(masks: Tensor, band: int | None) -> int:
    check_tensor("masks", masks, "H", "W", floating=False)
    if masks.dtype != torch.bool:
        raise TypeError(f"masks must be a bool tensor, not {masks.dtype}")
    check_at_least(1, band=band)
    if isinstance(band, float):
        raise TypeError(f"band must be an int, not {band}")
    return band or math.ceil(math.hypot(*masks.shape[-2:]))


def _compute_fixed_pass_distance(masks: Tensor, cap: int) -> Tensor:
    """Return `distance_to` in a data-independent number of passes, so without a host sync."""
    height, width = masks.shape[-2:]
    # A narrower dtype fits more values in a SIMD register.
    dtype = torch.int8 if cap <= _MAX_INT8_DISTANCE else torch.int16 if cap <= 181 else torch.int32
    vertical = (~masks).to(dtype) * cap

    # Vertical distances are additive, so each pass doubles the radius.
    radius = 1
    while radius < min(cap, height):
        padded = F.pad(vertical, (0, 0, radius, radius), value=cap)
        candidate = torch.minimum(padded[..., :height, :], padded[..., 2 * radius :, :]) + radius
        vertical, radius = torch.minimum(vertical, candidate), 2 * radius

    if dtype == torch.int32:
        return _minimize_along_rows(vertical.long().square()).float().sqrt_()
    # Subtracting cap² lets the sums use the negative half of the dtype's range too.
    squared, radius = vertical * vertical - cap * cap, min(cap, width) - 1
    padded = F.pad(squared, (radius, radius))
    for step in range(1, radius + 1):
        left, right = (padded.narrow(-1, radius + shift, width) for shift in (-step, step))
        squared = torch.minimum(squared, torch.minimum(left, right).add_(step * step))
    return (squared + cap * cap).float().sqrt_()


def _minimize_along_rows(squared: Tensor) -> Tensor:
    """Return min over j of squared[j] + (i − j)² at each i of a row, in log(W) passes.

    The argmin j is monotonic in i. Once it is known for the middle i of a range, smaller j are
    candidates only for the left half, and larger j only for the right half.
    """
    width = squared.shape[-1]
    size = 1 << width.bit_length()
    j = torch.arange(1, width + 1, device=squared.device)
    # A cost omits the i² term, which is common to all j, and stores j in its low bits.
    costs = (squared + j * j) * size + j
    best = squared.new_full((*squared.shape[:-1], size + 1), width)
    half = size // 2
    target_index = torch.full_like(squared, half)
    while half:
        # The argmin of a range's right end is a candidate in both adjacent ranges.
        i = torch.arange(half, size, 2 * half, device=squared.device)
        boundary_j = best[..., 2 * half :: 2 * half] & (size - 1)
        best[..., half :: 2 * half] = costs.gather(-1, boundary_j - 1) - 2 * size * i * boundary_j
        best.scatter_reduce_(-1, target_index, costs - target_index * (2 * size * j), "amin")
        half //= 2
        is_right = j >= (best & (size - 1)).gather(-1, target_index)
        target_index = (target_index - half).add_(is_right, alpha=2 * half)
    return (best[..., 1 : width + 1] >> width.bit_length()) + j * j


def signed_distance(masks: Tensor, band: int | None = None) -> Tensor:
    """Return the level-set function Φ of masks (Eq. 6): pixels to the contour, positive inside.

    The contour runs halfway between pixels, so the adjacent pixels have ±0.5.

    Args:
        masks: (..., H, W) bool.
        band: as in `distance_to`; |Φ| is at most `band - 0.5`.

    Example:
        >>> signed_distance(torch.tensor([[True, True, False]]))
        tensor([[ 1.5000,  0.5000, -0.5000]])
    """
    cap = _get_distance_cap(masks, band)
    if masks.is_cpu and cap > _MAX_INT8_DISTANCE:
        return compute_cpu_distance(masks, cap, True).sub_(0.5).copysign_(masks.float().sub_(0.5))
    inward, outward = (_compute_fixed_pass_distance(side, cap) for side in (~masks, masks))
    return inward - outward + (0.5 - masks.float())


@promote_floats
def redistance(field: Tensor, band: int | None = None) -> Tensor:
    """Convert a (..., H, W) field, such as logits, to Φ with the same sub-pixel zero crossing.

    Example:
        >>> redistance(torch.tensor([[13.0, 3.0, -7.0, -17.0]]))
        tensor([[ 1.5000,  0.3000, -0.7000, -1.5000]])
    """
    check_tensor("field", field, "H", "W")
    phi = signed_distance(field > 0, band).to(field.dtype)
    dx, dy = compute_gradient(field)
    subpixel = (field * (dx * dx + dy * dy + 1e-12).rsqrt()).clamp(-1, 1)
    return torch.where(phi.abs() < 0.75, subpixel, phi)
