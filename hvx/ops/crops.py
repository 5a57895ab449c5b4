"""Crops: boxes of an image, sampled at a fixed resolution.

A box is (x0, y0, x1, y1) in pixel edges, so the whole image is (0, 0, W, H).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import check_tensor, is_host_readable, promote_floats
from hvx.ops.filters import make_positions, make_triangle_weights

# From this image side on, a dense matrix product would mostly multiply zero weights.
_MIN_SPARSE_SIDE = 160


@promote_floats
def resample(images: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Sample a box of each image, with antialiasing. The border is replicated.

    Args:
        images: (..., H, W).
        boxes: (..., 4), in the images' pixels; its leading dimensions broadcast with theirs,
            so (N, C, H, W) images take `boxes[:, None]`.
        size: the output's height and width.

    Example:
        >>> ramp = torch.arange(4.0).expand(2, 4)
        >>> resample(ramp, torch.tensor([1.0, 0, 3, 2]), (1, 2))
        tensor([[1., 2.]])
    """
    check_tensor("images", images, "H", "W")
    check_tensor("boxes", boxes, 4, batch=images.shape[:-2])
    if isinstance(size, int) or len(size) != 2 or min(size) < 1:
        raise ValueError(f"size must be a height and a width of at least 1, not {size}")

    x0, y0, x1, y1 = boxes.unbind(-1)
    rows, columns = _locate_samples(y0, y1, size[0]), _locate_samples(x0, x1, size[1])
    height, width = images.shape[-2:]
    is_large = min(height, width) >= _MIN_SPARSE_SIDE
    if is_large and images.numel() and boxes.numel() and is_host_readable(boxes):
        return _blend_rows(_blend_rows(images, *rows).mT, *columns).mT.contiguous()
    resampled = make_triangle_weights(rows[0], height, rows[1]) @ images
    return resampled @ make_triangle_weights(columns[0], width, columns[1]).mT


def _locate_samples(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the (..., count) sample centers and their (..., 1, 1) filter radius."""
    step = (high - low)[..., None] / count
    centers = low[..., None] + (make_positions(count, low) + 0.5) * step - 0.5
    return centers, step.clamp(min=1)[..., None]


def _blend_rows(images: Tensor, centers: Tensor, radius: Tensor) -> Tensor:
    """Multiply `images` by the triangle weights, reading only the rows with nonzero weight."""
    height, width = images.shape[-2:]
    tap_count = math.ceil(min(height, 2 * float(radius.detach().amax())))
    first_row = (centers - radius[..., 0]).detach().add(1).long().clamp(0, height - tap_count)
    table = images.reshape(-1, width).contiguous()
    row_offsets = torch.arange(0, len(table), height, device=table.device)
    first_index = row_offsets.view(*images.shape[:-2], 1) + first_row
    rows = first_index[..., None] + torch.arange(tap_count, device=table.device)
    weights = make_triangle_weights(centers - first_row, tap_count, radius).expand(rows.shape)
    indices, weights = rows.reshape(-1, tap_count), weights.reshape(-1, tap_count)
    blended = F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    return blended.view(*rows.shape[:-1], width)


def mask_boxes(masks: Tensor) -> Tensor:
    """Return the (..., 4) bounding boxes of (..., H, W) bool masks; zeros for an empty mask.

    Example:
        >>> mask_boxes(torch.tensor([[False, True, True], [False, False, False]]))
        tensor([1., 0., 3., 1.])
    """
    check_tensor("masks", masks, "H", "W", floating=False)
    values = masks.bool().to(torch.uint8)
    # uint8 reductions are vectorized only on long rows.
    if masks.shape[-1] < 128:
        values = values.float()
        columns, rows = values.sum(-2).sign_(), values.sum(-1).sign_()
    else:
        columns, rows = values.amax(-2), values.amax(-1)
    ends = [profile.shape[-1] - profile.flip(-1).argmax(-1) for profile in (columns, rows)]
    boxes = torch.stack([columns.argmax(-1), rows.argmax(-1), *ends], -1)
    return (boxes * rows.amax(-1, keepdim=True)).float()
