"""Detect a stream's resolution changes, and letterbox its frames into one size."""

import re
from collections.abc import Hashable
from contextlib import suppress
from fractions import Fraction

import av
from av.bitstream import BitStreamFilterContext

from hvx.video.display import Filter

type Size = tuple[int, int]

# The bitstream filters that copy a keyframe's sequence header into the packet's side data.
_HEADER_FILTERS = {
    "h264": "h264_mp4toannexb,extract_extradata",
    "hevc": "hevc_mp4toannexb,extract_extradata",
    **dict.fromkeys(("av1", "mpeg1video", "mpeg2video", "mpeg4"), "extract_extradata"),
}
# The bytes of a keyframe that encode its size.
_SIZE_FIELDS = {
    "vp8": slice(6, 10),
    "vp9": slice(0, 9),
    "prores": slice(16, 20),
    "png": slice(16, 24),
}
_JPEG_FRAME_HEADER = re.compile(rb"\xff[\xc0-\xc2]\x00[\x0b\x11\x14]\x08....", re.DOTALL)


class ResolutionProbe:
    """Decodes only the keyframes whose header is new, so none at a constant resolution.

    Attributes:
        aspect_ratios: the sample aspect ratio of each coded size that follows a change of header.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self.aspect_ratios: dict[Size, Fraction] = {}
        self._stream, self._codec_name = stream, stream.codec_context.codec.canonical_name
        self._headers: set[Hashable] = set()
        self._header_filter: BitStreamFilterContext | None = None

    def add_keyframe(self, packet: av.Packet) -> None:
        # A damaged keyframe has no reliable size. Decoding reports it later.
        with suppress(av.FFmpegError):
            if (header := self._read_header(packet)) in self._headers:
                return
            if self._headers:
                context = self._stream.codec_context
                context.flush_buffers()
                frames = context.decode(packet) + context.decode(None)
                if not frames or frames[0].is_corrupt:
                    return
                aspect_ratio = Fraction(1) * (context.sample_aspect_ratio or 1)
                self.aspect_ratios.setdefault((frames[0].width, frames[0].height), aspect_ratio)
            self._headers.add(header)

    def _read_header(self, packet: av.Packet) -> Hashable:
        if field := _SIZE_FIELDS.get(self._codec_name):
            return bytes(memoryview(packet)[field])
        if self._codec_name == "mjpeg":
            match = _JPEG_FRAME_HEADER.search(memoryview(packet))
            return match and match[0]
        packets = [packet]
        if description := _HEADER_FILTERS.get(self._codec_name):
            if self._header_filter is None:
                self._header_filter = BitStreamFilterContext(description, self._stream)
            # The filter takes ownership of its input.
            packets += self._header_filter.filter(av.Packet(bytes(packet)))
        return tuple(bytes(item.get_sidedata("new_extradata")) for item in packets)


def build_letterbox_filters(display_size: Size, canvas_size: Size, matrix: int) -> list[Filter]:
    """Scale a frame to fit `canvas_size`, centered on black, and convert it to a YUV `matrix`."""
    scale = min(map(Fraction, canvas_size, display_size))
    # Subsampled chroma needs even sizes.
    canvas_width, canvas_height = (side + side % 2 for side in canvas_size)
    width = min(max(2 * round(display_size[0] * scale / 2), 2), canvas_width)
    height = min(max(2 * round(display_size[1] * scale / 2), 2), canvas_height)
    if display_size == canvas_size:
        return [("scale", f"{canvas_size[0]}:{canvas_size[1]}:out_color_matrix={matrix}")]
    return [
        ("scale", f"{width}:{height}:out_color_matrix={matrix}"),
        ("pad", f"{canvas_width}:{canvas_height}:-1:-1"),
    ]
