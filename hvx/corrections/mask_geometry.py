"""NumPy geometry of (H, W) boolean masks."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor

from hvx.boxes import Boxes, Rois, find_mask_box

type Mask = NDArray[np.bool_]

# Distance transforms run on a grid of about this many cells per side, at any frame size.
_GRID_SIZE = 256


def get_mask_box(mask: Mask) -> Boxes:
    """Return the bounding box of a non-empty `mask`, as floats."""
    return np.array(find_mask_box(mask), float)


def get_slices(box: Boxes | Rois) -> tuple[slice, slice]:
    return slice(int(box[1]), int(box[3])), slice(int(box[0]), int(box[2]))


def compute_mask_iou(first: Mask, second: Mask) -> float:
    return int(np.count_nonzero(first & second)) / max(int(np.count_nonzero(first | second)), 1)


def get_mask_size(mask: Mask) -> float:
    """Return the square root of the area, which is the unit of lengths relative to a person."""
    return np.count_nonzero(mask) ** 0.5


def select_components(mask: Mask, seeds: Mask | tuple[int, int]) -> Mask:
    """Return the connected components of `mask` that touch `seeds`: a mask or a (row, column)."""
    components, _ = ndimage.label(mask)
    return mask & np.isin(components, components[seeds])


def compute_distances(mask: Mask) -> NDArray[np.floating]:
    """Return each pixel's distance to `mask`, accurate to one grid cell."""
    step = _get_grid_step(mask)
    if not (cells := mask[::step, ::step]).any():
        return np.full(mask.shape, np.inf)
    distances = step * ndimage.distance_transform_edt(~cells).astype(np.float32)
    return distances.repeat(step, 0).repeat(step, 1)[: len(mask), : mask.shape[1]]


def compute_depth_fraction(mask: Mask, position: tuple[int, int]) -> float:
    """Return the distance from a (row, column) to the outline, as a fraction of its maximum."""
    rows, columns = get_slices(get_mask_box(mask))
    step = _get_grid_step(crop := mask[rows, columns])
    row, row_offset = divmod(position[0] - rows.start, step)
    column, column_offset = divmod(position[1] - columns.start, step)
    depths = ndimage.distance_transform_edt(np.pad(crop[row_offset::step, column_offset::step], 1))
    return depths[row + 1, column + 1] / depths.max()


def resize_logits(logits: Tensor, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return F.interpolate(logits[None, None], shape, mode="bilinear")[0, 0].numpy()


def rasterize_stroke(shape: tuple[int, ...], path: list[list[float]], radius: float) -> Mask:
    """Return the pixels that a round brush of `radius` covers along a `path` of (x, y) pixels."""
    draw = ImageDraw.Draw(image := Image.new("1", (shape[1], shape[0])))
    draw.line([(x, y) for x, y in path], 1, round(2 * radius))
    for x, y in path:
        draw.point((x, y), 1)
        draw.circle((x, y), max(radius - 0.5, 0), 1)
    return np.asarray(image) > 0


def _get_grid_step(mask: Mask) -> int:
    return max(round(max(mask.shape) / _GRID_SIZE), 1)
