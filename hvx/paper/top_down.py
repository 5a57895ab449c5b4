"""Stage 2 of the paper: probabilistic templates on a few widely spaced detections."""

import math
import random

import numpy as np
import torch
from torch import Tensor

from hvx.boxes import Boxes, compute_rois, normalize_boxes
from hvx.models.colors import compute_color_signatures
from hvx.ops import Energy, probabilistic_template, score_templates
from hvx.paper.bank import align_templates
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import sample_crops, upload_tensor
from hvx.settings.pipeline import TemplateSettings
from hvx.tracking.keyframes import KeyFrame

SIZE = (64, 48)
MARGIN = 0.1
# The templates' level sets run few iterations on small crops, so the step is large.
ENERGY = Energy(width=1.0, magnitude=0.1, direction=0.0, step=2.0, band=4)
_LOGIT_EPSILON = 0.02


def choose_key_frames(frames: list[int], fraction: float, seed: str) -> list[int]:
    """Select a `fraction` of `frames`: one at random, then by farthest-point sampling."""
    times = np.array(frames)
    chosen = [random.Random(seed).choice(frames)]
    distances = np.abs(times - chosen[0])
    for _ in range(min(math.ceil(fraction * len(frames)), len(frames)) - 1):
        chosen.append(int(times[distances.argmax()]))
        distances = np.minimum(distances, np.abs(times - chosen[-1]))
    return sorted(chosen)


def segmentations(
    bank: Tensor, crops: Tensor, boxes: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """Run every template on (K, 3, *SIZE) crops, with their people in normalized `boxes`."""
    phi = align_templates(bank, boxes, SIZE, ENERGY.band)
    return score_templates(phi, crops, iterations, ENERGY)


def segment_keyframes(
    bank: Tensor, chunk: Chunk, frames: list[int], boxes: Boxes, settings: TemplateSettings
) -> list[KeyFrame]:
    """Return a keyframe for each detection."""
    if not frames:
        return []
    rois = compute_rois(boxes, MARGIN, SIZE, chunk.size)
    crops = sample_crops([chunk[n] for n in frames], rois, SIZE)
    crop_boxes = upload_tensor(torch.from_numpy(normalize_boxes(boxes, rois)).float(), bank.device)
    kappa = upload_tensor(torch.tensor(list(settings.kappa), dtype=torch.float32), bank.device)
    # One keyframe's 100 level sets fill a CPU's cache; a GPU needs large batches.
    batch_size = 1 if bank.is_cpu else 256
    batches = zip(crops.split(batch_size), crop_boxes.split(batch_size), strict=True)
    scored = (segmentations(bank, *batch, settings.iterations) for batch in batches)
    probability = torch.cat([probabilistic_template(*outputs, kappa) for outputs in scored])
    foreground = probability * (probability > 0.5)
    signatures = compute_color_signatures(crops, foreground).cpu().numpy()
    # The templates' expected IoU with their consensus mask.
    ious = foreground.sum((1, 2)) / probability.maximum(probability > 0.5).sum((1, 2)).clamp(min=1)
    logits = probability.logit(_LOGIT_EPSILON).cpu()
    rows = zip(frames, rois, logits, boxes, ious.tolist(), signatures, strict=True)
    return [KeyFrame(*row) for row in rows]
