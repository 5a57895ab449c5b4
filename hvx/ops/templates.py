"""The top-down stage: evolve a level set from each template and weight the results (Eq. 1 to 5)."""

import math

import torch
from kornia.color import rgb_to_grayscale
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.color import (
    color_bins,
    color_models,
    compute_histogram,
    compute_stripe_log_ratio,
    look_up,
    split_stripes,
)
from hvx.ops.distance import distance_to
from hvx.ops.filters import blur_images, compute_gradient, pad_edges
from hvx.ops.level_set import Energy, evolve
from hvx.ops.warp import make_pixel_grid

_COLOR_LEVELS = 12
_SECTORS, _RINGS = 12, 4
_EDGE_FRACTION = 0.25
_EDGE_BAND = 8
# The largest squared gradient that rounding errors leave in a blurred constant image.
_MIN_EDGE_STRENGTH = 1e-12


def compute_chi_squared(first: Tensor, second: Tensor) -> Tensor:
    """Return the χ² distance, from 0 to 1, between (..., N) histograms, once normalized."""
    p, q = (counts / (counts.sum(-1, keepdim=True) + 1e-9) for counts in (first, second))
    return 0.5 * ((p - q) ** 2 / (p + q + 1e-9)).sum(-1)


def compute_shape_histogram(inside: Tensor) -> Tensor:
    """Return S of Eq. 2: a (..., H, W) region's area by ring and sector of the crop."""
    height, width = inside.shape[-2:]
    x, y = make_pixel_grid(inside.float()) + 0.5
    x, y = 2 * x / width - 1, 2 * y / height - 1
    ring = (torch.hypot(x, y) * _RINGS).long().clamp(max=_RINGS - 1)
    sector = ((torch.atan2(y, x) / math.tau + 0.5) * _SECTORS).long() % _SECTORS
    bins = (ring * _SECTORS + sector).flatten()
    return compute_histogram(bins, inside.flatten(-2), _RINGS * _SECTORS)


def detect_edges(images: Tensor) -> Tensor:
    """Return E of Eq. 4 for (..., 3, H, W) images: local maxima among the largest gradients."""
    dx, dy = compute_gradient(blur_images(rgb_to_grayscale(images).squeeze(-3), 1.5))
    strength = dx * dx + dy * dy
    padded = pad_edges(strength)
    horizontal = padded[..., 1:-1, 2:].maximum(padded[..., 1:-1, :-2])
    vertical = padded[..., 2:, 1:-1].maximum(padded[..., :-2, 1:-1])
    ridge = strength >= torch.where(dx.abs() > dy.abs(), horizontal, vertical)
    ranked = strength.flatten(-2).sort(-1).values
    threshold = ranked[..., int((1 - _EDGE_FRACTION) * ranked.shape[-1]), None, None]
    return ridge & (strength > threshold.clamp(min=_MIN_EDGE_STRENGTH))


def extract_contour(masks: Tensor) -> Tensor:
    """Return C of Eq. 4: 1 on the inner boundary of (..., H, W) masks of 0 and 1."""
    padded = pad_edges(masks)
    horizontal = padded[..., 1:-1, 2:] * padded[..., 1:-1, :-2]
    return masks * (1 - horizontal * padded[..., 2:, 1:-1] * padded[..., :-2, 1:-1])


@promote_floats
def score_templates(
    templates: Tensor,
    images: Tensor,
    iterations: int = 5,
    energy: Energy = Energy(),  # noqa: B008 (immutable)
) -> tuple[Tensor, Tensor]:
    """Evolve a level set from every template on every image, and score the results.

    Args:
        templates: (..., N, H, W) level sets, aligned with the person's box.
        images: (..., 3, H, W) in [0, 1].
        iterations, energy: as in `evolve`.

    Returns:
        The segmentations h as (..., N, H, W) masks of 0 and 1, and their (..., N, 3) distances
        in shape (Eq. 2), color (Eq. 3) and to the image's edges, in pixels (Eq. 4).

    Example:
        >>> masks, distances = score_templates(torch.randn(7, 16, 12), torch.rand(2, 3, 16, 12))
        >>> masks.shape, distances.shape
        (torch.Size([2, 7, 16, 12]), torch.Size([2, 7, 3]))
    """
    check_tensor("templates", templates, "N", "H", "W")
    check_tensor("images", images, 3, *templates.shape[-2:], batch=templates.shape[:-3])
    bins = color_bins(images, _COLOR_LEVELS).unsqueeze(-3)
    initial = (templates > 0).to(templates.dtype)
    models = color_models(split_stripes(bins), split_stripes(initial), _COLOR_LEVELS)
    evidence = look_up(compute_stripe_log_ratio(models), split_stripes(bins)).flatten(-3, -2)
    phi = evolve(templates.expand_as(evidence), evidence, iterations, energy)
    masks = (phi > 0).to(initial.dtype)

    shape = compute_chi_squared(compute_shape_histogram(initial), compute_shape_histogram(masks))
    color = compute_chi_squared(*color_models(bins, masks, _COLOR_LEVELS).unbind(-2))
    contour = extract_contour(masks).flatten(-2)
    edge_distance = distance_to(detect_edges(images), _EDGE_BAND).to(masks.dtype).flatten(-2)
    edge = (contour @ edge_distance[..., None])[..., 0] / contour.sum(-1).clamp(min=1)
    return masks, torch.stack([shape, color, edge], -1)


@promote_floats
def probabilistic_template(masks: Tensor, distances: Tensor, kappa: Tensor) -> Tensor:
    """Return Eq. 1: the (..., H, W) mean of the segmentations under the weights of Eq. 5.

    Args:
        masks, distances: (..., N, H, W) and (..., N, 3), from `score_templates`.
        kappa: (4,): the bias, then the weights of shape, color and edges.

    Example:
        >>> probabilistic_template(torch.eye(2).view(2, 1, 2), torch.rand(2, 3), torch.zeros(4))
        tensor([[0.5000, 0.5000]])
    """
    check_tensor("masks", masks, "N", "H", "W")
    check_tensor("distances", distances, masks.shape[-3], 3, batch=masks.shape[:-3])
    check_tensor("kappa", kappa, 4)
    weights = torch.nn.functional.logsigmoid(kappa[0] + distances @ kappa[1:]).softmax(-1)
    return (weights[..., None, :] @ masks.flatten(-2))[..., 0, :].unflatten(-1, masks.shape[-2:])
