"""Convert decoded frames to the planar YUV that encoders take."""

from collections.abc import Callable, Iterator
from functools import partial

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from hvx.video.display import BT709, is_hdr, is_wide_gamut
from hvx.video.source import ColorTags, DecodedFrame, VideoSource, prefetch_items

SDR_TAGS = ColorTags(BT709, BT709, BT709)


def create_yuv_scaler(pixel_format: str) -> Callable[..., av.VideoFrame]:
    """Return a single-threaded `VideoReformatter.reformat` to limited-range `pixel_format`."""
    reformat = VideoReformatter().reformat
    return partial(reformat, format=pixel_format, dst_color_range=ColorRange.MPEG, threads=1)


class FrameConverter:
    """Converts frames to limited-range YUV, preserving their colors and color tags.

    YUV keeps its matrix and tags, even unspecified ones, so that a player displays it like the
    source. RGB, including tone-mapped HDR, becomes BT.709, unless its gamut is wider.
    """

    def __init__(self, color: ColorTags, pixel_format: str, sdr: bool) -> None:
        self.color = SDR_TAGS if sdr and is_hdr(color) else color
        self._scale = create_yuv_scaler(pixel_format)

    def __call__(self, image: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
        """Return a writable frame, and set `color` to its tags."""
        is_rgb = image.format.is_rgb or image.format.has_palette
        if is_rgb and not (is_hdr(self.color) or is_wide_gamut(self.color)):
            self.color = SDR_TAGS
        elif is_rgb:
            self.color = ColorTags(BT709, self.color.primaries, self.color.transfer)
        image = self._scale(image, width, height, dst_colorspace=BT709 if is_rgb else None)
        image.make_writable()
        return image


def read_yuv_frames(
    video: VideoSource, start: int, stop: int, pixel_format: str, sdr: bool = True
) -> Iterator[tuple[DecodedFrame, ColorTags]]:
    """Yield writable frames in `pixel_format` at the display size, each with its color tags."""
    convert = FrameConverter(video.color_tags, pixel_format, sdr)
    for frame in prefetch_items(video.decode_frames(start, stop, sdr)):
        yield frame._replace(image=convert(frame.image, video.width, video.height)), convert.color


def get_planes(image: av.VideoFrame) -> list[NDArray]:
    """Return views of a planar frame's memory."""
    dtype = np.uint8 if image.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
        for plane in image.planes
    ]


def pad_to_even_size(image: av.VideoFrame) -> av.VideoFrame:
    """Repeat the last row or column: browsers play only 4:2:0, which needs an even size."""
    if image.width % 2 == image.height % 2 == 0:
        return image
    padded = av.VideoFrame(image.width + image.width % 2, image.height + image.height % 2)
    padded.colorspace = image.colorspace
    for target, source in zip(get_planes(padded), get_planes(image), strict=True):
        padding = [(0, count) for count in np.subtract(target.shape, source.shape)]
        target[:] = np.pad(source, padding, "edge")
    return padded
