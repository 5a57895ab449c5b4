"""Color models: multinomials over quantized RGB."""

import torch
from torch import Tensor

from hvx.ops.checks import check_positive, check_tensor, check_unit_range, promote_floats
from hvx.ops.filters import make_positions, make_triangle_weights

_STRIPE_RADIUS = 1.2


@promote_floats
def color_bins(images: Tensor, levels: int = 16) -> Tensor:
    """Quantize (..., 3, H, W) images, uint8 or in [0, 1], to (..., H, W) indices below levels³.

    Example:
        >>> color_bins(torch.tensor([1.0, 0.0, 0.6]).view(3, 1, 1), levels=2)
        tensor([[5]])
    """
    check_tensor("images", images, 3, "H", "W", floating=False)
    if not 1 <= levels <= 256:
        raise ValueError(f"levels must be from 1 to 256, not {levels}")
    if images.dtype != torch.uint8:
        check_tensor("images", images, 3, "H", "W")
        check_unit_range("images", images)
    scale = levels if images.is_floating_point() else levels / 256
    red, green, blue = (images.detach() * scale).floor_().clamp_(0, levels - 1).unbind(-3)
    return blue.float().add(green, alpha=levels).add_(red, alpha=levels**2).long()


def compute_histogram(bins: Tensor, weights: Tensor, size: int) -> Tensor:
    """Sum (..., N) weights into (..., size) by their (..., N) bins, deterministically.

    Example:
        >>> compute_histogram(torch.tensor([0, 2, 2]), torch.tensor([1.0, 0.5, 0.25]), 3)
        tensor([1.0000, 0.0000, 0.7500])
    """
    check_tensor("weights", weights, "N")
    check_tensor("bins", bins, weights.shape[-1], floating=False)
    bins, weights = torch.broadcast_tensors(bins, weights)
    # CUDA's summation order varies; in float64 the difference stays below float32's rounding.
    terms = weights.double() if weights.is_cuda else weights
    try:
        sums = terms.new_zeros(*bins.shape[:-1], size).scatter_add_(-1, bins, terms)
    except RuntimeError:
        _check_bins(bins, size)
        raise
    return sums.to(weights.dtype)


def _check_bins(bins: Tensor, size: int) -> None:
    """Name the invalid argument. Called only after torch's index check has failed."""
    if bins.is_floating_point() or (bins.is_cpu and (bins.min() < 0 or bins.max() >= size)):
        raise ValueError(f"bins must be integers from 0 to {size - 1}, as `color_bins` returns")


@promote_floats
def color_models(
    bins: Tensor, inside: Tensor, levels: int = 16, weight: Tensor | None = None
) -> Tensor:
    """Compute the color histograms of the foreground and the background.

    Args:
        bins: (..., H, W) from `color_bins`.
        inside: (..., H, W), each pixel's foreground probability, from 0 to 1.
        levels: as passed to `color_bins`.
        weight: (..., H, W), each pixel's weight; 1 by default.

    Returns:
        (..., 2, levels³) counts, which may be added across frames.

    Example:
        >>> color_models(torch.tensor([[0, 1]]), torch.tensor([[1.0, 0.0]]), 2)[:, :2]
        tensor([[1., 0.],
                [0., 1.]])
    """
    check_tensor("inside", inside, "H", "W")
    check_tensor("bins", bins, *inside.shape[-2:], floating=False, batch=inside.shape[:-2])
    check_unit_range("inside", inside)
    class_weights = torch.stack([inside, 1 - inside], -3)
    if weight is not None:
        check_tensor("weight", weight, *inside.shape[-2:], floating=False, batch=inside.shape[:-2])
        class_weights = class_weights * weight.unsqueeze(-3)
    return compute_histogram(bins.flatten(-2)[..., None, :], class_weights.flatten(-2), levels**3)


@promote_floats
def color_log_ratio(models: Tensor, spread: float = 1.3, floor: float = 0.1) -> Tensor:
    """Return log(Pf / Pb) of each color: the pixel-wise posteriors' ratio (Eq. 8).

    Args:
        models: (..., 2, levels³) from `color_models`.
        spread: the radius, in levels, of the kernel that smooths the histograms.
        floor: the weight of a uniform mixture component, which bounds the ratio of rare colors.

    Example:
        >>> color_log_ratio(torch.eye(8)[:2], spread=1, floor=8)[:3].exp()
        tensor([2.0000, 0.5000, 1.0000])
    """
    check_tensor("models", models, 2, "bins")
    levels = round(models.shape[-1] ** (1 / 3))
    check_tensor("models", models, 2, levels**3)
    check_positive(spread=spread, floor=floor)
    kernel = make_triangle_weights(make_positions(levels, models), levels, spread)
    cube = kernel.T @ (models.unflatten(-1, (levels,) * 3) @ kernel)
    smoothed = (kernel.T @ cube.flatten(-2)).flatten(-2)
    likelihood = smoothed / (smoothed.sum(-1, keepdim=True) + 1e-6) + floor / levels**3
    return (likelihood[..., 0, :] / likelihood[..., 1, :]).log()


def look_up(table: Tensor, bins: Tensor) -> Tensor:
    """Index a (..., size) `table` with (..., H, W) `bins`. Leading dimensions broadcast.

    Example:
        >>> look_up(torch.tensor([0.5, -2.0]), torch.tensor([[1, 0, 1]]))
        tensor([[-2.0000,  0.5000, -2.0000]])
    """
    check_tensor("table", table, "size")
    check_tensor("bins", bins, "H", "W", floating=False, batch=table.shape[:-1])
    # torch.broadcast_shapes would import sympy, which takes a third of a second.
    batch = torch.broadcast_tensors(table[..., :0, None], bins[..., :0, :0])[0].shape[:-2]
    try:
        flat = table.expand(*batch, -1).gather(-1, bins.flatten(-2).expand(*batch, -1))
    except RuntimeError:
        _check_bins(bins, table.shape[-1])
        raise
    return flat.unflatten(-1, bins.shape[-2:])


def split_stripes(images: Tensor) -> Tensor:
    """View (..., H, W) as (..., S, H/S, W): up to four horizontal stripes, modeled separately."""
    height = images.shape[-2]
    count = 4 if height % 4 == 0 else 2 if height % 2 == 0 else 1
    return images.unflatten(-2, (count, height // count))


@promote_floats
def compute_stripe_log_ratio(models: Tensor) -> Tensor:
    """Return `color_log_ratio` of (..., S, 2, bins) models, smoothed across adjacent stripes.

    Stripes separate white trousers from a white sky, which a single model per crop cannot.
    """
    count = models.shape[-3]
    kernel = make_triangle_weights(make_positions(count, models), count, _STRIPE_RADIUS)
    return color_log_ratio((kernel @ models.flatten(-2)).unflatten(-1, (2, -1)))
