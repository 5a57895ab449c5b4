"""Key frames: what the costly stage says of a person on a frame, and how two compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvx.boxes import (
    Boxes,
    Rois,
    compute_intersections,
    denormalize_boxes,
    get_box_areas,
    normalize_boxes,
)
from hvx.models.mask_selection import score_stability
from hvx.ops import mask_boxes, resample
from hvx.runtime.batcher import MAX_LOGIT
from hvx.runtime.crops import upload_tensor

Signature = NDArray[np.float32]


@dataclass(frozen=True)
class KeyFrame:
    """One person on one frame.

    Attributes:
        window: the part of the frame that `logits` covers.
        logits: (h, w) on the host, positive inside.
        box: round the person, or None if they cannot be seen.
        confidence: from 0 to 1.
        signature: their colours and features, for `likeness`.
        memory: the mask model's, on its device.
        small: whether the model saw the window at a crowd's smaller size.
        detected: how well the detector bore it out, from 0 to 1, if the detector looked.
    """

    frame: int
    window: Rois
    logits: Tensor
    box: Boxes | None
    confidence: float
    signature: Signature
    memory: Tensor | None = None
    small: bool = False
    detected: float | None = None

    @property
    def area(self) -> float:
        """Of the mask, in the frame's pixels."""
        share = np.count_nonzero(self.logits.numpy() > 0) / self.logits.numel()
        return float(share * get_box_areas(self.window))

    @property
    def quality(self) -> float:
        """The model's confidence, less where its mask is hazy."""
        return self.confidence * float(score_stability(self.logits))

    def absent(self) -> "KeyFrame":
        """Return one that says that the person cannot be seen on this frame."""
        return replace(self, logits=torch.full_like(self.logits, -MAX_LOGIT), box=None)

    def without(self, other: "KeyFrame") -> "KeyFrame":
        """Give up another person's pixels, and the memory that holds them."""
        taken = torch.from_numpy(other.mask_in(self.window, self.logits.shape))
        logits = torch.where(taken, -self.logits.abs(), self.logits)
        if not (logits > 0).any():
            return self.absent()
        box = mask_boxes(logits > 0).double().numpy() / (logits.shape[::-1] * 2)
        return replace(self, logits=logits, box=denormalize_boxes(box, self.window), memory=None)

    def mask_in(self, window: Boxes | Rois, shape: Sequence[int]) -> NDArray[np.bool_]:
        """Return the mask at the centre of each cell of another window."""
        mask, ends = self.logits.numpy() > 0, normalize_boxes(window, self.window)
        for axis, (low, high) in enumerate([ends[1::2], ends[0::2]]):
            places = low + (high - low) * np.arange(0.5, shape[axis]) / shape[axis]
            within = np.expand_dims((places >= 0) & (places < 1), 1 - axis)
            mask = mask.take((places * mask.shape[axis]).astype(int), axis, mode="clip") & within
        return mask


def likeness(first: Signature, second: Signature) -> float:
    """Return the cosine of two signatures, or of sums of them."""
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))


def overlaps(key: KeyFrame, others: Sequence[KeyFrame]) -> tuple[Boxes, Boxes]:
    """Return the share of a key frame's mask that each other covers, and their IoUs."""
    covered, ious = np.zeros((2, len(others)))
    if key.box is not None:
        own, inside = key.area, key.logits.numpy() > 0
        for n in _touching(key.box, others):
            fraction = np.mean(inside & others[n].mask_in(key.window, inside.shape))
            both = fraction * get_box_areas(key.window)
            covered[n], ious[n] = both / own, both / (own + others[n].area - both)
    return covered, ious


def union_in(box: Boxes, shape: Sequence[int], keys: Sequence[KeyFrame]) -> NDArray[np.bool_]:
    """Return the cells of a box that any of the key frames' masks covers."""
    masks = [keys[n].mask_in(box, shape) for n in _touching(box, keys)]
    return np.any([np.zeros(shape, bool), *masks], 0)


def logits_in(
    keys: Sequence[KeyFrame], windows: Rois, size: Sequence[int], device: torch.device
) -> Tensor:
    """Return (K, *size): each key frame's logits as another window of the same frame sees them."""
    logits = upload_tensor(torch.stack([key.logits for key in keys]), device)
    scale = np.tile([logits.shape[-1], logits.shape[-2]], 2)
    boxes = normalize_boxes(windows, np.stack([key.window for key in keys])) * scale
    # The first rim keeps a person who is cut off by the window whole up to its edge.
    rimmed = F.pad(F.pad(logits, (1, 1, 1, 1), mode="replicate"), (1, 1, 1, 1), value=-MAX_LOGIT)
    padded_boxes = upload_tensor(torch.from_numpy(boxes + 2).float(), device)
    return resample(rimmed, padded_boxes, (size[0], size[1]))


def _touching(box: Boxes | Rois, keys: Sequence[KeyFrame]) -> NDArray[np.intp]:
    boxes = np.array([np.zeros(4) if key.box is None else key.box for key in keys])
    return np.flatnonzero(compute_intersections(box[None], boxes.reshape(-1, 4)))
