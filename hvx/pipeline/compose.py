"""Upsample level sets from crop resolution to full-resolution patches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvx.boxes import Rois, find_mask_box
from hvx.ops.edges import fit_edge_model, snap_to_edges
from hvx.results.records import Patch
from hvx.runtime import crops
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import download_tensor, upload_tensor

# A score is twice the field's value, clamped to this; above it, confidence resolves overlaps.
_MAX_DEPTH = 6
# Fields in one CPU batch. A GPU batch has `Chunk.batch_size` times as many.
_BATCH_FIELDS = 8


@dataclass
class MaskField:
    """One person on one frame: a level set or logits over `roi`, positive inside."""

    track: int
    frame: int
    roi: Rois
    values: Tensor
    confidence: float
    is_keyframe: bool


def compose_patches(fields: list[MaskField], chunk: Chunk, edges: float) -> list[Patch]:
    """Upsample fields of one shape to the frame's pixels. Empty masks give no patch."""
    patches, multiplier = [], 1 if chunk.frames[0].is_cpu else chunk.batch_size
    for batch in batched(fields, _BATCH_FIELDS * multiplier):
        for field, scores in zip(batch, _upsample_fields(batch, chunk, edges), strict=True):
            if box := find_mask_box(scores):
                x0, y0, x1, y1 = box
                left, top = int(field.roi[0] + x0), int(field.roi[1] + y0)
                content = scores[y0:y1, x0:x1].copy(), field.confidence, field.is_keyframe
                patches.append(Patch(field.track, field.frame, left, top, *content))
    return patches


def _upsample_fields(fields: Sequence[MaskField], chunk: Chunk, edges: float) -> Iterator[NDArray]:
    """Yield each ROI's uint8 scores. Only a field that is enlarged is snapped to image edges."""
    frames, rois = [chunk[f.frame] for f in fields], np.stack([f.roi for f in fields])
    device = frames[0].device
    values = upload_tensor(torch.stack([f.values for f in fields]), device)[:, None]
    shapes, field_shape = crops.get_roi_shapes(rois), np.array([values.shape[2:]])
    growth = shapes.prod(1) - field_shape.prod()
    if edges:
        images = crops.sample_crops(frames, rois, values.shape[2:])
        models = fit_edge_model(values[:, 0], images, edges)
        is_enlarged = upload_tensor(torch.from_numpy(growth > 0), device).view(-1, 1, 1, 1)
        values = torch.where(is_enlarged, models, F.pad(values, (0, 0, 0, 0, 3, 0)))
    for batch in crops.split_padded_batches(frames, rois):
        antialias = growth[batch] < 0
        rows, columns = crops.compute_resize_weights(field_shape, shapes[batch], device, antialias)
        full = rows @ (values[batch] @ columns.mT)
        if edges:
            full = snap_to_edges(full, crops.gather_rois(frames[batch], rois[batch]) / 255)
        else:
            full = full[:, 0]
        scores = download_tensor(full.clamp_(0, _MAX_DEPTH).mul_(2).ceil_().to(torch.uint8)).numpy()
        for padded, shape, field in zip(scores, shapes[batch], fields[batch], strict=True):
            # Cap by confidence, so that an uncertain mask does not win an overlap by its depth.
            max_score = max(round(2 * _MAX_DEPTH * field.confidence**0.5), 1)
            yield padded[: shape[0], : shape[1]].clip(max=max_score)
