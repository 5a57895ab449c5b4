"""Detect shot boundaries: cuts, dissolves and fades, but not flashes or fast pans."""

import numpy as np
import torch

from hvx.boxes import find_mask_box
from hvx.runtime.chunks import LOOKAHEAD_FRAMES, Chunk
from hvx.runtime.crops import upload_tensor
from hvx.runtime.frame_comparison import (
    CONTEXT_FRAMES,
    FrameComparator,
    crop_thumbnails,
    get_context_frames,
)
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import ShotSettings

# Frames from a dissolve's middle to its ends.
_DISSOLVE_RADII = (LOOKAHEAD_FRAMES // 4, LOOKAHEAD_FRAMES // 2, LOOKAHEAD_FRAMES)
_MIN_FRAMES_BEFORE_DISSOLVE = 3 * LOOKAHEAD_FRAMES
# The color difference (0 to 1) that compression causes in a static border's thumbnail.
_MAX_BORDER_NOISE = 0.03
# Of the frame's area. A smaller picture is an inset. 9:16 in 2.39:1 has 0.24.
_MIN_PICTURE_FRACTION = 0.2
# Of the pixels along each side of a picture. A moving object barely touches its bounding box.
_MIN_CHANGED_FRACTION = 0.5


def detect_shots(
    chunk: Chunk, thumbnails: Thumbnails, shot_start: int, settings: ShotSettings
) -> list[int]:
    """Return the first frames of the shots that begin in `chunk`, after that at `shot_start`."""
    comparator, offset = FrameComparator(thumbnails.tiny, settings), chunk.buffer_start

    def is_cut_inside_border(frame: int) -> bool:
        """A static border correlates with itself, so compare only the picture inside it."""
        t = frame - offset
        if any(comparator.is_blank[max(t - CONTEXT_FRAMES, 0) : t]) or not comparator.is_outlier(t):
            return False
        if not (picture := _find_picture(thumbnails, frame - 1, frame)):
            return False
        context = get_context_frames(thumbnails, frame)
        images = crop_thumbnails(thumbnails, context, *picture)
        return FrameComparator(images, settings).is_cut(frame - context.start)

    frames = range(chunk.start, chunk.stop)
    dissolves, starts = _find_dissolves(comparator, thumbnails, frames), []
    for frame in frames:
        is_dissolve = frame in dissolves and frame - shot_start >= _MIN_FRAMES_BEFORE_DISSOLVE
        is_start = frame == chunk.run_start or is_dissolve or comparator.is_cut(frame - offset)
        if is_start or is_cut_inside_border(frame):
            starts.append(shot_start := frame)
    return starts


def _find_picture(thumbnails: Thumbnails, before: int, after: int) -> tuple[slice, slice] | None:
    """Return the rows and columns inside a border that is equal on two frames, if there is one."""
    changed = np.abs(thumbnails[after] - thumbnails[before]).max(0) > _MAX_BORDER_NOISE
    # Discard the rows and columns in which only a few pixels changed, as in a clock.
    row_counts, column_counts = changed.sum(1, keepdims=True), changed.sum(0, keepdims=True)
    box = find_mask_box(
        (4 * row_counts > row_counts.max()) & (4 * column_counts > column_counts.max())
    )
    left, top, right, bottom = box or (0, 0, 0, 0)
    # The outermost pixels are blended with the border.
    picture = slice(top + 1, bottom - 1), slice(left + 1, right - 1)
    inside = changed[picture]
    if not box or inside.size < _MIN_PICTURE_FRACTION * changed.size:
        return None
    border_size = changed.size - changed[top:bottom, left:right].size
    changed_border_size = changed.sum() - changed[top:bottom, left:right].sum()
    sides = inside[0], inside[-1], inside[:, 0], inside[:, -1]
    is_rectangle = min(side.mean() for side in sides) > _MIN_CHANGED_FRACTION
    return picture if is_rectangle and changed_border_size < 0.02 * border_size else None


def _find_dissolves(comparator: FrameComparator, thumbnails: Thumbnails, frames: range) -> set[int]:
    """Return those of `frames` that are about an even blend of two dissimilar frames."""
    images, settings, offset = comparator.images, comparator.settings, thumbnails.buffer_start

    def is_gradual(a: int, b: int) -> bool:
        """Return whether the image changes from index `a` to index `b`, with no abrupt step."""
        if a < 0 or b >= len(images) or any(comparator.is_blank[a : b + 1]):
            return False
        steps = comparator.steps[a + 1 : b + 1]
        return max(steps) <= settings.min_cut_distance and sum(steps) > 0.05

    def are_dissimilar(a: int, b: int) -> bool:
        if comparator.compute_distance(a, b) > settings.min_cut_distance:
            return True
        if not (picture := _find_picture(thumbnails, offset + a, offset + b)):
            return False
        ends = crop_thumbnails(thumbnails, range(offset + a, offset + b + 1, b - a), *picture)
        return FrameComparator(ends, settings).steps[1] > settings.min_cut_distance

    indices = range(frames.start - offset, frames.stop - offset)
    triples = [
        (t - n, t, t + n) for t in indices for n in _DISSOLVE_RADII if is_gradual(t - n, t + n)
    ]
    if not triples:
        return set()
    before, middle, after = images.flatten(1)[upload_tensor(torch.tensor(triples).T, images.device)]
    total, partial = after - before, middle - before
    fraction = (total * partial).sum(1) / (total.square().sum(1) + 1e-9)
    residual = (partial - fraction[:, None] * total).norm(dim=1) / (total.norm(dim=1) + 1e-9)
    is_blend = residual < settings.max_dissolve_residual_fraction
    blends = zip(triples, (is_blend & (fraction > 0.45) & (fraction < 0.8)).tolist(), strict=True)
    return {offset + t for (a, t, b), is_even in blends if is_even and are_dissimilar(a, b)}
