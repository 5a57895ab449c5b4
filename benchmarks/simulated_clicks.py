"""Simulate corrections: click the center of a mask's largest error against the ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt, find_objects

from benchmarks.data import list_mask_files, read_masks
from hvx.metrics import VOID
from hvx.results.volumes import Volumes, render_label_images

MAX_IOU = 0.8


@dataclass(frozen=True)
class Case:
    """A labelled person on a frame. `person_id` is their predicted id, or 0 if there is none."""

    clip: str
    frame: int
    truth_id: int
    person_id: int
    iou: float


def match_people(labels: NDArray, truth: NDArray) -> dict[int, tuple[int, float]]:
    """Map ground-truth ids to (predicted id, IoU). A predicted id matches at most one person."""
    is_labelled = truth != VOID
    shape = int(truth[is_labelled].max(initial=0)) + 1, int(labels.max()) + 1
    pairs = truth[is_labelled].astype(int) * shape[1] + labels[is_labelled]
    intersection = np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape)
    ious = intersection / np.maximum(
        intersection.sum(0) + intersection.sum(1, keepdims=True) - intersection, 1
    )
    ious[0] = ious[:, 0] = 0
    ious *= ious == ious.max(0)
    people = np.flatnonzero(intersection.sum(1)[1:]) + 1
    return {int(i): (int(ious[i].argmax()), float(ious[i].max())) for i in people}


def find_cases(volumes: Volumes, root: Path, clip: str) -> Iterator[Case]:
    files = list_mask_files(root, clip)[volumes.start : volumes.stop]
    for frame, truth in enumerate(read_masks(files), volumes.start):
        labels = render_label_images(volumes, [frame])[0]
        for truth_id, (person_id, iou) in match_people(labels, truth).items():
            if iou < MAX_IOU:
                yield Case(clip, frame, truth_id, person_id, iou)


def choose_next_click(
    mask: NDArray[np.bool_], truth: NDArray, truth_id: int
) -> dict[str, Any] | None:
    """Return a click on the error pixel that is farthest from its region's boundary."""
    errors = np.stack([(truth == truth_id) & ~mask, mask & ~np.isin(truth, (truth_id, VOID))])
    if not errors.any():
        return None
    rows, columns = find_objects(errors.any(0).view(np.uint8))[0]
    distances = np.stack([distance_transform_edt(np.pad(e[rows, columns], 1)) for e in errors])
    is_negative, y, x = map(int, np.unravel_index(distances.argmax(), distances.shape))
    return {("points", "not_points")[is_negative]: [[columns.start + x - 1, rows.start + y - 1]]}
