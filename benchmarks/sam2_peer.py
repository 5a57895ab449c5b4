"""The SAM 2.1 peer: DETR boxes on the first frame with a person, then transformers' tracker.

It shares only weight loading and the dtype with hvx, so tuning hvx cannot affect it.
"""

import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torchvision.ops import box_iou, masks_to_boxes
from transformers import (
    AutoImageProcessor,
    AutoModelForObjectDetection,
    Sam2VideoModel,
    Sam2VideoProcessor,
)

from hvx.models.weights import load_model, locate_model
from hvx.runtime.hardware import choose_device, choose_network_dtype

DETECTOR = "facebook/detr-resnet-50"
TRACKER = "facebook/sam2.1-hiera-tiny"
MIN_SCORE = 0.7
FRAMES_TO_FILL_MEMORY = 7
TIMED_FRAMES = 12


class Sam2Peer:
    """SAM 2.1-tiny at its native 1024 px, on full frames."""

    def __init__(self, device_name: str) -> None:
        self.device = device = choose_device(device_name)
        self.dtype = dtype = choose_network_dtype(device)
        self.detector_processor = AutoImageProcessor.from_pretrained(locate_model(DETECTOR))
        self.detector = load_model(AutoModelForObjectDetection, DETECTOR).to(device)
        self.processor = Sam2VideoProcessor.from_pretrained(locate_model(TRACKER))
        self.tracker = Sam2VideoModel.from_pretrained(locate_model(TRACKER), dtype=dtype).to(device)

    @torch.inference_mode()
    def detect_initial_boxes(self, frames: Tensor) -> tuple[int, Tensor]:
        """Return the index of the first frame with a detection, and its (N, 4) person boxes."""
        person = self.detector.config.label2id["person"]
        for index, frame in enumerate(frames):
            inputs = self.detector_processor(images=frame, return_tensors="pt").to(self.device)
            (detections,) = self.detector_processor.post_process_object_detection(
                self.detector(**inputs), MIN_SCORE, [frame.shape[-2:]]
            )
            if len(boxes := detections["boxes"][detections["labels"] == person]):
                return index, boxes.cpu()
        return len(frames), torch.zeros(0, 4)

    @torch.inference_mode()
    def track_boxes(self, frames: Tensor, boxes: Tensor) -> Iterator[Tensor]:
        """Yield an (H, W) label map for each frame, prompted with `boxes` on the first."""
        size = list(frames.shape[-2:])
        session = self.processor.init_video_session(inference_device=self.device, dtype=self.dtype)
        self.processor.add_inputs_to_inference_session(
            session,
            frame_idx=0,
            obj_ids=list(range(1, len(boxes) + 1)),
            input_boxes=[boxes.tolist()],
            original_size=size,
        )
        for frame in frames:
            pixels = self.processor(images=frame, device=self.device, return_tensors="pt")
            output = self.tracker(session, frame=pixels.pixel_values[0].to(self.dtype))
            (logits,) = self.processor.post_process_masks(
                [output.pred_masks.float()], original_sizes=[size], binarize=False
            )
            max_logits, indices = logits[:, 0].max(0)
            yield torch.where(max_logits > 0, indices + 1, 0).to(torch.uint8).cpu()

    def segment_frames(self, frames: Tensor, truth: Tensor) -> Tensor:
        """Return (T, H, W) labels, tracking only the boxes that overlap labelled people.

        Other boxes cannot increase the score, and each costs seconds per frame.
        """
        start, boxes = self.detect_initial_boxes(frames)
        labels = torch.zeros_like(truth)
        people = [p for p in truth[start].unique().tolist() if p not in (0, 255)]
        ious = box_iou(masks_to_boxes(torch.stack([truth[start] == p for p in people])), boxes)
        selected = boxes[ious.argmax(1).unique()]
        labels[start:] = torch.stack(list(self.track_boxes(frames[start:], selected)))
        return labels

    def time_tracking(self, frames: Tensor, boxes: Tensor) -> float:
        """Return the tracker's seconds per frame, after its memory bank is full."""
        timestamps = [time.perf_counter() for _ in self.track_boxes(frames[:TIMED_FRAMES], boxes)]
        timestamps = timestamps[FRAMES_TO_FILL_MEMORY - 1 :]
        return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)
