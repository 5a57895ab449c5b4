"""Scan a finished result's source for faces and people, independently of its tracks.

Faces are detected on every frame. People are detected at a fixed interval, at both ends of each
shot, and on each frame with change that neither the masks nor the camera's motion explains. The
same passes detect the objects that people hold or wear.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import binary_opening, maximum_filter, minimum_filter

from hvx.boxes import Boxes, denormalize_boxes
from hvx.models.protocols import FaceDetector, ObjectDetector, Proposals
from hvx.results.evidence import Detections, FrameEvidence
from hvx.results.volumes import Volumes
from hvx.runtime.batcher import Batcher, use_inference_mode
from hvx.runtime.chunks import Chunk
from hvx.runtime.tasks import Task, submit_request
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import DetectorSettings
from hvx.tracking.detection import Look

_MAX_DETECTION_INTERVAL_SECONDS = 0.5
# The detector's input height on a frame with change. It costs under half of the default.
_CHANGE_DETECTOR_SIZE = 288
_MIN_COLOR_CHANGE = 0.1
# Change triggers the detector if its area in thumbnail pixels exceeds this many, plus this factor
# times the area that recent passes attributed to nobody, such as water or parallax.
_MIN_CHANGED_PIXELS, _BACKGROUND_FACTOR, _BACKGROUND_PASS_COUNT = 12, 2, 5
_CUDA_FACE_BATCH_PIXELS = 16_000_000
_MIN_OBJECT_SCORE = 0.5


class EvidenceScanner:
    """Without `face_detector`, it runs the person detector on 2×2 tiles of every frame."""

    def __init__(
        self,
        volumes: Volumes,
        batcher: Batcher,
        settings: DetectorSettings,
        face_detector: FaceDetector | None,
    ) -> None:
        self._volumes, self._batcher, self._face_detector = volumes, batcher, face_detector
        self._settings = replace(settings, zoom=None, tiles=1 if face_detector else 2)
        self._interval = max(round(_MAX_DETECTION_INTERVAL_SECONDS * volumes.fps), 1)
        self._shot_ends = {n - offset for n in (*volumes.shots, volumes.stop) for offset in (0, 1)}

    def scan_chunk(self, chunk: Chunk) -> Iterator[FrameEvidence]:
        """The result depends on `chunk` alone, so a resumed scan equals an uninterrupted one."""
        thumbnails = Thumbnails(chunk)
        background_areas = deque([0] * _BACKGROUND_PASS_COUNT, _BACKGROUND_PASS_COUNT)
        for frame, faces in enumerate(self._detect_faces(chunk), chunk.start):
            change = self._find_unexplained_change(thumbnails, frame)
            threshold = _MIN_CHANGED_PIXELS + _BACKGROUND_FACTOR * median(background_areas)
            if faces is None or frame % self._interval == 0 or frame in self._shot_ends:
                settings = self._settings
            elif change.sum() > threshold:
                settings = replace(self._settings, size=_CHANGE_DETECTOR_SIZE)
            else:
                yield FrameEvidence(frame, faces, None)
                continue
            task, objects = Look(chunk, frame, settings).whole(), None
            if faces is not None and isinstance(self._batcher.networks.detector, ObjectDetector):
                detections, objects = self._batcher.run_task(_add_object_detection(task))
            else:
                detections = self._batcher.run_task(task)
            rows = [(*d.box, d.score) for d in detections if d.score >= settings.likely]
            people = np.array(rows, np.float32).reshape(-1, 5)
            _clear_boxes(change, thumbnails, people[:, :4])
            background_areas.append(int(change.sum()))
            yield FrameEvidence(frame, faces, people, objects)

    def _detect_faces(self, chunk: Chunk) -> Iterator[Detections | None]:
        frames = [chunk[frame] for frame in range(chunk.start, chunk.stop)]
        if self._face_detector is None:
            yield from [None] * len(frames)
            return
        batch_size = max(frames[0].is_cuda * _CUDA_FACE_BATCH_PIXELS // frames[0][0].numel(), 1)
        for start in range(0, len(frames), batch_size):
            with use_inference_mode(frames[0].device):
                batch = self._face_detector(torch.stack(frames[start : start + batch_size]))
            yield from (faces.cpu().numpy() for faces in batch)

    def _find_unexplained_change(self, thumbnails: Thumbnails, frame: int) -> NDArray[np.bool_]:
        if frame in self._volumes.shots:
            return np.zeros(thumbnails.shape, bool)
        change = find_change(thumbnails[frame - 1], thumbnails[frame])
        for number in (frame - 1, frame):
            boxes = self._volumes.store.get_patch_boxes(number)
            _clear_boxes(change, thumbnails, np.array(boxes, float).reshape(-1, 4))
        return change


def _add_object_detection[T](task: Task[T]) -> Task[tuple[T, Detections]]:
    """Return the result of a task of `detect` requests, and the objects in the same passes."""
    objects: list[list[float]] = []
    while True:
        try:
            requests = next(task)
        except StopIteration as stop:
            return stop.value, np.array(objects, np.float32).reshape(-1, 5)
        for request in requests:
            output = yield from submit_request(replace(request, method="detect_with_objects"))
            request.result, scores = Proposals(*output[:3]), output.object_scores.numpy()
            rows = np.c_[denormalize_boxes(output.boxes.numpy(), request.roi), scores]
            objects += rows[scores >= _MIN_OBJECT_SCORE].tolist()


def find_change(previous: NDArray[np.float32], current: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return the pixels of a (3, H, W) image that a shift of `previous` does not explain.

    A pixel is explained if its color lies within the range of its 3×3 neighborhood in `previous`,
    unshifted or shifted by phase correlation, whichever explains more.
    """
    shape = current.shape[1:]
    first, second = (np.fft.rfft2(image.mean(0)) for image in (previous, current))
    spectrum = second * first.conj()
    correlation = np.fft.irfft2(spectrum / (abs(spectrum) + 1e-6), shape)
    shift = np.unravel_index(correlation.argmax(), shape)
    low, high = minimum_filter(previous, (1, 3, 3)), maximum_filter(previous, (1, 3, 3))
    changes = []
    for offset in dict.fromkeys([(0, 0), (int(shift[0]), int(shift[1]))]):
        lower, upper = (np.roll(bound, offset, (1, 2)) for bound in (low, high))
        changes.append(np.maximum(lower - current, current - upper).max(0) > _MIN_COLOR_CHANGE)
    return binary_opening(min(changes, key=np.count_nonzero), np.ones((2, 2), bool))


def _clear_boxes(change: NDArray[np.bool_], thumbnails: Thumbnails, boxes: Boxes) -> None:
    for box in boxes:
        change[thumbnails.get_slices(box)] = False
