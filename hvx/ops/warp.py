"""Warp images by a flow. A flow is (..., 2, H, W): x then y, in pixels of its own resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.color import compute_histogram
from hvx.ops.filters import make_positions, resize_images


def make_pixel_grid(like: Tensor) -> Tensor:
    """Return the (2, H, W) x and y of the pixels of a (..., H, W) tensor."""
    height, width = like.shape[-2:]
    x, y = make_positions(width, like), make_positions(height, like)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def make_sampling_grid(flow: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the flow's target positions, as (..., 2, *size) coordinates from -1 to 1."""
    height, width = flow.shape[-2:]
    scale = torch.stack([flow.new_full((1, 1), 2 / width), flow.new_full((1, 1), 2 / height)])
    if (height, width) == tuple(size):
        return torch.addcmul((make_pixel_grid(flow) + 0.5) * scale - 1, flow, scale)
    shift = resize_images(flow * scale, size)
    scale = torch.stack([flow.new_full((1, 1), 2 / size[1]), flow.new_full((1, 1), 2 / size[0])])
    return shift + ((make_pixel_grid(shift) + 0.5) * scale - 1)


def sample_channels(images: Tensor, grid: Tensor) -> Tensor:
    """Sample (..., C, H, W) images at a grid from `make_sampling_grid`."""
    coordinates = grid.reshape(-1, *grid.shape[-3:]).movedim(1, -1)
    batch = images.reshape(-1, *images.shape[-3:])
    sampled = F.grid_sample(batch, coordinates, padding_mode="border", align_corners=False)
    return sampled.view(*images.shape[:-2], *grid.shape[-2:])


def sample_images(images: Tensor, grid: Tensor) -> Tensor:
    """Sample (..., H, W) images at a grid from `make_sampling_grid`."""
    return sample_channels(images.unsqueeze(-3), grid).squeeze(-3)


def _check_flow(flow: Tensor, images: Tensor, *size: int | str) -> None:
    """Dimensions of 1 broadcast. Missing ones do not, or frames could be mistaken for channels."""
    check_tensor("flow", flow, 2, *size)
    expected, actual = (*images.shape[:-2],), (*flow.shape[:-3],)
    sizes = zip(actual, expected)  # noqa: B905
    if len(actual) != len(expected) or any(n not in (1, m) for n, m in sizes):
        raise ValueError(f"flow's leading sizes must each be 1 or match {expected}, not {actual}")


@promote_floats
def backward_warp(images: Tensor, flow: Tensor) -> Tensor:
    """Return `images(x + flow(x))`, bilinearly. The border is replicated.

    Args:
        images: (..., H, W).
        flow: (..., 2, h, w); it may be coarser than the images. A leading dimension of 1
            broadcasts, so `flow[:, None]` warps every channel of (N, C, H, W) images.

    Example:
        >>> flow = torch.stack([torch.ones(1, 4), torch.zeros(1, 4)])
        >>> backward_warp(torch.tensor([[0.0, 1, 2, 3]]), flow)
        tensor([[1., 2., 3., 3.]])
    """
    check_tensor("images", images, "H", "W")
    _check_flow(flow, images, "h", "w")
    grid = make_sampling_grid(flow, (images.shape[-2], images.shape[-1]))
    return sample_images(images, grid.expand(*images.shape[:-2], -1, -1, -1))


@promote_floats
def forward_warp(images: Tensor, flow: Tensor) -> Tensor:
    """Splat each pixel to the pixel nearest `x + flow(x)`: the motion cue of Eq. 9.

    Pixels that collide are averaged. A hole takes the median of its filled neighbors (the lower
    of the middle two), or zero if it has none.

    Args:
        images: (..., H, W).
        flow: (..., 2, H, W). A leading dimension of 1 broadcasts.

    Example:
        >>> flow = torch.tensor([[[0.0, 1, 0]], [[0.0, 0, 0]]])
        >>> forward_warp(torch.tensor([[1.0, 2, 4]]), flow)
        tensor([[1., 1., 3.]])
    """
    check_tensor("images", images, "H", "W")
    height, width = images.shape[-2:]
    _check_flow(flow, images, height, width)
    flow = flow.expand(*images.shape[:-2], -1, -1, -1)
    # Pixels that leave the image accumulate in a one-pixel border, which is then cropped.
    x, y = (flow.detach().float() + make_pixel_grid(flow.float())).round_().unbind(-3)
    target = (x.clamp(-1, width) + (width + 3)).add_(y.clamp(-1, height), alpha=width + 2).long()
    terms = torch.stack([images, torch.ones_like(images)]).flatten(-2)
    sums = compute_histogram(target.flatten(-2), terms, (height + 2) * (width + 2))
    total, count = sums.unflatten(-1, (height + 2, width + 2))[..., 1:-1, 1:-1]
    filled = count.detach().clamp(max=1)
    mean = total / count.detach().clamp(min=1)
    return torch.addcmul(mean, 1 - filled, _compute_masked_median(mean, filled))


def _compute_masked_median(values: Tensor, filled: Tensor) -> Tensor:
    """Return the median of the filled pixels in each 3×3 neighborhood; holes must hold zero."""
    height, width = values.shape[-2:]
    values, holes = F.pad(values, (1, 1, 1, 1)), F.pad(1 - filled, (1, 1, 1, 1), value=1)
    # Holes alternate between very low and very high values, which preserves the median.
    limit = torch.finfo(values.dtype).max / 4
    extreme = torch.full_like(filled, -limit)
    rows = []
    for y in range(3):
        row = []
        for x in range(3):
            shifted = (..., slice(y, y + height), slice(x, x + width))
            filler = holes[shifted] * extreme
            row.append(values[shifted] + filler)
            extreme = extreme.sub(filler, alpha=2)
        rows.append(_sort_three(*row))
    lows, middles, highs = zip(*rows, strict=True)
    max_low = lows[0].maximum(lows[1]).maximum(lows[2])
    middle = _sort_three(*middles)[1]
    median = _sort_three(max_low, middle, highs[0].minimum(highs[1]).minimum(highs[2]))[1]
    return median.masked_fill(median <= -limit, 0)


def _sort_three(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = a.minimum(b), a.maximum(b)
    return low.minimum(c), low.maximum(high.minimum(c)), high.maximum(c)
