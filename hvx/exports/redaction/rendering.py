"""Apply a redaction mask to a planar YUV frame.

`blur` is not an invertible filter: it interpolates the means of large cells, so it retains no more
information than `pixelate`.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import find_objects

from hvx.boxes import find_mask_box
from hvx.exports.redaction.canvas import RedactionMask, feather_mask

_GRAY = 128
# The extent of a feathered edge, in blocks.
_FEATHER_MARGIN = 6


def redact_planes(planes: list[NDArray[np.uint8]], mask: RedactionMask, style: str) -> None:
    """Modify 4:4:4 or even-sized 4:2:0 `planes`. `style` is `blur`, `pixelate` or `fill`."""
    if not mask.levels.any():
        return
    padding = [(0, count) for count in np.subtract(planes[0].shape, mask.alpha.shape)]
    alphas = {1: np.pad(mask.alpha, padding, "edge")}
    if planes[1].shape != planes[0].shape:
        # A chroma sample is unchanged if any of its four pixels belongs to a kept person.
        rows = np.minimum(alphas[1][::2], alphas[1][1::2])
        alphas[2] = np.minimum(rows[:, ::2], rows[:, 1::2])
    layers = [] if style == "fill" else _compute_layers(mask.levels)
    for plane in planes:
        subsampling = len(planes[0]) // len(plane)
        image = Image.fromarray(plane.copy())
        redacted = _render_layers(image, layers, mask.step, subsampling, style)
        image.paste(redacted, mask=Image.fromarray(alphas[subsampling]))
        plane[:] = np.asarray(image)


type _Layer = tuple[int, NDArray[np.integer], Image.Image | None]


def _compute_layers(levels: NDArray[np.uint8]) -> list[_Layer]:
    """Return each level with its box in blocks and its opacity; the first level is opaque."""
    layers: list[_Layer] = []
    for level, slices in enumerate(find_objects(levels), 1):
        if slices and (box := find_mask_box(levels == level if layers else levels)):
            padded = np.add(box, _FEATHER_MARGIN * np.array([-1, -1, 1, 1]))
            left, top, right, bottom = padded = padded.clip(0, levels.shape[::-1] * 2)
            opacity = feather_mask(levels[top:bottom, left:right] == level) if layers else None
            layers.append((level, padded, opacity))
    return layers


def _render_layers(
    image: Image.Image, layers: list[_Layer], step: int, subsampling: int, style: str
) -> Image.Image:
    redacted, means, cell_size = Image.new("L", image.size, _GRAY), image, 1
    resampling = Image.Resampling.BICUBIC if style == "blur" else Image.Resampling.NEAREST
    for level, block_box, opacity in layers:
        previous_size, cell_size = cell_size, 2**level // subsampling
        means = means.reduce(cell_size // previous_size)
        box = (block_box * (step // subsampling)).clip(0, image.size * 2)
        size = int(box[2] - box[0]), int(box[3] - box[1])
        cells = means.resize(size, resampling, tuple(box / cell_size))
        opacity = opacity and opacity.resize(size, Image.Resampling.BILINEAR)
        redacted.paste(cells, (int(box[0]), int(box[1])), opacity)
    return redacted
