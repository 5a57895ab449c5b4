"""The detector, mask model and embedder, loaded on first use and prepared for a device."""

import logging
from functools import cached_property
from typing import Any

import torch

from hvx.errors import HvxError
from hvx.models import faces, weights
from hvx.models.colors import compute_color_signatures
from hvx.models.detector import DetectorParts, TransformersDetector
from hvx.models.protocols import BOTTOM_RIGHT, TOP_LEFT, Detector, Embedder, FaceDetector, MaskModel
from hvx.models.sam import CropSam
from hvx.models.sam.parts import SamParts
from hvx.runtime import engine
from hvx.runtime.hardware import choose_device, choose_network_dtype
from hvx.runtime.int8 import load_calibration_images, quantize_modules
from hvx.settings.pipeline import KeyFrameSettings, Settings

log = logging.getLogger(__name__)


class Networks:
    """A network is None if the settings name no model for it. Assign to replace one."""

    def __init__(self, settings: Settings, device: str = "auto") -> None:
        self.settings = settings
        self.embedder: Embedder = compute_color_signatures
        self.device = choose_device(device)
        if self.device == torch.device("cuda"):
            # The current GPU is thread-local, so pin its index.
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._dtype = choose_network_dtype(self.device)

    @cached_property
    def detector(self) -> Detector | None:
        if (name := self.settings.detector.model) is None:
            return None
        if self.uses_int8 and weights.read_model_type(name) == "detr":
            directory, axes = weights.locate_model(name), {"network": (0, (2, 3))}
            parts = engine.Engine(lambda: _load_int8_detector(name), directory, (), axes)
            return TransformersDetector(parts)
        model = DetectorParts.load_pretrained(name)
        return TransformersDetector(model.to(self.device, self._dtype))

    @cached_property
    def mask_model(self) -> MaskModel | None:
        config = self.settings.keyframes
        if (name := config.model) is None:
            return None
        if self.uses_int8:
            directory, options = weights.locate_model(name), (config.size, config.memories)
            axes = {"decoder": (3, (1,))}
            parts = engine.Engine(lambda: _load_int8_sam(name, config), directory, options, axes)
            return CropSam(parts, config.size, config.bias)
        model = SamParts.load_pretrained(name, config.size, config.memories)
        return CropSam(model.to(self.device, self._dtype), config.size, config.bias)

    @cached_property
    def face_detector(self) -> FaceDetector | None:
        """None if its weights cannot be downloaded. Only redaction uses it."""
        try:
            directory = faces.fetch_face_weights().parent
        except HvxError as error:
            log.warning(
                "%s; detecting people on tiles of every frame instead, which is slower", error
            )
            return None
        if engine.is_available(self.device):
            axes = {"network": (0, (2, 3))}
            return faces.YuNetDetector(engine.Engine(faces.FaceDetectorParts, directory, (), axes))
        return faces.YuNetDetector(faces.FaceDetectorParts().to(self.device))

    def has_cached_face_weights(self) -> bool:
        return faces.get_face_weights_path().is_file()

    @property
    def uses_int8(self) -> bool:
        return self.settings.int8 and engine.is_available(self.device)

    def describe_runtime(self) -> dict[str, Any]:
        """Return the device, and the engine, precision and weights of each loaded network."""
        models = {
            "detector": self.settings.detector.model,
            "mask_model": self.settings.keyframes.model,
        }
        float_precision = str(self._dtype).removeprefix("torch.")
        networks = {}
        for name, model in models.items():
            if model and (parts := getattr(vars(self).get(name), "parts", None)) is not None:
                is_int8 = isinstance(parts, engine.Engine)
                networks[name] = {
                    "model": model,
                    "revision": weights.get_revision(model),
                    "engine": "openvino" if is_int8 else "torch",
                    "precision": "int8" if is_int8 else float_precision,
                }
        is_cuda = self.device.type == "cuda"
        device = torch.cuda.get_device_name(self.device) if is_cuda else self.device.type
        return {"device": device, "networks": networks}


def _load_int8_detector(name: str) -> DetectorParts:
    parts = DetectorParts.load_pretrained(name)
    network: Any = parts.network
    # Quantizing its transformer too would save 10% of the time, and cost 3 points of AP.
    images = load_calibration_images((320, 480))
    quantize_modules([network.model.backbone], lambda: list(map(network, images)))
    return parts


def _load_int8_sam(name: str, settings: KeyFrameSettings) -> SamParts:
    parts = SamParts.load_pretrained(name, settings.size, settings.memories)
    sam, box = CropSam(parts, settings.size), torch.tensor([[[0.1, 0.1], [0.7, 0.9]]])
    labels = torch.tensor([[TOP_LEFT, BOTTOM_RIGHT]])

    def run_calibration() -> None:
        for image in load_calibration_images(settings.size):
            memory = sam.segment_from_points(image, box, labels).memory
            sam.segment_from_memories(image.flip(3), torch.stack([memory] * settings.memories, 1))

    # The decoder stays in float32: it is small, and determines the mask's boundary.
    quantize_modules([parts.encoder, parts.memory_reader, parts.memory_writer], run_calibration)
    return parts
