"""Cutouts of the selected people, with straight (not premultiplied) alpha.

Transparent pixels are black, so that the file contains no other person.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from hvx.exports.cutout.layers import CutoutExtractor
from hvx.results.volumes import Volumes
from hvx.video.encoding.conversion import get_planes, read_yuv_frames
from hvx.video.encoding.encoder import Codec, VideoEncoder
from hvx.video.source import VideoSource, prefetch_items

# A fixed quantizer (3, in units of 118) skips the encoder's slow quantizer search.
PRORES = Codec("prores_ks", "yuva444p10le", {"profile": "4444", "global_quality": str(3 * 118)})
# In realtime mode, lookahead has no benefit, and buffers 25 frames each of color and of alpha.
_VP9_OPTIONS = {"crf": "24", "deadline": "realtime", "cpu-used": "6", "lag-in-frames": "0"}
VP9 = Codec("libvpx-vp9", "yuva420p", _VP9_OPTIONS)
# Pillow tries every filter on every row, which takes twice as long for files 5% smaller.
PNG = Codec("png", "rgba", {"pred": "up", "compression_level": "1"})


def write_alpha(
    volumes: Volumes, directory: Path, video: VideoSource, choke: float = 0, feather: float = 0
) -> None:
    (directory / "alpha").mkdir()
    frames = range(volumes.start, volumes.stop)
    extractor = CutoutExtractor(volumes, choke, feather, max_value=1023)
    _write_prores(directory / "alpha/alpha.mov", video, frames, extractor)


def write_alpha_each(
    volumes: Volumes, directory: Path, video: VideoSource, choke: float = 0, feather: float = 0
) -> None:
    """Write a video of each person's frame range. Its timecode aligns it with the source."""
    (directory / "alpha_each").mkdir()
    for index, person in enumerate(volumes.people):
        extractor = CutoutExtractor(volumes.select([person.id]), choke, feather, max_value=1023)
        path = directory / "alpha_each" / f"{person.id}.mov"
        frames = range(person.first_frame, person.last_frame + 1)
        _write_prores(path, video, frames, extractor, is_first=index == 0)


def _write_prores(
    path: Path, video: VideoSource, frames: range, extractor: CutoutExtractor, is_first: bool = True
) -> None:
    ten_bit_table = np.rint(np.linspace(0, 1023, 256)).astype(np.uint16)
    with VideoEncoder(path, PRORES, video, audio="all", timecode=True) as encoder:
        encoder.export_name = path.parent.name if is_first else None
        decoded = read_yuv_frames(video, frames.start, frames.stop, PRORES.pixel_format, sdr=False)
        for frame, color_tags in decoded:
            *planes, alpha_plane = get_planes(frame.image)
            alpha, foreground, *_ = extractor.extract_cutout(frame.number, planes)
            alpha_plane[:], is_visible = ten_bit_table.take(alpha), alpha > 0
            for plane, values, black in zip(planes, foreground, (64, 512, 512), strict=True):
                _copy_masked(plane, values, is_visible, black)
            encoder.write_frame(frame.image, color_tags, frame.seconds, frame.duration)


def write_alpha_webm(
    volumes: Volumes, directory: Path, video: VideoSource, choke: float = 0, feather: float = 0
) -> None:
    extractor = CutoutExtractor(volumes, choke, feather)
    with VideoEncoder(directory / "alpha.webm", VP9, video, audio="all") as encoder:
        for frame, color_tags in read_yuv_frames(video, volumes.start, volumes.stop, "yuv444p"):
            alpha, foreground, *_ = extractor.extract_cutout(frame.number, get_planes(frame.image))
            image = av.VideoFrame(video.width, video.height, VP9.pixel_format)
            luma, *chroma, alpha_plane = get_planes(image)
            alpha_plane[:], is_visible = alpha, alpha > 0
            _copy_masked(luma, foreground[0], is_visible, 16)
            # Each chroma sample is the mean over the visible pixels of its 2×2 block.
            counts = _sum_2x2_blocks(is_visible)
            for plane, values in zip(chroma, foreground[1:], strict=True):
                mean = (_sum_2x2_blocks(values * is_visible) + counts // 2) // np.maximum(counts, 1)
                _copy_masked(plane, mean, counts > 0, 128)
            encoder.write_frame(image, color_tags, frame.seconds, frame.duration)


def _sum_2x2_blocks(plane: NDArray) -> NDArray[np.uint16]:
    plane = np.pad(plane, [(0, length % 2) for length in plane.shape])
    rows = np.add(plane[::2], plane[1::2], dtype=np.uint16)
    return rows[:, ::2] + rows[:, 1::2]


def _copy_masked(plane: NDArray, values: NDArray, mask: NDArray[np.bool_], fill_value: int) -> None:
    plane[:] = fill_value
    np.copyto(plane, values, "unsafe", mask)


def write_alpha_png(
    volumes: Volumes, directory: Path, video: VideoSource, choke: float = 0, feather: float = 0
) -> None:
    (directory / "alpha_png").mkdir()
    encoder = av.CodecContext.create(PNG.name, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height, encoder.pix_fmt = video.width, video.height, PNG.pixel_format
    encoder.options, encoder.sample_aspect_ratio = dict(PNG.options), Fraction(1)
    encoder.thread_type, encoder.thread_count = "FRAME", 2
    extractor = CutoutExtractor(volumes, choke, feather, is_rgb=True)
    for image in chain(_generate_rgba_frames(volumes, video, extractor), [None]):
        for packet in encoder.encode(image):
            (directory / "alpha_png" / f"{packet.pts:05d}.png").write_bytes(packet)


def _generate_rgba_frames(
    volumes: Volumes, video: VideoSource, extractor: CutoutExtractor
) -> Iterator[av.VideoFrame]:
    """Yield cutouts with the frame number as `pts`, and without the source's color tags."""
    for frame in prefetch_items(video.decode_srgb_frames(volumes.start, volumes.stop)):
        rgb = frame.image.to_ndarray(width=video.width, height=video.height, format="rgb24")
        alpha, foreground, *_ = extractor.extract_cutout(frame.number, list(rgb.transpose(2, 0, 1)))
        rgba = np.stack([*(foreground * (alpha > 0)), alpha], 2)
        image = av.VideoFrame.from_numpy_buffer(rgba, "rgba")
        image.pts = frame.number
        yield image
