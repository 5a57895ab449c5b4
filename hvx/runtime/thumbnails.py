"""Downsampled frames of a chunk, for shot detection and scheduling."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from hvx.boxes import Boxes
from hvx.ops.filters import resize_images
from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import download_tensor, sample_crops

_PIXELS = 160 * 90
_TINY_SHAPE = (32, 48)
# A color difference (0 to 1) above that of noise and compression.
_MIN_COLOR_CHANGE = 0.1


class Thumbnails:
    """Index it by frame number for a (3, h, w) array in [0, 1].

    Attributes:
        tiny: (T, 3, 32, 48), for shot detection. On the device only with CUDA.
    """

    def __init__(self, chunk: Chunk, previous: "Thumbnails | None" = None) -> None:
        width, height = chunk.size
        scale = min(math.sqrt(_PIXELS / (width * height)), 1)
        self.shape = (max(round(height * scale), 1), max(round(width * scale), 1))
        self.scale = np.tile([self.shape[1] / width, self.shape[0] / height], 2)
        self.buffer_start = chunk.buffer_start
        reused = slice(chunk.buffer_start - previous.buffer_start if previous else 0, None)
        self._images: list[NDArray[np.float32]] = previous._images[reused] if previous else []
        tiny = [previous.tiny[reused]] if previous else []
        stride = max(int(0.5 / scale), 1)
        if frames := [f[:, ::stride, ::stride] for f in chunk.frames[len(self._images) :]]:
            rois = np.tile([0, 0, frames[0].shape[2], frames[0].shape[1]], (len(frames), 1))
            images = sample_crops(frames, rois, self.shape)
            tiny.append(resize_images(images if images.is_cuda else images.cpu(), _TINY_SHAPE))
            self._images.extend(download_tensor(images).numpy())
        self.tiny: torch.Tensor = torch.cat(tiny)

    def __getitem__(self, frame: int) -> NDArray[np.float32]:
        return self._images[frame - self.buffer_start]

    def get_slices(self, box: Boxes) -> tuple[slice, slice]:
        """Return the rows and columns that `box`, in frame pixels, overlaps."""
        x0, y0, x1, y1 = (box * self.scale).clip(0).tolist()
        return slice(int(y0), math.ceil(y1)), slice(int(x0), math.ceil(x1))

    def measure_change(self, before: int, after: int, box: Boxes) -> float:
        """Return the mean absolute color difference inside `box` between two frames."""
        slices = (slice(None), *self.get_slices(box))
        difference = np.abs(self[after][slices] - self[before][slices])
        return float(difference.sum()) / max(difference.size, 1)

    def count_unexplained_pixels(self, reference: NDArray, frame: int, boxes: list[Boxes]) -> int:
        """Count the pixels of `frame` outside `boxes` that differ from thumbnail `reference`."""
        changed = np.abs(self[frame] - reference).max(0) > _MIN_COLOR_CHANGE
        for box in boxes:
            changed[self.get_slices(box)] = False
        return int(changed.sum())
