"""Estimate a head's box from a face, a person's mask or a person's box."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import distance_transform_edt

from hvx.boxes import Boxes, find_mask_box, get_box_sizes
from hvx.results.volumes import Instance

# Added to a face's left, top, right and bottom, as fractions of its size, for ears and hair.
_FACE_MARGINS = np.array([-0.05, -0.2, 0.05, 0])
# In radii of the largest disk inside the mask.
_MAX_LIMB_RADIUS, _MIN_HEAD_RADIUS, _MAX_HEAD_HEIGHT = 0.3, 0.4, 2.0
# In radii of the head: its height with the neck, and the distance from its top to its center.
_HEAD_HEIGHT, _MAX_CENTER_DEPTH = 3.2, 1.3
# Added to a head's left, top, right and bottom, as fractions of its width.
_CROP_MARGINS = np.array([-0.25, -0.25, 0.25, 0])
_SAMPLE_SIDE = 64


def expand_face_to_head(box: Boxes) -> Boxes:
    return box + _FACE_MARGINS * np.tile(get_box_sizes(box), 2)


def estimate_head_from_mask(person: Instance, frame_width: int) -> Boxes:
    """Return the box of the mask's top, raised arms aside, or of all of it if it lies flat."""
    height, width = person.mask.shape
    offset = np.array([person.left, person.top] * 2, float)
    stride = max(int(np.sqrt(height * width) / _SAMPLE_SIDE), 1)
    padded = np.pad(person.mask[::stride, ::stride], 1)
    depth = distance_transform_edt(padded)[1:-1, 1:-1]
    radius = float(depth.max())
    if not radius or (width > height and radius * stride < 0.3 * height):
        return offset + np.array([0, 0, width, height])
    margin, row_depths = _MAX_LIMB_RADIUS * radius, depth.max(1)
    top = (row_depths > margin).argmax() - margin
    # The head is the largest disk inside the mask that reaches its top.
    reaches_top = np.arange(len(depth)) - top <= _MAX_CENTER_DEPTH * row_depths
    head_radius = row_depths[reaches_top].max(initial=_MIN_HEAD_RADIUS * radius)
    head_height = min(_HEAD_HEIGHT * head_radius, _MAX_HEAD_HEIGHT * radius)
    # The upper half of the head determines its width, since the lower half meets the shoulders.
    upper_half = depth[: int(top + _MAX_CENTER_DEPTH * head_radius) + 2]
    left, _, right, _ = find_mask_box(upper_half > margin) or (0,) * 4
    head = offset + stride * np.array([left - margin, top, right + margin, top + head_height])
    if head[0] <= stride or head[2] >= frame_width - stride:
        # The frame truncates the head, so assume the largest head for a body that continues.
        column, inner = (0, 1) if head[0] <= stride else (-1, -2)
        padded[:, column] = padded[:, inner]
        head[3] = head[1] + stride * _MAX_HEAD_HEIGHT * distance_transform_edt(padded).max()
    return head


def crop_to_head(person: Instance, head: Boxes) -> Instance | None:
    """Return the part of the mask around the box `head`, rounded below, or None if it is empty."""
    padded = head + _CROP_MARGINS * get_box_sizes(head)[0]
    left, top, right, bottom = padded.round().astype(int).tolist()
    mask = person.extract_region(top, bottom, left, right)
    # A head's box that spans the whole mask has no shoulders to exclude.
    if bottom < person.top + len(person.mask):
        y, x = (np.linspace(-1, 1, length) for length in mask.shape)
        mask &= np.hypot(y.clip(0)[:, None], x) <= 1
    return replace(person, left=left, top=top, mask=mask).trim_mask() if mask.any() else None


def estimate_heads_from_boxes(boxes: Boxes) -> Boxes:
    """Return the top of each person's box, at its full width, since the head may be off center."""
    width, height = np.moveaxis(get_box_sizes(boxes), -1, 0)
    heads = boxes.astype(float)
    heads[..., 3] = boxes[..., 1] + np.minimum(np.maximum(0.16 * height, 0.5 * width), height)
    return heads
