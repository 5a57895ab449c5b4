"""Person detection with any transformers object detector."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from hvx.errors import HvxError
from hvx.models import weights
from hvx.models.detr import Detr, compute_coarse_masks
from hvx.models.protocols import ObjectProposals, Proposals

_STRIDE = 32
# The COCO classes that a person holds or wears.
_HELD_CLASSES = (
    *("backpack", "handbag", "suitcase", "umbrella", "tie", "cell phone", "remote", "book"),
    *("bottle", "wine glass", "cup", "fork", "knife", "spoon", "scissors", "toothbrush"),
    *("banana", "apple", "sandwich", "hot dog", "donut", "hair drier", "teddy bear"),
    *("tennis racket", "baseball bat", "baseball glove", "frisbee", "sports ball", "skateboard"),
)


class TransformersDetector:
    """A `Detector` backed by `DetectorParts`, or by an `Engine` that proxies them."""

    def __init__(self, parts: Any) -> None:
        self.parts, self.static = parts, bool(parts.is_detr)
        self._fixed_size = tuple(parts.fixed_size.tolist())

    def get_input_size(self, width: int, height: int, pixels: float) -> tuple[int, int]:
        scale = math.sqrt(pixels / (width * height)) / _STRIDE
        rows, columns = (max(round(side * scale), 1) * _STRIDE for side in (height, width))
        return self._fixed_size if all(self._fixed_size) else (rows, columns)

    def __call__(self, images: Tensor) -> Proposals:
        return Proposals(*self.detect_with_objects(images)[:3])

    def detect_with_objects(self, images: Tensor) -> ObjectProposals:
        center_boxes, scores, object_scores, *mask_inputs = self.parts.network(images)
        center, size = center_boxes.chunk(2, -1)
        boxes = torch.cat([center - size / 2, center + size / 2], -1).clamp(0, 1)
        grid = (math.ceil(images.shape[2] / _STRIDE), math.ceil(images.shape[3] / _STRIDE))
        empty = boxes[..., :0, None][..., :0]
        masks = compute_coarse_masks(boxes, grid, *mask_inputs) if mask_inputs else empty
        return ObjectProposals(boxes, scores, masks, object_scores)


class DetectorParts(nn.Module):
    """A DETR-like network, and its fixed input size (zeros if any size is accepted)."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.network = _Network(model, processor)
        self.is_detr = nn.Buffer(torch.tensor(isinstance(self.network.model, Detr)))
        # Networks trained at one size, such as RT-DETR, fail at any other.
        size = [processor.size.get(side) or 0 for side in ("height", "width")]
        self.fixed_size = nn.Buffer(torch.tensor(size))

    @classmethod
    def load_pretrained(cls, name: str) -> Self:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        model = weights.load_model(AutoModelForObjectDetection, name)
        return cls(model, weights.read_pretrained(AutoImageProcessor, name))


class _Network(nn.Module):
    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        names = {name.lower(): int(index) for index, name in model.config.id2label.items()}
        if "person" not in names:
            raise HvxError("detector.model has no class named 'person': choose a model with one")
        self.person_index, self.class_count = names["person"], len(model.config.id2label)
        is_held = torch.zeros(self.class_count)
        is_held[[names[name] for name in _HELD_CLASSES if name in names]] = 1
        self.is_held = nn.Buffer(is_held)
        _fold_batch_norms(model)
        model.to(memory_format=torch.channels_last)
        self.model = Detr(model) if model.config.model_type == "detr" else model
        moments = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        self.mean, self.std = (nn.Buffer(torch.tensor(v).reshape(-1, 1, 1)) for v in moments)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return each box's center and size, its scores, and `compute_coarse_masks`'s inputs."""
        pixels = (images - self.mean) / self.std
        dtype = next(self.model.parameters()).dtype
        output = self.model(pixels.to(dtype, memory_format=torch.channels_last))
        is_detr = isinstance(self.model, Detr)
        boxes, logits, *mask_inputs = output if is_detr else (output.pred_boxes, output.logits)
        return boxes.float(), *self._compute_scores(logits.float()), *mask_inputs

    def _compute_scores(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's score as a person, and as any of `_HELD_CLASSES`."""
        if logits.shape[-1] > self.class_count:
            scores = F.softmax(logits, -1)[..., : self.class_count]
            return scores[..., self.person_index], (scores * self.is_held).sum(-1)
        # A model with no background class was trained with a focal loss, and scores much lower.
        # This maps its usual thresholds, 0.3 and 0.5, to about DETR's, 0.6 and 0.9.
        scores = (2 * logits + math.log(9)).sigmoid()
        return scores[..., self.person_index], (scores * self.is_held).amax(-1)


def _fold_batch_norms(model: nn.Module) -> None:
    """Fold each frozen batch norm into the convolution just before it."""
    for parent in list(model.modules()):
        previous: Any = None
        child: Any
        for name, child in list(parent.named_children()):
            if type(child).__name__.endswith("FrozenBatchNorm2d") and type(previous) is nn.Conv2d:
                norm = child.running_mean, child.running_var, 1e-5, child.weight, child.bias
                fused = fuse_conv_bn_weights(previous.weight, previous.bias, *norm)
                previous.weight, previous.bias = fused
                setattr(parent, name, nn.Identity())
            previous = child
