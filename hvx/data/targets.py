"""Build the training target of a clip."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torchvision import tv_tensors

from hvx.exports.visible_spans import get_instance_box
from hvx.results.volumes import Instance, Volumes

# A low-confidence mask may lack limbs, so its box is ignored, padded by this fraction of its size.
_IGNORE_MARGIN = 0.15


def make_target(
    volumes: Volumes, frames: range, ids: Container[int], min_confidence: float, dtype: DTypeLike
) -> dict[str, Any]:
    """Return the target that `Clips` describes."""
    size = (volumes.height, volumes.width)
    masks = np.zeros((len(frames), *size), dtype)
    # If `follow` limited the tracked people, an unmasked pixel may still show a person.
    is_partial = any(volumes.store.header.identity["settings"]["follow"].values())
    ignore = (np.ones if is_partial else np.zeros)(masks.shape, bool)
    times: list[int] = []
    instances: list[Instance] = []
    for time, frame in enumerate(frames):
        start = len(instances)
        for instance in volumes.instances(frame):
            if instance.confidence < min_confidence:
                margin = round(_IGNORE_MARGIN * max(instance.mask.shape))
                padded = (slice(max(s.start - margin, 0), s.stop + margin) for s in instance.slices)
                ignore[time][*padded] = True
            elif instance.id not in ids:
                ignore[time][instance.slices] |= instance.mask
            else:
                times.append(time)
                instances.append(instance)
        for instance in instances[start:]:
            np.copyto(masks[time][instance.slices], instance.id, where=instance.mask)
            ignore[time][instance.slices] &= ~instance.mask
    boxes = torch.tensor(list(map(get_instance_box, instances)), dtype=torch.float32).view(-1, 4)
    return {
        "masks": tv_tensors.Mask(masks),
        "ignore": tv_tensors.Mask(ignore),
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
        "ids": torch.tensor([instance.id for instance in instances], dtype=torch.long),
        "times": torch.tensor(times, dtype=torch.long),
        "confidence": torch.tensor([i.confidence for i in instances], dtype=torch.float32),
    }
