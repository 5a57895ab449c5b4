"""Convert NumPy arrays, PIL images and tensors to uint8 (3, H, W) frames."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hvx.errors import HvxError

type ImageLike = Tensor | np.ndarray | Image.Image


class InMemoryFrames:
    """A single frame, an array or a sequence of frames, or an iterable that is consumed once.

    `frame_count` is None for an iterable.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, Image.Image):
            source = [source]
        elif isinstance(source, Tensor | np.ndarray) and source.dtype != object:
            if source.ndim not in (3, 4):
                shape = tuple(source.shape)
                raise HvxError(f"frames must be (T, H, W, 3) or (T, 3, H, W), not {shape}")
            source = source[None] if source.ndim == 3 else source
        is_indexable = isinstance(source, Tensor | np.ndarray | Sequence)
        self.frame_count = len(source) if is_indexable else None
        try:
            self._source: Any = source if is_indexable else iter(source)
        except TypeError:
            raise HvxError(
                f"a source of type {type(source).__name__} is not iterable; pass a path, or "
                "a list or a generator of arrays, tensors or PIL images"
            ) from None
        self._first_size: str | None = None

    def read_frames(self, start: int = 0) -> Iterator[Tensor]:
        """Yield frames numbered from `start`, without prefetching. An iterable is not skipped."""
        images = self._source
        if self.frame_count is not None:
            images = (self._source[index] for index in range(start, self.frame_count))
        for number, image in enumerate(images, start):
            frame = _convert_image(image, name := f"frame {number}")
            size = f"{frame.shape[2]}x{frame.shape[1]}"
            first_size = self._first_size = self._first_size or size
            if size != first_size:
                raise HvxError(f"{name} is {size}, but the first is {first_size}; resize it")
            yield frame


def _convert_image(image: Any, name: str) -> Tensor:
    """Return a uint8 (3, H, W) copy of an RGB image. Camera APIs often reuse their buffer."""
    if isinstance(image, Image.Image):
        if image.mode.startswith(("I", "F")):
            raise HvxError(f"{name} has PIL's mode {image.mode}; scale it to 8 bits")
        image = np.asarray(image.convert("RGB"))
    if isinstance(image, str | PathLike):
        raise HvxError(f"{name} is a path; pass one video at a time, or a directory of images")
    if not isinstance(image, Tensor | np.ndarray):
        type_name = type(image).__name__
        raise HvxError(f"{name} is of type {type_name}; pass an array, a tensor or a PIL image")
    shape = tuple(image.shape)
    if len(shape) != 3 or 3 not in (shape[0], shape[2]) or 0 in shape:
        raise HvxError(f"{name} must be RGB, (H, W, 3) or (3, H, W), not {shape}; convert it")
    # An ambiguous shape (3, N, 3) is channels-first in torch and channels-last in NumPy.
    is_channels_first = shape[0] == 3 if isinstance(image, Tensor) else shape[2] != 3
    pixels = _convert_to_uint8(image, name)
    if isinstance(pixels, Tensor) and not pixels.is_cpu:
        return (pixels if is_channels_first else pixels.permute(2, 0, 1)).clone()
    # torch rejects negative strides, and NumPy copies `[..., ::-1]` fastest per channel.
    array = np.asarray(pixels).transpose(1, 2, 0) if is_channels_first else np.asarray(pixels)
    copy = np.empty(array.shape, np.uint8)
    for channels in [slice(None)] if array.flags.c_contiguous else range(3):
        copy[..., channels] = array[..., channels]
    return torch.from_numpy(copy).permute(2, 0, 1)


def _convert_to_uint8(image: Tensor | np.ndarray, name: str) -> Tensor | np.ndarray:
    if image.dtype in (torch.uint8, np.dtype(np.uint8)):
        return image
    if isinstance(image, np.ndarray) and image.dtype.kind == "f":
        image = torch.from_numpy(image.astype(np.float32))
    if not (isinstance(image, Tensor) and image.is_floating_point()):
        raise HvxError(f"{name} must be uint8, or float from 0 to 1, not {image.dtype}")
    levels = image.detach().float().mul(255).round()
    minimum, maximum = levels.aminmax()
    if not 0 <= minimum <= maximum <= 255:
        raise HvxError(
            f"{name} has floats from {minimum / 255:.3g} to {maximum / 255:.3g}; pass uint8, "
            "or floats from 0 to 1 with no normalization"
        )
    return levels.byte()
