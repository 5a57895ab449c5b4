"""Upsample a field to an image's size, aligning its zero crossing with the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import check_tensor, promote_floats
from hvx.ops.filters import blur_images

_RADIUS = 3.5
# The color variance below which a neighborhood is treated as having no edge.
_NOISE_VARIANCE = 2e-3


@promote_floats
def fit_edge_model(field: Tensor, guide: Tensor, strength: float = 2.0) -> Tensor:
    """Return (..., 4, h, w): the field as a local linear function of red, green, blue and 1.

    As in a guided filter, the field's sign is regressed on color in each neighborhood. Far from
    the contour the slope is zero, so only a narrow band changes.

    Args:
        field: (..., h, w), a level set or logits.
        guide: (..., 3, h, w), the image at the field's size.
        strength: the field's shift for a color from the other side of the contour.

    Example:
        >>> fit_edge_model(torch.ones(1, 1), torch.rand(3, 1, 1)).flatten().round(decimals=3).abs()
        tensor([0., 0., 0., 1.])
    """
    check_tensor("field", field, "h", "w")
    check_tensor("guide", guide, *field.shape[:-2], 3, *field.shape[-2:])
    soft_sign = (2 * field).tanh().unsqueeze(-3)
    power = (guide * guide).sum(-3, keepdim=True)
    moments = blur_images(torch.cat([guide, guide * soft_sign, soft_sign, power], -3), _RADIUS)
    color, cross_moment, mean, power = moments.split([3, 3, 1, 1], -3)
    variance = power - (color * color).sum(-3, keepdim=True)
    slope = strength * (cross_moment - color * mean) / (variance + _NOISE_VARIANCE)
    return torch.cat([slope, field.unsqueeze(-3) - (slope * color).sum(-3, keepdim=True)], -3)


def snap_to_edges(model: Tensor, image: Tensor) -> Tensor:
    """Evaluate a `fit_edge_model` result on a (..., 3, H, W) image; return (..., H, W).

    Example:
        >>> snap_to_edges(torch.randn(4, 4, 3), torch.rand(3, 16, 12)).shape
        torch.Size([16, 12])
    """
    check_tensor("model", model, 4, "h", "w")
    check_tensor("image", image, *model.shape[:-3], 3, "H", "W")
    upsampled = model.reshape(-1, *model.shape[-3:])
    if upsampled.shape[-2:] != image.shape[-2:]:
        upsampled = F.interpolate(upsampled, image.shape[-2:], mode="bilinear")
    *slopes, field = upsampled.view(*image.shape[:-3], 4, *image.shape[-2:]).unbind(-3)
    for slope, channel in zip(slopes, image.unbind(-3), strict=True):
        field = torch.addcmul(field, slope, channel)
    return field
