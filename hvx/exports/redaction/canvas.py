"""Rasterize the regions to redact into a mask with soft, rounded edges."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy.ndimage import binary_fill_holes, distance_transform_edt

from hvx.boxes import Boxes, get_box_centers, get_box_sizes
from hvx.results.volumes import Instance

# A region's scale spans at most this many cells, and a cell is at least 2³ pixels wide.
_MAX_CELL_COUNT, _MIN_LEVEL = 5, 3
# The Gaussian's standard deviation in blocks, and the gain that moves its ramp outside the region.
_FEATHER_BLOCKS, _FEATHER_GAIN = 1.25, 2.5
# This gain extends a kept mask by one standard deviation. An edge inside a kept person is narrow.
_KEPT_FEATHER_BLOCKS, _KEPT_FEATHER_GAIN, _OVERRIDE_FEATHER_BLOCKS = 1, 6, 0.75
_HELD_ROUNDNESS = 0.3
# The inset of a rounded corner along its diagonal, on each axis, as a fraction of its radius.
_CORNER_INSET = 1 - math.sqrt(0.5)


class RedactionMask(NamedTuple):
    """The redaction of one frame.

    Attributes:
        alpha: (H, W), from 0 for an unchanged pixel to 255 for a fully redacted one.
        levels: per square block of `step` pixels, n to redact in cells of 2ⁿ pixels, or 0.
    """

    alpha: NDArray[np.uint8]
    levels: NDArray[np.uint8]
    step: int


class RedactionCanvas:
    """One frame's regions. Only those drawn with `overrides_kept` cover a kept person."""

    def __init__(self, width: int, height: int) -> None:
        self._size, self._step = (width, height), 2 * math.ceil(max(width, height) / 1280)
        shape = -(-height // self._step), -(-width // self._step)
        self._levels, self._overrides = np.zeros(shape, np.uint8), np.zeros(shape, bool)
        self._protected = np.zeros(shape, bool)
        self._max_alpha: NDArray[np.uint8] | None = None

    def draw_mask(self, person: Instance, margin: float, scale: float) -> None:
        """Add a mask, its holes, which may be a face behind glasses, and `margin` pixels."""
        (rows, columns), step = person.slices, self._step
        box = np.array([columns.start, rows.start, columns.stop, rows.stop], float)
        y, x = self._get_block_slices(box, margin + step)
        mask = person.extract_region(step * y.start, step * y.stop, step * x.start, step * x.stop)
        # One pixel in the largest block, 14×14, still gives a mean that rounds to 1.
        blocks = np.asarray(Image.fromarray(mask.view(np.uint8) * np.uint8(255)).reduce(step))
        dilated = distance_transform_edt(blocks == 0) <= max(margin / step, 1)
        self._draw_blocks(y, x, binary_fill_holes(dilated), scale)

    def draw_box(
        self, box: Boxes, roundness: float, scale_factor: float = 1, overrides_kept: bool = False
    ) -> None:
        """Add a shape that contains `box`; its corners' radius is `roundness` × the short side.

        Its cells are those of a region `scale_factor` times as large.
        """
        size, center = get_box_sizes(box).clip(0), get_box_centers(box)
        radius = roundness * size.min()
        y, x = self._get_block_slices(box, margin := _CORNER_INSET * radius + self._step)
        # The shape is every block within `radius` of an inner rectangle.
        rows, columns = (self._step * (indices + 0.5) for indices in np.ogrid[y, x])
        inner = size / 2 + margin - radius
        dx, dy = abs(columns - center[0]) - inner[0], abs(rows - center[1]) - inner[1]
        blocks = np.hypot(dx.clip(0), dy.clip(0)) <= radius
        self._draw_blocks(y, x, blocks, scale_factor * math.sqrt(size.prod()))
        if overrides_kept:
            self._overrides[y, x] |= blocks

    def clear_overrides(self, boxes: Boxes) -> None:
        for box in boxes:
            self._overrides[self._get_block_slices(box, 0)] = False

    def protect_boxes(self, boxes: Boxes) -> None:
        """Keep `boxes` redacted where they overlap the margin of a kept mask."""
        for box in boxes:
            self._protected[self._get_block_slices(box, 0)] = True

    def spare_objects(self, objects: Boxes, hidden: list[Instance], heads: Boxes) -> None:
        """Leave the boxes `objects` visible, except at the `hidden` masks and at `heads`."""
        # Two feathered edges, the object's and a region's, span less than this.
        margin = 10 * _FEATHER_BLOCKS * self._step
        if not any(self._levels[self._get_block_slices(box, margin)].any() for box in objects):
            return
        spared, others = RedactionCanvas(*self._size), RedactionCanvas(*self._size)
        for box in objects:
            # A box's corners are rarely the object. This shape touches the box's sides.
            inset = _CORNER_INSET * _HELD_ROUNDNESS * get_box_sizes(box).min() + self._step
            spared.draw_box(box + inset * np.array([1, 1, -1, -1]), _HELD_ROUNDNESS)
        for person in hidden:
            others.draw_mask(person, 0, 0)
        others.protect_boxes(heads)
        protected = self._feather_blocks(others._protected | (others._levels > 0))
        self._max_alpha = np.maximum(255 - self._feather_blocks(spared._levels > 0), protected)

    def render_mask(self, kept: list[Instance], hidden: list[Instance]) -> RedactionMask:
        """Feather the regions outward, and remove the kept people and their objects from them."""
        alpha = self._feather_blocks(self._levels > 0)
        if self._max_alpha is not None:
            alpha = np.minimum(alpha, self._max_alpha)
        for person in kept:
            slices, opacity = self._compute_kept_opacity(person, hidden)
            alpha[slices] = alpha[slices] * (255 - opacity) // 255
        if self._overrides.any():
            overrides = self._feather_blocks(self._overrides, _OVERRIDE_FEATHER_BLOCKS)
            alpha = np.maximum(alpha, overrides)
        return RedactionMask(alpha, self._levels, self._step)

    def _compute_kept_opacity(
        self, person: Instance, hidden: list[Instance]
    ) -> tuple[tuple[slice, slice], NDArray[np.uint16]]:
        """Extend a kept mask, since masks clip noses and fingers, except into other people."""
        (rows, columns), (width, height), margin = person.slices, self._size, 3 * self._step
        top, bottom = max(rows.start - margin, 0), min(rows.stop + margin, height)
        left, right = max(columns.start - margin, 0), min(columns.stop + margin, width)
        mask = person.extract_region(top, bottom, left, right)
        feathered = feather_mask(mask, _KEPT_FEATHER_BLOCKS * self._step, _KEPT_FEATHER_GAIN)
        opacity = np.array(feathered, np.uint16)
        y, x = np.arange(top, bottom) // self._step, np.arange(left, right) // self._step
        opacity[self._protected[y][:, x] & ~mask] = 0
        for other in hidden:
            opacity[other.extract_region(top, bottom, left, right)] = 0
        return (slice(top, bottom), slice(left, right)), opacity

    def _draw_blocks(self, y: slice, x: slice, blocks: NDArray[np.bool_], scale: float) -> None:
        level = max(math.ceil(math.log2(max(scale, 1) / _MAX_CELL_COUNT)), _MIN_LEVEL)
        np.maximum(self._levels[y, x], blocks * np.uint8(level), out=self._levels[y, x])

    def _get_block_slices(self, box: Boxes, margin: float) -> tuple[slice, slice]:
        limits = self._levels.shape[::-1]
        left, top = np.floor((box[:2] - margin) / self._step).clip(0, limits).astype(int).tolist()
        right, bottom = (
            np.ceil((box[2:] + margin) / self._step).clip(0, limits).astype(int).tolist()
        )
        return slice(top, max(top, bottom)), slice(left, max(left, right))

    def _feather_blocks(
        self, blocks: NDArray[np.bool_], sigma: float = _FEATHER_BLOCKS
    ) -> NDArray[np.uint8]:
        if not blocks.any():
            return np.zeros(self._size[::-1], np.uint8)
        box = (0, 0, self._size[0] / self._step, self._size[1] / self._step)
        soft = feather_mask(blocks, sigma).resize(self._size, Image.Resampling.BILINEAR, box)
        # Interpolation would leave a sharp corner slightly transparent.
        binary = Image.fromarray(blocks.view(np.uint8) * np.uint8(255))
        hard = binary.resize(self._size, Image.Resampling.NEAREST, box)
        return np.maximum(np.asarray(soft), np.asarray(hard))


def feather_mask(
    mask: NDArray[np.bool_], sigma: float = _FEATHER_BLOCKS, gain: float = _FEATHER_GAIN
) -> Image.Image:
    """Return an image that is 255 on `mask`, and fades to 0 outside it."""
    binary = mask.view(np.uint8) * np.uint8(255)
    blurred = Image.fromarray(binary).filter(ImageFilter.GaussianBlur(sigma))
    table = np.minimum(np.arange(256) * gain, 255).round().astype(int).tolist()
    return Image.fromarray(np.maximum(np.asarray(blurred.point(table)), binary))
