"""NumPy box geometry. Boxes are (..., 4) arrays of x0, y0, x1, y1, in pixel edges."""

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.floating]
Rois = NDArray[np.integer]

# Between an ROI's aspect ratio and its crop's. SAM 2 was trained on frames resized to a square.
_MAX_ASPECT_DISTORTION = 2.0
_MIN_ROI_PIXELS = 16


def find_mask_box(mask: NDArray) -> tuple[int, int, int, int] | None:
    """Return the box of the positive pixels of an (H, W) array, or None if there are none."""
    rows, columns = (np.flatnonzero(mask.max(axis, initial=0)) for axis in (1, 0))
    if not len(rows):
        return None
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def get_box_sizes(boxes: Boxes | Rois) -> Boxes:
    return (boxes[..., 2:] - boxes[..., :2]).astype(float)


def get_box_areas(boxes: Boxes | Rois) -> Boxes:
    return get_box_sizes(boxes).prod(-1)


def get_box_centers(boxes: Boxes | Rois) -> Boxes:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def create_boxes(center: Boxes, size: Boxes) -> Boxes:
    return np.concatenate([center - size / 2, center + size / 2], -1)


def compute_intersections(first: Boxes | Rois, second: Boxes | Rois) -> Boxes:
    """Return the (N, M) intersection areas of (N, 4) and (M, 4) boxes."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    return (np.minimum(first[:, None, 2:], second[:, 2:]) - low).clip(0).prod(-1)


def compute_ious(first: Boxes, second: Boxes) -> Boxes:
    """Return the (N, M) IoUs of (N, 4) and (M, 4) boxes."""
    overlap = compute_intersections(first.astype(float), second.astype(float))
    return overlap / (get_box_areas(first)[:, None] + get_box_areas(second) - overlap).clip(1e-12)


def compute_rois(
    boxes: Boxes, margin: float, shape: tuple[int, ...] | list[int], frame_size: tuple[int, int]
) -> Rois:
    """Expand `boxes` to integer ROIs within a (width, height) frame, for crops of `shape`."""
    size = get_box_sizes(boxes)
    size = size + 2 * margin * size.max(-1, keepdims=True)
    aspect = np.array([shape[1] / shape[0], shape[0] / shape[1]])
    size = np.maximum(size, size[..., ::-1] * aspect / _MAX_ASPECT_DISTORTION)
    size = np.minimum(size.clip(_MIN_ROI_PIXELS), frame_size).round()
    low = (get_box_centers(boxes) - size / 2).clip(0, frame_size - size).round()
    return np.concatenate([low, low + size], -1).astype(int)


def normalize_boxes(boxes: Boxes | Rois, rois: Boxes | Rois) -> Boxes:
    """Convert `boxes` to normalized coordinates, in which their ROI is (0, 0, 1, 1)."""
    return (boxes - np.tile(rois[..., :2], 2)) / np.tile(get_box_sizes(rois), 2)


def denormalize_boxes(boxes: Boxes, rois: Boxes | Rois) -> Boxes:
    """Invert `normalize_boxes`."""
    return boxes * np.tile(get_box_sizes(rois), 2) + np.tile(rois[..., :2], 2)


def interpolate_boxes(frames: range, box_frames: list[int], boxes: Boxes) -> Boxes:
    """Return a box for each of `frames`, linearly interpolated from `boxes` at `box_frames`."""
    return np.stack([np.interp(frames, box_frames, column) for column in boxes.T], -1)
