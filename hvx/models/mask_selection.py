"""Scores that select the person's mask among SAM's candidates.

A box around a head and shoulders also contains a wall, hair and a shirt, which SAM rates as highly.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops import mask_boxes

# A prior includes the gaps between limbs, so covering this fraction of it gets the full score.
_FULL_COVERAGE = 0.7


def score_prompted_masks(logits: Tensor, boxes: Tensor, prior: Tensor, features: Tensor) -> Tensor:
    """Score (B, N, h, w) logits as the person in (B, 4) boxes, with (B, h/4, w/4, C) features.

    The model's predicted IoU is ignored: it is highest for parts, such as a face.
    """
    detection_score = score_box_fit(logits, boxes) + score_prior_agreement(logits, prior)
    contrast = score_contrast(logits, boxes, prior, features)
    return (detection_score + 2 * score_stability(logits) + 2 * contrast) / 3


def score_contrast(logits: Tensor, boxes: Tensor, prior: Tensor, features: Tensor) -> Tensor:
    """Score how well each mask covers the features that occur only inside the box.

    A wall beside a head, or grass under an arm, also occurs outside it; hair and a shirt do not.
    The range is −0.5 to 0.5, and the score is 0 if no cell is known to be outside.
    """
    grid, size = features.shape[1:3], logits.shape[2:]
    cells = features.float().flatten(1, 2)
    cells = F.normalize(cells - cells.mean(1, keepdim=True), dim=-1)
    outside = ~rasterize_boxes(boxes, grid) | (F.avg_pool2d(prior, 4) < -0.9)
    similarity = (cells @ cells.mT * outside.flatten(1)[:, None]).amax(2).unflatten(1, grid)
    similarity = F.interpolate(similarity[:, None], size, mode="bilinear")
    in_box = rasterize_boxes(boxes, size)[:, None]
    mean = (similarity * in_box).sum((2, 3), keepdim=True) / in_box.sum((2, 3), keepdim=True)
    distinctness = (mean - similarity) * in_box
    total = distinctness.abs().sum((2, 3)).clamp(min=1e-3)
    return (distinctness * (logits > 0)).sum((2, 3)) / total


def rasterize_boxes(boxes: Tensor, grid: Sequence[int]) -> Tensor:
    """Return (..., *grid): whether each cell overlaps each of (..., 4) normalized boxes."""
    overlaps = []
    for count, low, high in zip(grid, (1, 0), (3, 2), strict=True):
        starts = torch.arange(count, device=boxes.device) / count
        stops = starts + 1 / count
        overlaps.append((stops > boxes[..., low, None]) & (starts < boxes[..., high, None]))
    return overlaps[0][..., None] & overlaps[1][..., None, :]


def score_box_fit(logits: Tensor, boxes: Tensor) -> Tensor:
    """Return the IoU of the bounding boxes of (B, N, h, w) logits with (B, 4) normalized boxes."""
    predicted = mask_boxes(logits > 0)
    predicted[..., 0::2] /= logits.shape[-1]
    predicted[..., 1::2] /= logits.shape[-2]
    # torchvision has this, but takes as long to import as torch.
    (low, high), (start, end) = predicted.chunk(2, -1), boxes[:, None].chunk(2, -1)
    overlap = (high.minimum(end) - low.maximum(start)).clamp(min=0).prod(-1)
    return (overlap / ((high - low).prod(-1) + (end - start).prod(-1) - overlap)).nan_to_num()


def score_prior_agreement(logits: Tensor, prior: Tensor) -> Tensor:
    """Score how well (B, N, h, w) logits cover the prior's foreground and avoid its background.

    A (B, h, w) `prior` is −1 on the background, 0 where unknown, and on the foreground equals its
    reliability, at most 1. The reliability is also the maximum score.
    """
    inside, prior = logits > 0, prior[:, None]
    excess = (inside & (prior < 0)).sum((2, 3))
    covered = (inside * prior.clamp(min=0)).sum((2, 3)) / ((prior > 0).sum((2, 3)) + excess + 1e-6)
    covered = (covered / _FULL_COVERAGE).minimum(prior.amax((2, 3)).clamp(min=0))
    return covered - 0.25 * excess / (inside.sum((2, 3)) + 1e-6)


def score_stability(logits: Tensor) -> Tensor:
    """Return the fraction of each (..., h, w) mask that is insensitive to the logit threshold."""
    return (logits > 1).sum((-2, -1)) / (logits > -1).sum((-2, -1)).clamp(min=1)
