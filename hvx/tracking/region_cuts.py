"""Detect cuts in a part of the frame: a tile of a call, an inset, or one side of a split screen.

The difference of two frames across such a cut is a filled, axis-aligned rectangle whose outline is
visible in both frames. Each such rectangle is tested for a cut as if it were a whole frame.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvx.boxes import Boxes, compute_intersections, get_box_areas
from hvx.runtime.chunks import Chunk
from hvx.runtime.frame_comparison import FrameComparator, crop_thumbnails, get_context_frames
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import ShotSettings

# Lengths are in thumbnail pixels. A change is a pixel's largest color difference, from 0 to 1.
_MIN_SIDE_PIXELS = 12
# The error of a side's position, including the pixels that downsampling blends.
_MARGIN_PIXELS = 2
# The candidate positions for each of a rectangle's four sides.
_LINE_COUNT = 6
_LINE_COMBINATIONS = torch.cartesian_prod(*[torch.arange(_LINE_COUNT)] * 4).T
# The change that noise and compression cause.
_MAX_NOISE = 0.02
# Of the change inside a region to that just outside it, and to that on the adjacent frames.
_MIN_SPATIAL_RATIO, _MIN_TEMPORAL_RATIO = 2.0, 3.5
# Of the pixels along each side of a region, and of those inside it, that must change.
_MIN_SIDE_FRACTION, _MIN_AREA_FRACTION = 0.7, 0.8
# Of the gradient across a side to the median gradient near it.
_MIN_OUTLINE_CONTRAST = 1.5
# Of a region's size. Two adjacent tiles that swap equal a circular shift by one half.
_MAX_SHIFT_FRACTION = 0.3
_CUT_SETTINGS = ShotSettings(min_cut_distance=0.45, min_cut_distance_ratio=2.0, min_contrast=0.012)


class RegionCut(NamedTuple):
    """The first frame with the new content, and the (4,) box of the region in frame pixels."""

    frame: int
    box: Boxes


def detect_region_cuts(chunk: Chunk, thumbnails: Thumbnails, frames: range) -> list[RegionCut]:
    """Return the region cuts on `frames`, in order. Adjacent regions may share one box.

    Lookahead is used if `chunk` has any. A cut of the whole frame is not a region cut, and neither
    is an overlay that appears or disappears, which is an occlusion.
    """
    frames = range(max(frames.start, chunk.buffer_start + 1), frames.stop)
    if not frames or min(thumbnails.shape) < _MIN_SIDE_PIXELS:
        return []
    if not (candidate_frames := _find_abrupt_frames(thumbnails, frames)):
        return []
    change = np.stack([np.abs(thumbnails[n] - thumbnails[n - 1]).max(0) for n in candidate_frames])
    boxes, scores = _score_rectangles(torch.from_numpy(change))
    return [
        RegionCut(frame, box / thumbnails.scale)
        for frame, *rectangles in zip(candidate_frames, boxes.numpy(), scores.numpy(), strict=True)
        for box in _suppress_overlaps(*rectangles)
        if _has_outline(thumbnails, frame, box) and _is_replaced(thumbnails, frame, box)
    ]


def _find_abrupt_frames(thumbnails: Thumbnails, frames: range) -> list[int]:
    """Return the frames on which some block changes much more than on the previous frame."""
    start, stop = frames.start - thumbnails.buffer_start, frames.stop - thumbnails.buffer_start
    change = thumbnails.tiny[max(start - 2, 0) : stop].diff(dim=0).abs_().amax(1)
    previous = F.pad(change, (0, 0, 0, 0, 1, 0))[:-1]
    is_abrupt = (change - _MIN_TEMPORAL_RATIO * previous)[-len(frames) :].gt_(2 * _MAX_NOISE)
    fractions = F.avg_pool2d(is_abrupt, 3, 1).amax((1, 2)).tolist()
    return [n for n, value in zip(frames, fractions, strict=True) if value > _MIN_AREA_FRACTION]


def _score_rectangles(change: Tensor) -> tuple[Tensor, Tensor]:
    """Return (T, N, 4) boxes in (T, h, w) `change`, and the support of each one's weakest side."""
    count, height, width = change.shape
    sides = [_find_lines(image) for image in (change.mT, change, change.mT.flip(1), change.flip(1))]
    choices = _LINE_COMBINATIONS
    left, top, right, bottom = (lines[:, n] for (lines, _), n in zip(sides, choices, strict=True))
    right, bottom = width - right, height - bottom
    fractions, rows = [], torch.arange(count)[:, None]
    spans = [(top, bottom), (left, right)] * 2
    for (_, totals), n, (low, high) in zip(sides, choices, spans, strict=True):
        fraction = (totals[rows, n, high] - totals[rows, n, low]) / (high - low)
        fractions.append(fraction.where(high - low >= _MIN_SIDE_PIXELS, 0))
    return torch.stack([left, top, right, bottom], -1), torch.stack(fractions).amin(0)


def _find_lines(change: Tensor) -> tuple[Tensor, Tensor]:
    """Find the best top sides in (T, h, w) `change`: rows with change below and little above.

    Returns:
        The (T, K) rows, and the (T, K, w + 1) cumulative count of each row's supporting pixels.
    """
    padded = F.pad(change, (1, 0, 2, 1))
    outside = torch.minimum(padded[:, :-3], padded[:, 1:-2])
    totals = padded[:, 3:].sub(outside, alpha=_MIN_SPATIAL_RATIO).gt_(_MAX_NOISE).cumsum_(2)
    # Count only dense runs, so that a small region outranks the clutter of a whole row.
    runs = totals[..., _MIN_SIDE_PIXELS:] - totals[..., :-_MIN_SIDE_PIXELS]
    strength = runs.sub_(_MIN_SIDE_FRACTION * _MIN_SIDE_PIXELS).relu_().sum(2)
    # A side supports three adjacent rows. Choose the middle one.
    strength = F.avg_pool1d(strength, 3, 1, 1, count_include_pad=False)
    is_peak = F.max_pool1d(strength, 5, 1, 2, return_indices=True)[1] == torch.arange(
        change.shape[1]
    )
    lines = (strength * is_peak).topk(_LINE_COUNT).indices
    return lines, totals[torch.arange(len(change))[:, None], lines]


def _suppress_overlaps(boxes: NDArray, scores: NDArray) -> list[Boxes]:
    """Return the supported boxes, best first, that overlap no better one."""
    order = np.argsort(-scores, kind="stable")
    candidates, kept = boxes[order[scores[order] > _MIN_SIDE_FRACTION]], []
    while len(candidates):
        kept.append(candidates[0])
        overlaps = compute_intersections(candidates[:1], candidates)[0]
        candidates = candidates[overlaps < 0.25 * get_box_areas(candidates)]
    return kept


def _has_outline(thumbnails: Thumbnails, frame: int, box: Boxes) -> bool:
    """Return whether each side of `box` that is inside the frame is an edge before and after.

    A moving object has an edge on only one of the two frames.
    """
    images, (left, top, right, bottom) = np.stack([thumbnails[frame - 1], thumbnails[frame]]), box
    contrasts = []
    for strips, sides in (
        (images[..., left:right], (top, bottom)),
        (images.mT[..., top:bottom], (left, right)),
    ):
        for side in sides:
            if _MARGIN_PIXELS < side < strips.shape[2] - _MARGIN_PIXELS:
                start = max(side - 4 * _MARGIN_PIXELS, 0)
                rows = strips[:, :, start : side + 4 * _MARGIN_PIXELS]
                gradients = np.abs(np.diff(rows, axis=2)).max(1).mean(2)
                peak = gradients[:, side - start - 1 - _MARGIN_PIXELS :][
                    :, : 2 * _MARGIN_PIXELS + 1
                ]
                contrasts.append(peak.max(1) / (np.median(gradients, 1) + _MAX_NOISE / 4))
    return bool(contrasts and np.min(contrasts) > _MIN_OUTLINE_CONTRAST)


def _is_replaced(thumbnails: Thumbnails, frame: int, box: Boxes) -> bool:
    """Return whether the inside of `box` changes abruptly on `frame`, to unrelated content."""
    left, top, right, bottom = box.tolist()
    rows = slice(top + _MARGIN_PIXELS, bottom - _MARGIN_PIXELS)
    columns = slice(left + _MARGIN_PIXELS, right - _MARGIN_PIXELS)
    context = get_context_frames(thumbnails, frame)
    images, t = crop_thumbnails(thumbnails, context, rows, columns), frame - context.start
    changes = images.diff(dim=0).abs_().amax(1)
    means = changes.mean((1, 2)).tolist()
    adjacent_change = max(means[max(t - 2, 0) : t - 1] + means[t : t + 1], default=0)
    return (
        means[t - 1] > _MIN_TEMPORAL_RATIO * adjacent_change
        and bool((changes[t - 1] > 2 * _MAX_NOISE).float().mean() > _MIN_AREA_FRACTION)
        # Without lookahead, only saturation distinguishes a strong flash from a cut.
        and bool(images[t].median() < 1 - _MAX_NOISE)
        and FrameComparator(images, _CUT_SETTINGS, _MAX_SHIFT_FRACTION).is_cut(t)
    )
