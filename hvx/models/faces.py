"""Face boxes from kornia's YuNet. It detects faces, and does not recognize them."""

import contextlib
import io
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvx.errors import HvxError, get_first_line

# YuNet's anchors: for each stride, their sides in pixels.
_ANCHOR_SIDES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_CENTER_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2
_MAX_STRIDE = max(_ANCHOR_SIDES)
# Larger frames are downscaled to this area, so a face in 4K must be 20 pixels tall, and not 10.
_MAX_PIXELS = 1920 * 1080
# Faces larger than the largest anchor are detected on a second image with this short side.
_COARSE_SIDE = 192
_MIN_SCORE, _NMS_IOU = 0.3, 0.3


class YuNetDetector:
    """A `FaceDetector` backed by `FaceDetectorParts`, or by an engine's copy of them."""

    def __init__(self, parts: Any) -> None:
        self.parts = parts

    def __call__(self, frames: Tensor) -> list[Tensor]:
        from kornia.geometry.bbox import nms

        height, width = frames.shape[2:]
        scales = [min((_MAX_PIXELS / (height * width)) ** 0.5, 1)]
        if min(height, width) > 1.5 * _COARSE_SIDE:
            scales.append(_COARSE_SIDE / min(height, width))
        proposals = torch.cat([self._propose_faces(frames, scale) for scale in scales], 1)
        faces = [rows[rows[:, 4] >= _MIN_SCORE].cpu() for rows in proposals]
        return [rows[nms(rows[:, :4], rows[:, 4], _NMS_IOU)] for rows in faces]

    def _propose_faces(self, frames: Tensor, scale: float) -> Tensor:
        """Return (B, N, 5) boxes in frame pixels and scores, one for each anchor."""
        height, width = (max(round(side * scale), 1) for side in frames.shape[2:])
        if scale < 1:
            frames = frames if frames.is_cpu else frames.float()
            frames = F.interpolate(frames, (height, width), mode="bilinear", antialias=True)
        # The network drops the pixels past a multiple of each stride, and needs two cells a side.
        right, bottom = (max(-n % _MAX_STRIDE, 2 * _MAX_STRIDE - n) for n in (width, height))
        images = F.pad(frames, (0, right, 0, bottom)).float()
        offsets, scores = self.parts.network(images)
        centers, sides = _create_anchors(*images.shape[2:], images.device)
        centers = centers + offsets[..., :2] * _CENTER_VARIANCE * sides
        radii = sides * (offsets[..., 2:] * _SIZE_VARIANCE).exp() / 2
        boxes = torch.cat([centers - radii, centers + radii], -1) / scale
        return torch.cat([boxes, scores[..., None]], -1)


class FaceDetectorParts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = _Network()


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.yunet = _load_yunet()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return each anchor's box offsets and score, for RGB images from 0 to 255."""
        output = self.yunet(images.flip(1))
        scores = output["conf"][..., 1] * output["iou"][..., 0].clamp(0, 1)
        return output["loc"][..., :4], scores.sqrt()


def get_face_weights_path() -> Path:
    """Return the path at which kornia caches YuNet's weights."""
    return Path(torch.hub.get_dir(), "checkpoints", "yunet_final.pth")


def fetch_face_weights() -> Path:
    """Return the path of YuNet's weights, after downloading them if they are not cached."""
    if not get_face_weights_path().is_file():
        _load_yunet()
    return get_face_weights_path()


def _load_yunet() -> nn.Module:
    from kornia.models.yunet import YuNet

    try:
        # kornia reports each download attempt, and initializes the weights randomly first.
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices=[]),
        ):
            return YuNet("test", pretrained=True).requires_grad_(False)
    except (OSError, RuntimeError) as error:
        cause = get_first_line(error.__cause__ or error)
        raise HvxError(f"cannot get the face detector's weights ({cause})") from error


@lru_cache(4)
def _create_anchors(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the anchors' (N, 2) centers and (N, 1) sides, in the order of YuNet's outputs."""
    levels = []
    for stride, sides in _ANCHOR_SIDES.items():
        y, x = (torch.arange(stride / 2, length, stride) for length in (height, width))
        levels.append(torch.cartesian_prod(y, x, torch.tensor(sides).float()))
    anchors = torch.cat(levels).to(device)
    return anchors[:, [1, 0]], anchors[:, 2:]
