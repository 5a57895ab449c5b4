"""Box overlaps, against torchvision's, which hvx avoids for its import time."""

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from hvx.boxes import compute_ious, find_mask_box
from hvx.models.mask_selection import score_box_fit
from hvx.ops import mask_boxes


def test_box_ious_match_torchvision():
    generator = torch.Generator().manual_seed(0)
    # On a coarse grid, some boxes are empty and some only touch.
    boxes = torch.randint(9, (40, 2, 2), generator=generator).sort(1).values.flatten(1) / 8
    expected = box_iou(boxes, boxes[:30]).nan_to_num()
    actual = compute_ious(boxes.numpy(), boxes[:30].numpy())
    assert torch.allclose(torch.tensor(actual).float(), expected)
    logits = torch.rand(40, 3, 8, 8, generator=generator) - 0.96
    expected = box_iou(mask_boxes(logits > 0) / 8, boxes[:, None])[..., 0].nan_to_num()
    assert torch.allclose(score_box_fit(logits, boxes), expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_mask_box_has_exclusive_ends_and_is_none_if_empty(dtype):
    mask = np.zeros((6, 9), dtype)
    assert find_mask_box(mask) is None
    assert find_mask_box(mask[:0]) is None
    mask[1, 8] = mask[3, 2] = 7
    assert find_mask_box(mask) == (2, 1, 9, 4)
