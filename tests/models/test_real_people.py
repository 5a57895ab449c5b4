"""The real networks on several people and on a close-up, from scikit-image's two photographs."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from skimage import data
from synthetic_scenes import DEVICES

from benchmarks.runs import make_pipeline, run_pipeline
from hvx.errors import HvxError
from hvx.models import weights
from hvx.models.detector import DetectorParts, TransformersDetector

# Pixel positions in the images, as rows and columns.
ASTRONAUT = {"face": (120, 225), "hair": (40, 225), "suit": (330, 110)}
BACKGROUND = {"flag": (60, 40), "wall": (60, 330)}


@pytest.fixture(scope="module")
def pipeline():
    pipeline = make_pipeline("balanced", DEVICES[-1], {"detector.turns": False})
    try:
        weights.fetch_models(pipeline.settings)
    except HvxError as error:
        pytest.skip(str(error))
    return pipeline


@pytest.fixture(scope="module")
def images():
    astronaut = torch.from_numpy(data.astronaut()).permute(2, 0, 1)
    return astronaut, torch.from_numpy(data.camera()).expand(3, -1, -1)


def test_close_up_mask_covers_person_and_excludes_background(pipeline, images):
    (labels,) = run_pipeline(pipeline, images[0][None, :, :350, 20:370]).labels
    actual = {name: int(labels[y, x - 20]) for name, (y, x) in (ASTRONAUT | BACKGROUND).items()}
    assert actual == dict.fromkeys(ASTRONAUT, 1) | dict.fromkeys(BACKGROUND, 0)


def test_mask_excludes_background_under_arm(pipeline, images):
    (labels,) = run_pipeline(pipeline, torch.cat(images, 2)[None, :, :, :840]).labels
    assert labels[300, 512 + 100] and not labels[420, 512 + 220]


def test_ids_persist_through_pan_and_cut_that_swaps_positions(pipeline, images):
    def create_shot(left, right):
        panorama = torch.cat([left, right], 2)
        return torch.stack([panorama[:, :, 6 * t : 6 * t + 960] for t in range(6)])

    astronaut, cameraman = images
    # The second shot is also mirrored, so that no translation aligns it with the first.
    frames = torch.cat(
        [create_shot(astronaut, cameraman), create_shot(cameraman.flip(2), astronaut.flip(2))]
    )
    result = run_pipeline(pipeline, F.interpolate(frames, scale_factor=0.5, mode="nearest-exact"))
    assert result.volumes.shots == [0, 6]

    def get_ids(row, first, second):
        columns = [x - 6 * t for x in (first, second) for t in range(6)]
        return {int(result.labels[t, row // 2, x // 2]) for t, x in enumerate(columns)}

    astronaut_ids, cameraman_ids = get_ids(330, 110, 1023 - 110), get_ids(300, 512 + 100, 511 - 100)
    assert len(astronaut_ids) == len(cameraman_ids) == 1
    assert sorted(astronaut_ids | cameraman_ids) == result.volumes.ids


def test_detector_with_fixed_size_and_no_background_class_is_supported():
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    backbone = RTDetrResNetConfig(
        hidden_sizes=[8, 8, 8, 8], depths=[1] * 4, embedding_size=8, out_indices=[2, 3, 4]
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[8] * 3,
        decoder_layers=1,
        num_queries=5,
        id2label={0: "cat", 1: "Person"},
    )
    model = RTDetrForObjectDetection(config).eval()
    processor = SimpleNamespace(size={"height": 64, "width": 96}, do_normalize=False)
    detector = TransformersDetector(DetectorParts(model, processor))
    assert detector.get_input_size(1920, 1080, 1e6) == (64, 96)
    images = torch.rand(2, 3, 64, 96)
    with torch.inference_mode():
        proposals, probabilities = detector(images), model(images).logits[..., 1].sigmoid()
    assert proposals.masks.shape == (2, 5, 0, 0)
    assert torch.equal(proposals.scores > 0.9, probabilities > 0.5)
    assert torch.equal(proposals.scores.argsort(), probabilities.argsort())


def test_incomplete_cache_triggers_download(tmp_path, monkeypatch):
    def find_cached_file(_, file, revision):
        return None if file == "preprocessor_config.json" else f"/old/{file}"

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", find_cached_file)
    monkeypatch.setattr(weights, "download_model", lambda *_: tmp_path)
    assert weights.locate_model("some/model") == tmp_path


def test_detector_accepts_size_not_divisible_by_stride(pipeline, images):
    with torch.inference_mode():
        proposals = pipeline.detector(images[0][None, :, :200, :300].to(pipeline.device) / 255)
    assert proposals.masks.shape == (1, 100, 7, 10)
