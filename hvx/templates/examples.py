"""Labelled crops for training: rendered from the body model, or sampled from the user's masks."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.boxes import compute_rois, get_box_sizes, normalize_boxes
from hvx.ops import mask_boxes, resample
from hvx.ops.filters import blur_images, resize_images
from hvx.paper.body import draw_bodies
from hvx.paper.top_down import MARGIN, SIZE

# A detector's error in each box coordinate, as a fraction of the box size.
_JITTER = 0.03
_MIN_PERSON_PIXELS = 200


class Example(NamedTuple):
    """A (3, *SIZE) crop, its (*SIZE) ground-truth mask, and a jittered, normalized box."""

    image: Tensor
    mask: Tensor
    box: Tensor


def crop_example(image: Tensor, mask: Tensor, generator: torch.Generator) -> Example:
    """Crop the ROI around an (H, W) bool mask from a (3, H, W) image in [0, 1]."""
    box = mask_boxes(mask).numpy()
    jitter = _JITTER * torch.randn(4, generator=generator).numpy()
    box = box + jitter * np.tile(get_box_sizes(box), 2)
    roi = compute_rois(box, MARGIN, SIZE, (mask.shape[1], mask.shape[0]))
    crop = resample(torch.cat([image, mask[None]]), torch.from_numpy(roi).float(), SIZE)
    return Example(crop[:3], crop[3] > 0.5, torch.from_numpy(normalize_boxes(box, roi)).float())


def generate_people(count: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (image, mask): a dressed and shaded body in front of random clutter."""

    def draw_colors(n: int) -> Tensor:
        gray = torch.rand(n, 1, generator=generator)
        return (gray + 0.15 * torch.randn(n, 3, generator=generator)).clamp(0, 1)

    def draw_noise(cells: int, size: tuple[int, int]) -> Tensor:
        return resize_images(torch.randn(1, cells, cells, generator=generator), size)

    for body in F.pad(draw_bodies(count, generator), (8, 8, 16, 0)):
        size = (body.shape[0], body.shape[1])
        scene = draw_colors(1).view(3, 1, 1).repeat(1, *size)
        corners = torch.rand(12, 2, 2, generator=generator) * torch.tensor(size)
        rectangles = corners.long().sort(1).values.tolist()
        for color, ((top, left), (bottom, right)) in zip(draw_colors(12), rectangles, strict=True):
            scene[:, top:bottom, left:right] = color.view(3, 1, 1)
        person = draw_colors(4)[body.long()].permute(2, 0, 1) * (1 + 0.2 * draw_noise(12, size))
        image = torch.where(body > 0, person, scene * (1 + 0.15 * draw_noise(6, size)))
        yield blur_images(image + 0.03 * draw_noise(60, size), 1.5).clamp(0, 1), body > 0


def sample_people(
    frames: Iterator[tuple[Tensor, np.ndarray]], count: int, generator: torch.Generator
) -> tuple[list[Example], list[Tensor]]:
    """Reservoir-sample up to `count` people from `frames`; return examples and their masks."""
    reservoir: list[tuple[Example, Tensor]] = []
    rng, index = random.Random(generator.initial_seed()), 0
    for frame, labels in frames:
        for person in set(np.unique(labels).tolist()) - {0}:
            mask = torch.from_numpy(labels == person)
            if mask.sum() < _MIN_PERSON_PIXELS:
                continue
            slot, index = index if index < count else rng.randint(0, index), index + 1
            if slot < count:
                x0, y0, x1, y1 = mask_boxes(mask).long().tolist()
                sample = (crop_example(frame / 255, mask, generator), mask[y0:y1, x0:x1].clone())
                reservoir[slot : slot + 1] = [sample]
    rng.shuffle(reservoir)
    return [example for example, _ in reservoir], [mask for _, mask in reservoir]
