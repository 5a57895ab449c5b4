"""Distance transforms with a large cap on the CPU, with early exit and cache-sized batches.

This is a registered operator, so that `torch.compile` and tracers treat it as opaque.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The longest distance whose square, plus one more step, fits in uint16.
_MAX_UINT16_DISTANCE = 254
_BATCH_PIXELS = 100_000

torch.library.define("hvx::compute_cpu_distance", "(Tensor masks, int cap, bool inside) -> Tensor")


@torch.library.register_fake("hvx::compute_cpu_distance")
def _allocate_output(masks: Tensor, cap: int, inside: bool) -> Tensor:
    return masks.new_empty(masks.shape, dtype=torch.float32)


@torch.library.impl("hvx::compute_cpu_distance", "cpu")
def _compute_cpu_distance(masks: Tensor, cap: int, inside: bool) -> Tensor:
    """Return the distance to the opposite side of the contour; 0 on the mask unless `inside`."""
    result = _allocate_output(masks, cap, inside)
    if not masks.numel():
        return result
    size = masks.shape[-2:]
    images, distances = masks.numpy().reshape(-1, *size), result.numpy().reshape(-1, *size)
    # In a larger image, some distance nearly always exceeds the erosion's range.
    use_erosion = cap <= _MAX_UINT16_DISTANCE or math.hypot(*size) <= 2 * _MAX_UINT16_DISTANCE
    if use_erosion:
        count = max(_BATCH_PIXELS // size.numel(), 1)
        for start in range(0, len(images), count):
            rows = slice(start, start + count)
            squared = _erode_masks(images[rows], min(cap, _MAX_UINT16_DISTANCE), inside)
            np.sqrt(squared, out=distances[rows])
    if cap > _MAX_UINT16_DISTANCE:
        for mask, distance in zip(images, distances, strict=True):
            if not use_erosion or distance.max() == _MAX_UINT16_DISTANCE:
                distance[:] = _compute_scipy_distance(mask, cap, inside)
    return result


def _erode_masks(masks: NDArray[np.bool_], cap: int, inside: bool) -> NDArray[np.uint16]:
    """Return (N, H, W) squared distances. Each pass moves its axis first, to shift whole blocks.

    Both sides share one array: a path across the contour is always longer than one that ends on it.
    """
    lines = np.ascontiguousarray(masks.transpose(2, 0, 1))
    steps = ~_find_contour_pixels(lines) * np.uint16(cap - 1) + 1
    if not inside:
        steps *= ~lines
    # Horizontal distances are additive, so each pass doubles the radius.
    for power in range((min(cap, len(steps)) - 1).bit_length()):
        _relax_distances(steps, 1 << power, 1 << power)

    # Vertically, n steps cost 1 + 3 + 5 + ... = n².
    squared = np.square(steps.transpose(2, 1, 0), order="C")
    _relax_distances(squared, 1, 1)
    np.minimum(squared, 1, out=squared, where=_find_contour_pixels(masks.transpose(1, 0, 2)))
    for step in range(2, min(cap, len(squared))):
        if step % 8 == 0 and squared.max() <= step * step:
            break
        _relax_distances(squared, 1, 2 * step - 1)
    return squared.transpose(1, 0, 2)


def _find_contour_pixels(lines: NDArray[np.bool_]) -> NDArray[np.bool_]:
    is_contour, changes = np.zeros(lines.shape, bool), lines[1:] != lines[:-1]
    is_contour[1:] = changes
    is_contour[:-1] |= changes
    return is_contour


def _relax_distances(values: NDArray[np.uint16], shift: int, cost: int) -> None:
    candidates = values + cost
    np.minimum(values[shift:], candidates[:-shift], out=values[shift:])
    np.minimum(values[:-shift], candidates[shift:], out=values[:-shift])


def _compute_scipy_distance(mask: NDArray[np.bool_], cap: int, inside: bool) -> NDArray[np.float64]:
    # Deferred: importing scipy.ndimage takes longer than importing all of hvx.ops.
    from scipy.ndimage import distance_transform_edt, find_objects

    if not mask.any() or (inside and mask.all()):
        return np.full(mask.shape, cap, float)
    distance = distance_transform_edt(~mask)
    if inside:
        [box] = find_objects(mask.view(np.uint8))
        padded_box = tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in box)
        distance[padded_box] += distance_transform_edt(mask[padded_box])
    return distance.clip(max=cap)


compute_cpu_distance = torch.ops.hvx.compute_cpu_distance
