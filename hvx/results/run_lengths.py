"""Run-length encoding (RLE) of binary masks. The first run is background, and may have length 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvx.boxes import find_mask_box


def compute_run_lengths(mask: NDArray[np.bool_], offset: int = 0, total: int = 0) -> list[int]:
    """Encode `mask` in row-major order, after `offset` background pixels.

    The last run is foreground, unless background is needed to reach `total` pixels.
    """
    boundaries = offset + np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False))
    runs = np.diff(boundaries, prepend=0).tolist()
    remainder = total - sum(runs)
    return [*runs, remainder] if remainder > 0 else runs


def encode_mask_rle(mask: NDArray[np.bool_], left: int = 0, top: int = 0) -> dict[str, Any]:
    """Return the `box` (left, top, width, height) of `mask`, and the `runs` inside that box."""
    x0, y0, x1, y1 = find_mask_box(mask) or (0, 0, 0, 0)
    box = [left + x0, top + y0, x1 - x0, y1 - y0] if x1 else [0, 0, 1, 1]
    return {"box": box, "runs": compute_run_lengths(mask[y0:y1, x0:x1])}


def decode_mask_rle(rle: dict[str, Any], shape: tuple[int, int]) -> NDArray[np.bool_]:
    (left, top, width, height), mask = rle["box"], np.zeros(shape, bool)
    runs = [*rle["runs"], width * height - sum(rle["runs"])]
    pixels = np.repeat(np.arange(len(runs)) % 2, runs)
    mask[top : top + height, left : left + width] = pixels.reshape(height, width)
    return mask
