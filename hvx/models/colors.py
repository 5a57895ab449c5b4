"""The `Embedder`: color histograms as unit vectors, whose dot product is their similarity.

Adding DINOv2-small's features to these and the mask model's did not improve re-identification.
"""

import torch
from torch import Tensor

from hvx.ops import color_bins
from hvx.ops.color import compute_histogram
from hvx.ops.filters import make_triangle_weights

_LEVELS = 8
_BANDS = 3


def compute_color_signatures(crops: Tensor, masks: Tensor) -> Tensor:
    """Return (N, D) unit vectors from (N, 3, h, w) crops and (N, h, w) soft `masks`.

    The top, middle and bottom third of the person's area each get a histogram. The square root
    makes a dot product Bhattacharyya's coefficient.
    """
    areas = masks.sum(-1)
    quantile = (areas.cumsum(-1) - areas / 2) / areas.sum(-1, keepdim=True).clamp(min=1e-3)
    band = (quantile * _BANDS).long()
    bins = color_bins(crops.sqrt(), _LEVELS) + band.clamp(0, _BANDS - 1)[..., None] * _LEVELS**3
    counts = compute_histogram(bins.flatten(1), masks.flatten(1), _BANDS * _LEVELS**3)
    levels = torch.arange(_LEVELS, dtype=crops.dtype, device=crops.device)
    blur = make_triangle_weights(levels, _LEVELS, 1.25)
    cube = blur.T @ (counts.view(len(crops), _BANDS, _LEVELS, _LEVELS, _LEVELS) @ blur)
    counts = (blur.T @ cube.flatten(-2)).flatten(1)
    return (counts / counts.sum(-1, keepdim=True).clamp(min=1e-3)).sqrt()
