"""Approximate a mask by one polygon with few vertices."""

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from scipy.spatial import KDTree
from shapely import LineString, get_coordinates
from skimage.measure import find_contours

# The documented minimum is 0.95. The excess allows for differences between rasterizers.
_MIN_IOU = 0.96


def fit_polygon(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return (N, 2) vertices x, y, where pixel (0, 0) spans 0 to 1.

    Holes and disconnected components are joined by zero-width bridges.
    """
    contours = [contour[:, ::-1] - 0.5 for contour in find_contours(np.pad(mask, 1), 0.5)]
    rings = [LineString(contour) for contour in sorted(contours, key=len, reverse=True)]
    mask_rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    tolerance = np.sqrt(np.count_nonzero(mask)) / 40
    while tolerance > 0.2:
        if simplified := [ring for ring in _simplify_rings(rings, tolerance) if len(ring) > 3]:
            vertices = _join_rings(simplified)
            polygon_rles = coco_mask.frPyObjects([vertices.ravel().tolist()], *mask.shape)
            if coco_mask.iou(polygon_rles, [mask_rle], [0]).item() >= _MIN_IOU:
                return vertices
        tolerance *= 0.7
    return _join_rings(_simplify_rings(rings, 0.01))


def _simplify_rings(rings: list[LineString], tolerance: float) -> list[NDArray[np.float64]]:
    # With scikit-image's approximate_polygon, `fit_polygon` is two to four times slower.
    return [get_coordinates(ring.simplify(tolerance, preserve_topology=False)) for ring in rings]


def _join_rings(rings: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Splice closed `rings` into one open path, each at its nearest pair of vertices."""
    path = rings[0][:-1]
    for ring in rings[1:]:
        distances, nearest = KDTree(path).query(ring[:-1])
        entry = int(distances.argmin())
        split = nearest[entry]
        path = np.concatenate([path[: split + 1], ring[entry:-1], ring[: entry + 1], path[split:]])
    return path
