"""From a detection to a key frame: tell the mask model which pixels of the box are the person."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import binary_fill_holes, distance_transform_edt
from torch import Tensor

from hvx.boxes import Boxes, Rois, get_box_areas, get_box_sizes, normalize_boxes
from hvx.models import mask_selection
from hvx.models.protocols import BOTTOM_RIGHT, HINT_COUNTS, INSIDE, OUTSIDE, TOP_LEFT
from hvx.ops import resample
from hvx.runtime.tasks import Task
from hvx.settings.pipeline import Settings
from hvx.tracking.detection import Detection, Size
from hvx.tracking.keyframes import KeyFrame, logits_in, overlaps
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import Track

Mask = NDArray[np.bool_]

# A coarse mask is unsure this many of its own cells inside its outline, and half as many outside.
_RIM = 1.5
# It gives hints only if it is sure of this share of itself.
_HINTING = 0.4


class Prompt(NamedTuple):
    """A box's corners and perhaps hints, with a prior as `mask_selection.agreement` takes it."""

    window: Rois
    points: Boxes
    labels: list[int]
    prior: Tensor

    @classmethod
    def of(cls, found: Detection, segmenter: Segmenter, neighbours: Boxes) -> "Prompt":
        """The coarse mask runs into those who stand close, so says nothing in their (N, 4) boxes.

        Nor are they marked as outside: a second box on a known person would then get their bag.
        """
        window, grid = segmenter.window(found.box), segmenter.grid
        points, labels = [found.box.reshape(2, 2)], [TOP_LEFT, BOTTOM_RIGHT]
        prior = np.zeros(grid, np.float32)
        if found.mask.size:
            place = normalize_boxes(window, found.window) * (found.mask.shape[::-1] * 2)
            field = resample(torch.from_numpy(found.mask.copy()), torch.tensor(place).float(), grid)
            inside = binary_fill_holes(field.numpy() > 0)
            rim = _RIM * np.sqrt(np.prod(grid) / get_box_areas(place))
            # Its cells reach beyond the box, and for a small person beyond the window.
            clear = _in_boxes(normalize_boxes(found.box[None], window), grid)
            clear &= ~_in_boxes(normalize_boxes(neighbours, window), grid)
            if (core := (distance_transform_edt(inside) > rim) & clear).any() and not inside.all():
                prior[distance_transform_edt(~inside) > rim / 2] = -1
                prior[core] = worth = core.sum() / inside.sum()
                if worth > _HINTING:
                    positive_cells = _spread(inside & clear, HINT_COUNTS[0])
                    cells = np.r_[positive_cells, _spread(~inside, HINT_COUNTS[1])]
                    points.append(window[:2] + cells / grid[::-1] * get_box_sizes(window))
                    labels += [INSIDE] * HINT_COUNTS[0] + [OUTSIDE] * HINT_COUNTS[1]
        return cls(window, np.concatenate(points), labels, torch.from_numpy(prior))

    def segment(self, segmenter: Segmenter, frame: int) -> Task[KeyFrame]:
        return segmenter.prompt(frame, *self)

    def misfit(self, key: KeyFrame) -> float:
        """Return how far a mask is from what the detector saw: 0 at best, and about 1 if wrong."""
        logits = logits_in([key], self.window[None], self.prior.shape, self.prior.device)[None]
        box = torch.from_numpy(normalize_boxes(self.points[:2].ravel(), self.window)).float()
        worth = self.prior.max().clamp(min=0)
        lacking = worth - mask_selection.score_prior_agreement(logits, self.prior[None])
        return float(1 - mask_selection.score_box_fit(logits, box[None]) + 2 * lacking)


def _in_boxes(shares: Boxes, grid: tuple[int, int]) -> Mask:
    mask = np.zeros(grid, bool)
    for x0, y0, x1, y1 in (shares.clip(0) * (grid[::-1] * 2)).round().astype(int):
        mask[y0:y1, x0:x1] = True
    return mask


def _spread(mask: Mask, count: int) -> Boxes:
    """Return (count, 2) x, y deep in a mask: the deepest, then each the farthest from the rest."""
    depth = distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    deep = np.argwhere(depth >= 0.6 * depth.max())
    chosen = [deep[depth[*deep.T].argmax()]]
    while len(chosen) < count:
        chosen.append(deep[np.linalg.norm(deep[:, None] - chosen, axis=-1).min(1).argmax()])
    return np.array(chosen)[:, ::-1] + 0.5


def is_wanted(
    track: Track, found: Detection, prompt: Prompt, size: Size, settings: Settings
) -> bool:
    """Whether a track is now sure enough for a mask, or has one that has drifted or lost a part."""
    own = settings.tracking
    if not track.followed:
        return found.score >= settings.detector.min_score or track.evidence >= own.enough
    # A small person's box is itself a rough guess.
    allowed = own.misfit * (1 + (found.size(size) < settings.detector.small))
    return _outgrown(track, settings) or prompt.misfit(track.keys[-1]) > allowed


def improves(
    track: Track, found: Detection, prompt: Prompt, key: KeyFrame, size: Size, settings: Settings
) -> bool:
    """Whether a prompted key frame should replace a track's own, and its memories."""
    own, old = settings.tracking, track.keys[-1]
    # The detector often boxes only the legs of someone contorted, so to take away needs more.
    # A small mask that is too large, though, has usually run into a neighbour.
    large = found.size(size) > settings.detector.small
    shrinks = large and overlaps(old, [key])[0][0] < own.shrunk
    is_weak = found.score < settings.detector.certain or key.quality < old.quality + own.gain
    if shrinks and is_weak:
        return False
    gain = prompt.misfit(old) - prompt.misfit(key) + key.quality - old.quality
    needed = -own.gain if _outgrown(track, settings) else own.gain
    return key.confidence > own.sure and gain > needed


def _outgrown(track: Track, settings: Settings) -> bool:
    """Whether its memories began with only a glimpse."""
    return track.keys[-1].area > settings.tracking.outgrown * track.prompted
