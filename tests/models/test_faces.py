"""The face detector with its real weights, against kornia's own decoding."""

import pytest
import torch
import torch.nn.functional as F
from kornia.contrib import FaceDetector
from skimage import data
from torchvision.ops import box_iou

from hvx.config import load_config
from hvx.errors import HvxError
from hvx.models.faces import fetch_face_weights
from hvx.runtime.networks import Networks

ASTRONAUT = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None]


@pytest.fixture(scope="module")
def detect_faces():
    try:
        fetch_face_weights()
    except HvxError as error:
        pytest.skip(str(error))
    networks = Networks(load_config().settings)

    @torch.inference_mode()
    def detect(frames):
        [faces] = networks.face_detector(frames.to(networks.device))
        return faces[faces[:, 4] > 0.9, :4].cpu()

    return detect


@pytest.mark.parametrize("side", [90, 256, 515])
def test_box_matches_kornia(detect_faces, side):
    image = F.interpolate(ASTRONAUT, (side, side), mode="bilinear", antialias=True)
    with torch.inference_mode():
        [expected] = FaceDetector()(image.float())
    assert box_iou(detect_faces(image), expected[:1, :4]).item() > 0.75


def test_face_that_fills_a_large_frame_is_detected(detect_faces):
    image = F.interpolate(ASTRONAUT[..., 30:200, 140:310], (1080, 1080), mode="bilinear")
    [(left, top, right, bottom)] = detect_faces(image).tolist()
    assert left < 350 and top < 400 and right > 750 and bottom > 800


def test_tiny_frame_has_no_face(detect_faces):
    assert not len(detect_faces(torch.zeros(1, 3, 2, 3, dtype=torch.uint8)))
