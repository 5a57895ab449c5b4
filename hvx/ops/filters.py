"""Separable linear filters. On crops, two matrix products are faster than a convolution."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import promote_floats

_MAX_CACHED_ELEMENTS = 256 * 256


def make_positions(length: int, like: Tensor) -> Tensor:
    """Return `arange(length)` with the dtype and device of `like`."""
    return torch.arange(length, dtype=like.dtype, device=like.device)


def make_triangle_weights(centers: Tensor, length: int, radius: Tensor | float) -> Tensor:
    """Return (..., n, length) normalized triangle weights around (..., n) `centers`."""
    offsets = make_positions(length, centers) - centers.clamp(0, length - 1)[..., None]
    weights = (1 - offsets.abs() / radius).clamp(min=0)
    return weights / weights.sum(-1, keepdim=True)


def _make_line_filter(
    old: int, new: int, radius: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    centers = (torch.arange(new, dtype=dtype, device=device) + 0.5) * old / new - 0.5
    return make_triangle_weights(centers, old, radius)


_get_cached_line_filter = lru_cache(128)(_make_line_filter)


def get_line_filter(old: int, new: int, radius: float, like: Tensor) -> Tensor:
    """Return the (new, old) weights of one axis. Building them is half a small batch's cost.

    They are cached only in eager inference mode, where no trace or autograd graph can capture them.
    """
    is_traced = torch.compiler.is_compiling() or type(like) is not Tensor
    use_cache = not is_traced and torch.is_inference_mode_enabled()
    use_cache = use_cache and old * new <= _MAX_CACHED_ELEMENTS
    use_cache = use_cache and not (like.is_cuda and torch.cuda.is_current_stream_capturing())
    make_filter = _get_cached_line_filter if use_cache else _make_line_filter
    return make_filter(old, new, radius, like.dtype, like.device)


@promote_floats
def blur_images(images: Tensor, radius: float) -> Tensor:
    """Smooth (..., H, W) images with a triangle that falls to zero at `radius` pixels."""
    rows, columns = (get_line_filter(n, n, radius, images) for n in images.shape[-2:])
    return rows @ (images @ columns.T)


@promote_floats
def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (..., H, W) images bilinearly, with antialiasing."""
    sides = zip(size, images.shape[-2:], strict=True)
    rows, columns = (get_line_filter(old, new, max(old / new, 1), images) for new, old in sides)
    return rows @ (images @ columns.T)


def pad_edges(images: Tensor) -> Tensor:
    """Pad (..., H, W) images by one pixel, replicating the border."""
    height, width = images.shape[-2:]
    padded = F.pad(images.reshape(-1, 1, height, width), (1, 1, 1, 1), mode="replicate")
    return padded.view(*images.shape[:-2], height + 2, width + 2)


def compute_gradient(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences of (..., H, W) images along x and y."""
    padded = pad_edges(images * 0.5)
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    return dx, padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
