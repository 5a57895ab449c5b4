"""Parse and render `background=`: blur, a color, an image or a video."""

import math
import re
from collections.abc import Generator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from hvx.errors import HvxError
from hvx.video.encoding.conversion import create_yuv_scaler, get_planes
from hvx.video.loading import open_source
from hvx.video.source import TIMESTAMP_TOLERANCE_SECONDS, VideoSource

BLUR = "blur"

type Background = tuple[int, ...] | VideoSource


def open_background(name: str) -> Background | None:
    """Return an RGB color, a video source, or None for blur. A file has the lowest precedence.

    >>> open_background("white"), open_background("#00b140"), open_background("00B140")
    ((255, 255, 255), (0, 177, 64), (0, 177, 64))
    """
    if name.lower() == BLUR:
        return None
    with suppress(ValueError):
        color = ImageColor.getrgb(re.sub(r"^(0x)?(?=[\da-fA-F]{6}$)", "#", name))[:3]
        if max(color) <= 255:
            return color
    with suppress(OSError):
        if Path(name).exists():
            return open_source(name)
    raise HvxError(
        f"background={name} is neither a color nor a file; "
        'use blur, a name such as white, "#00b140", an image or a video'
    )


class BackgroundRenderer:
    """Center-crops and scales `background` to `size` (width, height). A video is looped."""

    def __init__(self, background: Background, size: tuple[int, int]) -> None:
        self._background, self._size, self._scale = background, size, create_yuv_scaler("yuv444p")
        self._frames = self._loop_frames()
        self._image, self._end_time = next(self._frames)
        self._start_time: Fraction | None = None
        self._planes: list[NDArray] = []

    def render_planes(self, seconds: Fraction, matrix: int) -> list[NDArray]:
        """Return limited-range 4:4:4 Y, Cb and Cr. The first call's `seconds` is time 0."""
        self._start_time = seconds if self._start_time is None else self._start_time
        while seconds - self._start_time + TIMESTAMP_TOLERANCE_SECONDS >= self._end_time:
            (self._image, self._end_time), self._planes = next(self._frames), []
        if not self._planes:
            crop = av.VideoFrame.from_ndarray(self._crop_center(), "rgb24")
            image = self._scale(crop, *self._size, dst_colorspace=matrix, interpolation="BICUBIC")
            self._planes = get_planes(image)
        return self._planes

    def close(self) -> None:
        self._frames.close()

    def _crop_center(self) -> NDArray:
        """Return the largest centered RGB crop with the output's aspect ratio."""
        source = self._image if isinstance(self._background, tuple) else self._background
        rgb = self._image.to_ndarray(width=source.width, height=source.height, format="rgb24")
        scale = min(source.width / self._size[0], source.height / self._size[1])
        width, height = (max(round(length * scale), 1) for length in self._size)
        left, top = (source.width - width) // 2, (source.height - height) // 2
        return np.ascontiguousarray(rgb[top : top + height, left : left + width])

    def _loop_frames(self) -> Generator[tuple[av.VideoFrame, Fraction | float]]:
        """Yield (image, end time in seconds)."""
        if isinstance(self._background, tuple):
            pixels = np.full((*self._size[::-1], 3), self._background, np.uint8)
            yield av.VideoFrame.from_ndarray(pixels, "rgb24"), math.inf
            return
        end_time = Fraction(0)
        while True:
            loop_start = end_time
            with closing(self._background.decode_srgb_frames(0, None)) as frames:
                for frame in frames:
                    end_time = loop_start + frame.seconds + frame.duration
                    yield frame.image, end_time if self._background.frame_count > 1 else math.inf
