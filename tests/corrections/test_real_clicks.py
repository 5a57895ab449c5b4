"""Clicks with the real SAM 2.1, on a man in the sample video."""

from itertools import islice
from unittest.mock import patch

import av
import numpy as np
import pytest
import torch

from benchmarks.runs import make_pipeline, run_pipeline
from hvx.config import load_config
from hvx.corrections import apply_corrections, read_validated_prompts
from hvx.corrections.mask_corrector import MaskCorrector
from hvx.corrections.mask_geometry import compute_mask_iou, get_mask_box
from hvx.errors import HvxError
from hvx.models import weights
from hvx.results.volumes import Volumes
from hvx.sample import sample_video


@pytest.fixture(scope="module")
def scene():
    """The pipeline, three frames, and the model-labelled masks of the man in them."""
    pipeline = make_pipeline("balanced", "cpu")
    try:
        weights.fetch_models(pipeline.settings)
        path = sample_video()
    except HvxError as error:
        pytest.skip(str(error))
    with av.open(path) as container:
        images = [
            frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), 30, 33)
        ]
    frames = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return pipeline, frames, run_pipeline(pipeline, frames).labels.numpy() > 0


def get_upper_half(mask):
    """Return the upper half of `mask`, and an (x, y) point inside its lower half."""
    _, top, _, bottom = get_mask_box(mask).astype(int)
    half, row = mask.copy(), (top + 3 * bottom) // 4
    half[(top + bottom) // 2 :] = False
    columns = np.flatnonzero(mask[row])
    return half, [int(columns[len(columns) // 3]), int(row)]


def apply_click(volumes, pipeline, frames, entry):
    corrector = MaskCorrector(pipeline, lambda n: iter(frames[n:]), load_config().corrections)
    apply_corrections(volumes.store, [entry], lambda: corrector)
    return Volumes(volumes.store)


def test_repeated_clicks_reuse_encoded_crop(scene):
    pipeline, frames, masks = scene
    volumes = Volumes.from_labels(masks)
    corrector = MaskCorrector(pipeline, lambda n: iter(frames[n:]), load_config().corrections)
    corrector.prefetch_features(volumes, 1, 1)
    marks = [
        {"frame": 1, "id": 1, key: [get_upper_half(masks[1])[1]]}
        for key in ("not_points", "points")
    ]
    model = pipeline.mask_model
    with patch.object(model, "_encode_crops", wraps=model._encode_crops) as encode:
        corrector.apply_marks(volumes, read_validated_prompts(marks, volumes.store).entries)
    encode.assert_not_called()


def test_positive_click_restores_lower_half_on_every_frame(scene):
    pipeline, frames, masks = scene
    halves, points = zip(*map(get_upper_half, masks), strict=True)
    entry = {"frame": 1, "id": 1, "points": [points[1]]}
    corrected = (
        apply_click(Volumes.from_labels(np.stack(halves)), pipeline, frames, entry).masks(1).numpy()
    )
    assert corrected[np.stack(halves)].mean() > 0.98
    assert min(map(compute_mask_iou, corrected, masks)) > 0.8


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("point", [[310, 40], [250, 150]], ids=["head", "jacket"])
def test_negative_click_propagates_to_adjacent_frames(scene, int8, point):
    pipeline, frames, masks = scene
    pipeline = pipeline if int8 else make_pipeline("balanced", "cpu", {"int8": False})
    entry = {"frame": 2, "id": 1, "not_points": [point]}
    corrected = apply_click(Volumes.from_labels(masks), pipeline, frames, entry).masks(1).numpy()
    removed = (masks & ~corrected).sum((1, 2))
    assert removed[2] > 0.1 * masks[2].sum()
    assert removed.min() > 0.4 * removed[2]
