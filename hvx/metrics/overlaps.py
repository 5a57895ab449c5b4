"""Region and boundary overlaps between the ids of two label images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import find_objects

from hvx.errors import HvxError

VOID = 255
BOUNDARY_TOLERANCE = 0.008  # of the frame's diagonal, as in DAVIS


@dataclass(frozen=True)
class Overlaps:
    """Overlaps of one frame's G ground-truth ids and P predicted ids. Absent ids are omitted."""

    truth: list[int]
    pred: list[int]
    truth_area: NDArray[np.float64]  # (G,)
    pred_area: NDArray[np.float64]  # (P,)
    intersection: NDArray[np.float64]  # (G, P)
    boundary: NDArray[np.float64]  # (G, P): DAVIS's boundary F

    @property
    def iou(self) -> NDArray[np.float64]:
        return self.intersection / (self.truth_area[:, None] + self.pred_area - self.intersection)


def compare(
    pred: Iterable[ArrayLike],
    truth: Iterable[ArrayLike],
    union: bool = False,
    void: int | None = VOID,
) -> list[Overlaps]:
    """Compare two equally long sequences of (H, W) labels, one frame at a time."""
    frames = []
    for predicted, expected in zip(map(np.asarray, pred), map(np.asarray, truth), strict=True):
        if predicted.shape != expected.shape:
            raise HvxError(
                f"the prediction is {predicted.shape[1]}x{predicted.shape[0]} but the truth is "
                f"{expected.shape[1]}x{expected.shape[0]}: score masks of the same size"
            )
        if (ignored := expected == void).any():
            predicted, expected = predicted * ~ignored, expected * ~ignored
        if union:
            predicted, expected = predicted > 0, expected > 0
        frames.append(_compare_frame(predicted, expected))
    return frames


class _OffsetMask(NamedTuple):
    """A mask with its offset in the frame, so that operations cover only its bounding box."""

    top: int
    left: int
    mask: NDArray[np.bool_]

    def count_intersection(self, other: Self) -> int:
        dy, dx = other.top - self.top, other.left - self.left
        first = self.mask[max(dy, 0) :, max(dx, 0) :]
        second = other.mask[max(-dy, 0) :, max(-dx, 0) :]
        rows, columns = map(min, first.shape, second.shape)
        return int(np.count_nonzero(first[:rows, :columns] & second[:rows, :columns]))

    def dilate_mask(self, radius: int) -> "_OffsetMask":
        """Dilate with a disk, row by row, which is faster than SciPy's per-pixel loop."""
        height, width = self.mask.shape
        # Horizontally padded rows can be shifted as one flat array.
        padded = np.zeros((height, width + 2 * radius), bool)
        padded[:, radius : radius + width] = self.mask
        dilated = np.zeros((height + 2 * radius, padded.shape[1]), bool)
        source, target, radius_x = padded.flatten(), padded.ravel(), 0
        for dy in range(radius, -1, -1):
            while (radius_x + 1) ** 2 + dy**2 <= radius**2:
                radius_x += 1
                target[radius_x:] |= source[:-radius_x]
                target[:-radius_x] |= source[radius_x:]
            for top in {radius - dy, radius + dy}:
                dilated[top : top + height] |= padded
        return _OffsetMask(self.top - radius, self.left - radius, dilated)


class _Region:
    """One id in a label image.

    Attributes:
        boundary: the pixels that differ from their right, lower or lower-right neighbor.
        boundary_band: the pixels within `tolerance` of the boundary.
    """

    def __init__(self, labels: NDArray, label: int, box: Sequence[int], tolerance: int) -> None:
        top, left = max(box[0] - 1, 0), max(box[1] - 1, 0)
        mask = labels[top : box[2] + 1, left : box[3] + 1] == label
        edge = np.zeros_like(mask)
        edge[:-1] = mask[:-1] != mask[1:]
        edge[:, :-1] |= mask[:, :-1] != mask[:, 1:]
        edge[:-1, :-1] |= mask[:-1, :-1] != mask[1:, 1:]
        self.id, self.box = label, box
        self.area, self.length = np.count_nonzero(mask), np.count_nonzero(edge)
        self.interior, self.boundary = _OffsetMask(top, left, mask), _OffsetMask(top, left, edge)
        self.boundary_band = self.boundary.dilate_mask(tolerance)

    def compute_boundary_f(self, other: Self) -> float:
        if not (self.length and other.length):  # a mask that fills the frame has no boundary
            return float(self.length == other.length)
        precision = other.boundary.count_intersection(self.boundary_band) / other.length
        recall = precision and self.boundary.count_intersection(other.boundary_band) / self.length
        return precision and 2 * precision * recall / (precision + recall)


def _find_regions(labels: NDArray, tolerance: int) -> list[_Region]:
    labels = labels.view(np.uint8) if labels.dtype == bool else labels
    # `find_objects` visits every pixel, so crop the empty margins first.
    rows, columns = np.flatnonzero(labels.max(1)), np.flatnonzero(labels.max(0))
    if not (len(rows) and len(columns)):
        return []
    top, left = int(rows[0]), int(columns[0])
    regions = []
    cropped = labels[top : rows[-1] + 1, left : columns[-1] + 1]
    for label, slices in enumerate(find_objects(cropped), 1):
        if slices:
            y, x = slices
            box = top + y.start, left + x.start, top + y.stop, left + x.stop
            regions.append(_Region(labels, label, box, tolerance))
    return regions


def _compare_frame(pred_labels: NDArray, truth_labels: NDArray) -> Overlaps:
    tolerance = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*truth_labels.shape))
    truth, pred = _find_regions(truth_labels, tolerance), _find_regions(pred_labels, tolerance)
    intersection, boundary = np.zeros((2, len(truth), len(pred)))
    a, b = (np.reshape([region.box for region in side], (-1, 2, 2)) for side in (truth, pred))
    gaps = np.maximum(a[:, None, 0] - b[:, 1], b[:, 0] - a[:, None, 1]).max(2)
    for g, p in np.argwhere(gaps <= tolerance).tolist():
        intersection[g, p] = truth[g].interior.count_intersection(pred[p].interior)
        boundary[g, p] = truth[g].compute_boundary_f(pred[p])
    truth_ids, pred_ids = ([region.id for region in side] for side in (truth, pred))
    truth_area, pred_area = (np.array([r.area for r in side], float) for side in (truth, pred))
    return Overlaps(truth_ids, pred_ids, truth_area, pred_area, intersection, boundary)


def index_people(frames: list[Overlaps]) -> tuple[list[int], list[int], list[tuple[NDArray, ...]]]:
    """Return the sorted ground-truth ids, predicted ids, and each frame's `np.ix_` into them."""
    truth = sorted({label for frame in frames for label in frame.truth})
    pred = sorted({label for frame in frames for label in frame.pred})
    rows, columns = np.array(truth), np.array(pred)
    indices = [np.ix_(rows.searchsorted(f.truth), columns.searchsorted(f.pred)) for f in frames]
    return truth, pred, indices
