"""The source with each person tinted, outlined and labeled with their id.

It is drawn on the YUV planes, inside each person's box, so most pixels are never converted.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hvx.exports.palette import get_person_color
from hvx.results.volumes import Instance, Volumes
from hvx.video.encoding.conversion import get_planes, pad_to_even_size, read_yuv_frames
from hvx.video.encoding.encoder import FAST_X264_OPTIONS, Codec, VideoEncoder
from hvx.video.source import VideoSource

# The luma coefficients (Kr, Kb) by FFmpeg's matrix tag. Other tags use BT.601.
_LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_BLACK_LUMA = 16
_CODEC = Codec("libx264", "yuv420p", FAST_X264_OPTIONS | {"crf": "22"})

type Yuv = tuple[int, int, int]


def write_overlay(volumes: Volumes, directory: Path, video: VideoSource) -> None:
    line_width = max(round(min(video.width, video.height) / 300), 1)
    with VideoEncoder(directory / "overlay.mp4", _CODEC, video, audio="all") as encoder:
        for frame, color_tags in read_yuv_frames(video, volumes.start, volumes.stop, "yuv420p"):
            image = pad_to_even_size(frame.image)
            planes, people = get_planes(image), volumes.instances(frame.number)
            colors = {person.id: _get_yuv_color(person.id, image.colorspace) for person in people}
            for person in people:
                _tint_mask(planes, person, colors[person.id])
                _draw_outline(planes, person, colors[person.id], line_width)
            for person in people:
                _draw_label(planes, person, colors[person.id], 10 + 4 * line_width)
            encoder.write_frame(image, color_tags, frame.seconds, frame.duration)


def _get_yuv_color(person_id: int, matrix: int) -> Yuv:
    red, green, blue = (value / 255 for value in get_person_color(person_id))
    kr, kb = _LUMA_COEFFICIENTS.get(matrix, (0.299, 0.114))
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    u, v = (blue - luma) / (1 - kb), (red - luma) / (1 - kr)
    return round(16 + 219 * luma), round(128 + 112 * u), round(128 + 112 * v)


def _draw_outline(planes: list[NDArray], person: Instance, color: Yuv, line_width: int) -> None:
    """Draw the mask's inner boundary, so that the outlines of adjacent people do not overlap."""
    eroded = np.pad(person.mask, line_width)
    for _ in range(line_width):
        vertical = eroded[1:-1, 1:-1] & eroded[:-2, 1:-1] & eroded[2:, 1:-1]
        eroded = vertical & eroded[1:-1, :-2] & eroded[1:-1, 2:]
    rows, columns = np.divmod(np.flatnonzero(person.mask ^ eroded), eroded.shape[1])
    for plane, value, step in zip(planes, color, (1, 2, 2), strict=True):
        plane[(rows + person.top) // step, (columns + person.left) // step] = value


def _tint_mask(planes: list[NDArray], person: Instance, color: Yuv) -> None:
    """An outline alone would not reveal a hole or an inverted mask."""
    for plane, value, step in zip(planes, color, (1, 2, 2), strict=True):
        mask = person.mask[-person.top % step :: step, -person.left % step :: step]
        top, left = -(-person.top // step), -(-person.left // step)
        region = plane[top : top + mask.shape[0], left : left + mask.shape[1]]
        np.copyto(region, region - (region >> 2) + (value >> 2), where=mask)


def _draw_label(planes: list[NDArray], person: Instance, color: Yuv, font_size: int) -> None:
    """Draw the id above the mask's top row, clamped to the frame."""
    luma = planes[0]
    coverage = _render_label(person.id, font_size)[: luma.shape[0], : luma.shape[1]]
    height, width = coverage.shape
    left = person.left + int(np.median(np.flatnonzero(person.mask[0]))) - width // 2
    left = min(max(left, 0), luma.shape[1] - width) & ~1
    top = max(person.top - height - 2, 0) & ~1
    luma[top : top + height, left : left + width] = color[0] + (_BLACK_LUMA - color[0]) * coverage
    for plane, value in zip(planes[1:], color[1:], strict=True):
        plane[top // 2 : (top + height) // 2, left // 2 : (left + width) // 2] = value


@lru_cache(256)
def _render_label(person_id: int, font_size: int) -> NDArray:
    """Return the glyph coverage of each pixel, from 0 to 1."""
    font, text = ImageFont.load_default(font_size), str(person_id)
    label = Image.new("L", (int(font.getlength(text) + font_size / 2) & ~1, font_size))
    ImageDraw.Draw(label).text((label.width / 2, font_size / 2), text, 255, font, anchor="mm")
    return np.asarray(label) / 255
