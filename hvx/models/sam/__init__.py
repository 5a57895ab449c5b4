"""SAM 2.1 on a batch of crops, one person in each."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.models.mask_selection import score_box_fit, score_prompted_masks, score_stability
from hvx.models.protocols import BOTTOM_RIGHT, HINT_COUNTS, TOP_LEFT, MaskCandidates, Segments
from hvx.models.sam.encoder import Features
from hvx.models.sam.memory import POINTER_TOKENS, resize_memories
from hvx.models.sam.parts import encode_positions

# SAM's first mask is the one trained for unambiguous prompts.
_SINGLE_MASK_BONUS = 0.05
_CACHED_CROPS = 4
# The weight of a tracked mask's stability, relative to its predicted IoU.
_STABILITY_WEIGHT = 0.3


class CropSam:
    """A `MaskModel` for crops up to `size`, backed by `SamParts` or an `Engine` that proxies them.

    Crops can be small because their positional encoding is the center of an image of the training
    size. Larger SAM variants gain little on them, and base-plus omits torsos.

    Args:
        bias: added to the logits. A tracked mask's memory excludes it, or the mask would grow at
            each step to include adjacent objects.
    """

    def __init__(self, parts: Any, size: Sequence[int], bias: float = 0) -> None:
        self.parts, self.bias, self.grid = parts, bias, (size[0] // 16, size[1] // 16)
        self._cache: deque[tuple[Tensor, Features]] = deque(maxlen=_CACHED_CROPS)

    def segment_from_points(
        self, crops: Tensor, points: Tensor, labels: Tensor, prior: Tensor | None = None
    ) -> Segments:
        features = self._encode_crops(crops)
        image, subsets = features.coarse + self.parts.no_memory, [slice(None)]
        if prior is not None and points.shape[1] > 2:
            # Either the hints or the box may be wrong, so each is also decoded alone.
            subsets = [slice(2), slice(2 + HINT_COUNTS[0]), slice(2, None)]
        prompts = [self._encode_points(crops, points[:, s], labels[:, s]) for s in subsets]
        decoded = [self.parts.decoder(features.fine, features.middle, image, p) for p in prompts]
        *outputs, presences = zip(*decoded, strict=True)
        masks, quality, pointers = (torch.cat(output, 1) for output in outputs)
        corners = torch.stack([labels == TOP_LEFT, labels == BOTTOM_RIGHT], 1)
        boxes = (corners.float() @ points).flatten(1)
        if prior is None:
            # SAM often rates a part, such as a shirt, highest. The box indicates the full extent.
            scores = quality + score_box_fit(masks, boxes)
        else:
            scores = score_prompted_masks(masks + self.bias, boxes, prior, features.coarse)
        scores[:, ::4] += _SINGLE_MASK_BONUS
        best = _select_best(scores, masks, quality, pointers)
        return self._create_segments(features, *best, torch.stack(presences).amax(0), binarize=True)

    def segment_from_memories(self, crops: Tensor, memories: Tensor) -> Segments:
        features = self._encode_crops(crops)
        # A run may resume on a device that has another precision.
        grid = features.coarse.shape[1:3]
        memories = resize_memories(memories.to(features.coarse), self.grid, grid)
        image = self.parts.memory_reader(features.coarse, memories)
        no_points = self.parts.label_embeddings[0].expand(len(crops), 2, -1)
        *outputs, presence = self.parts.decoder(features.fine, features.middle, image, no_points)
        masks, quality, pointers = (output[:, 1:] for output in outputs)
        # Predicted IoUs are often nearly equal, and an unstable mask grows with each step.
        scores = quality + _STABILITY_WEIGHT * score_stability(masks + self.bias)
        best = _select_best(scores, masks, quality, pointers)
        return self._create_segments(features, *best, presence, binarize=False)

    def predict_candidates(
        self, crops: Tensor, points: Tensor, labels: Tensor, logits: Tensor | None = None
    ) -> MaskCandidates:
        features = self._encode_crops_cached(crops)
        tokens = self._encode_points(crops, points, labels)
        image = features.coarse + self.parts.no_memory
        if logits is not None:
            dense = self.parts.mask_encoder(logits[:, None].to(image.dtype)).permute(0, 2, 3, 1)
            image = image + dense - self.parts.no_mask
        masks, quality, _, _ = self.parts.decoder(features.fine, features.middle, image, tokens)
        return MaskCandidates(masks + self.bias, quality)

    def encode_masks(self, crops: Tensor, logits: Tensor) -> Segments:
        features = self._encode_crops_cached(crops)
        ones = logits.new_ones(len(crops))
        pointer = torch.zeros_like(self.parts.no_pointer).expand(len(crops), -1)
        return self._create_segments(features, logits, ones, pointer, 10 * ones, binarize=True)

    def _encode_crops(self, crops: Tensor) -> Features:
        return Features(*self.parts.encoder(crops))

    def _encode_crops_cached(self, crops: Tensor) -> Features:
        """Cache the features: a user clicks one crop repeatedly, and encoding dominates."""
        for cached_crops, features in self._cache:
            if cached_crops.device == crops.device and cached_crops.equal(crops):
                return features
        self._cache.append((crops, self._encode_crops(crops)))
        return self._cache[-1][1]

    def _encode_points(self, crops: Tensor, points: Tensor, labels: Tensor) -> Tensor:
        (x, y), embeddings = (points - 0.5).unbind(-1), self.parts.label_embeddings
        positions = torch.stack([x * crops.shape[3], y * crops.shape[2]], -1)
        tokens = embeddings[labels + 1] + encode_positions(positions, self.parts.frequencies)
        return torch.cat([tokens, embeddings[0].expand(len(points), 1, -1)], 1)

    def _create_segments(
        self,
        features: Features,
        logits: Tensor,
        quality: Tensor,
        pointer: Tensor,
        presence: Tensor,
        binarize: bool,
    ) -> Segments:
        visible = (presence > 0)[:, None, None]
        logits = torch.where(visible, logits + self.bias, -32.0)
        full = F.interpolate(logits[:, None], scale_factor=4, mode="bilinear")
        mask = (full > 0).float() if binarize else (full - self.bias).sigmoid()
        spatial = self.parts.memory_writer(features.coarse, mask) + ~visible * self.parts.occluded
        pointer = torch.where(visible[:, 0], pointer, self.parts.no_pointer)
        memory = torch.cat([spatial, pointer.unflatten(1, (POINTER_TOKENS, -1))], 1)
        memory = resize_memories(memory, features.coarse.shape[1:3], self.grid)

        coverage = F.avg_pool2d(mask, 16).flatten(2)
        appearance = (coverage @ features.coarse.flatten(1, 2).float())[:, 0]
        confidence = quality * presence.sigmoid()
        return Segments(logits, confidence, memory, F.normalize(appearance, dim=-1))


def _select_best(
    scores: Tensor, masks: Tensor, quality: Tensor, pointers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, predicted IoU and object pointer of each crop's best candidate."""
    best = torch.arange(len(scores), device=scores.device), scores.argmax(1)
    return masks[best], quality[best], pointers[best]
