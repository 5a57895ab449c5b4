"""Fake networks, for scenes in which each person is one flat color on gray."""

import torch
import torch.nn.functional as F

from hvx.config import load_config
from hvx.models.protocols import INSIDE, TOP_LEFT, MaskCandidates, Proposals, Segments
from hvx.ops import mask_boxes
from hvx.pipeline import Pipeline

_LEVELS = torch.tensor([30, 95, 160, 230])
_CUBE = torch.cartesian_prod(_LEVELS, _LEVELS, _LEVELS)
_PRIMARIES = torch.tensor([[230, 30, 30], [30, 30, 230], [30, 230, 30], [230, 230, 30]])
_OTHERS = _CUBE[
    (_CUBE.amax(1) - _CUBE.amin(1) > 100) & (_CUBE[:, None] != _PRIMARIES).any(2).all(1)
]
# Entry 0 is the background, and entry n is person n.
PALETTE = torch.cat([torch.tensor([[90, 90, 90]]), _PRIMARIES, _OTHERS]).byte()


def _match_colors(images, colors, tolerance=0.2):
    is_saturated = (colors.amax(-1) - colors.amin(-1) > 0.3)[..., None, None]
    return ((images - colors[..., None, None]).abs().amax(-3) < tolerance) & is_saturated


class ColorMaskModel:
    """A fake `MaskModel`, whose memory of a person is their color."""

    def __init__(self):
        self.call_count = 0

    def segment_from_points(self, crops, points, labels, prior=None):
        clicked, rows = labels == INSIDE, torch.arange(len(crops), device=crops.device)
        first = points[rows, clicked.int().argmax(1)]
        x, y = torch.where(clicked.any(1, keepdim=True), first, points[:, :2].mean(1)).unbind(1)
        return self._segment_color(
            crops, crops[rows, :, (y * crops.shape[2]).long(), (x * crops.shape[3]).long()]
        )

    def segment_from_memories(self, crops, memories):
        return self._segment_color(crops, memories[:, 0, 0])

    def predict_candidates(self, crops, points, labels, logits=None):
        if logits is not None:
            segments = self._segment_color(crops, self.encode_masks(crops, logits).memory[:, 0])
        elif labels[0, 0] == TOP_LEFT:
            segments = self.segment_from_points(crops, points[:, :2], labels[:, :2])
        else:
            segments = self.segment_from_points(crops, points, labels)
        return MaskCandidates(segments.logits[:, None], segments.confidence[:, None])

    def encode_masks(self, crops, logits):
        color = F.avg_pool2d(crops, 4)[0][:, logits[0] > 0].median(1).values
        return self._segment_color(crops, color[None])._replace(logits=logits)

    def _segment_color(self, crops, color):
        self.call_count += 1
        logits = 16 * F.avg_pool2d(_match_colors(crops, color).float(), 4) - 8
        confidence = crops.new_full((len(crops),), 0.9)
        appearance = F.normalize(color - 0.5, dim=-1)
        return Segments(logits, confidence, color[:, None], appearance)


class ColorDetector:
    """Detects the first `people` palette colors that cover `min_area_fraction` of the image."""

    static = False

    def __init__(self, people=4, min_area_fraction=0.002, get_score=lambda call: 1, tolerance=0.2):
        """`get_score` maps the call count to the score of that call's detections."""
        self.call_count, self.colors = 0, PALETTE[1 : people + 1] / 255
        self.min_area_fraction = min_area_fraction
        self.get_score, self.tolerance = get_score, tolerance

    def get_input_size(self, width, height, pixels):
        scale = (pixels / (width * height)) ** 0.5
        return tuple(max(round(side * scale / 32), 1) * 32 for side in (height, width))

    def __call__(self, images):
        self.call_count += 1
        masks = _match_colors(images[:, None], self.colors.to(images.device), self.tolerance)
        boxes = mask_boxes(masks) / images.new_tensor([images.shape[3], images.shape[2]] * 2)
        is_detected = masks.float().mean((2, 3)) > self.min_area_fraction
        scores = is_detected.float() * self.get_score(self.call_count)
        return Proposals(boxes, scores, masks[..., :0, :0].float())


def create_color_pipeline(preset="balanced", device="cpu", detector=None, **overrides):
    overrides = {
        "detector.size": 96,
        "detector.turns": False,
        "keyframes.size": [192, 128],
        "keyframes.margin": 0.15,
        "propagate.size": [64, 48],
        **overrides,
    }
    pipeline = Pipeline(load_config(preset, overrides).settings, device)
    pipeline.detector = detector or ColorDetector()
    pipeline.face_detector = lambda frames: [torch.zeros(0, 5) for _ in frames]
    if preset != "paper":
        pipeline.mask_model = ColorMaskModel()
    return pipeline
