"""FFmpeg filters that deinterlace, rotate, crop and tone-map decoded frames as a player does."""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import compress, product

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorTrc
from numpy.typing import NDArray

from hvx.video.source import ColorTags, DamagedFootage, DecodedFrame

type Filter = tuple[str, str | None]

DEINTERLACE: Filter = "yadif", "mode=send_frame:deint=interlaced"
BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9

# Map a code value ld(0) in [0, 1] to linear light, where 1 is reference white, 203 cd/m² (BT.2100).
_HDR_EOTFS = {
    ColorTrc.SMPTE2084: "st(0,pow(ld(0),1/78.84375));"
    "10000/203*pow(max(ld(0)-0.8359375,0)/(18.8515625-18.6875*ld(0)),1/0.15930176)",
    ColorTrc.ARIB_STD_B67: "1000/203*pow(if(lte(ld(0),0.5),ld(0)*ld(0)/3,"
    "(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12),1.2)",
}
# The identity below 0.5, which preserves shadows and skin; compresses [0.5, inf) into [0.5, 1).
_TONE_CURVE = "if(lt(ld(1),0.5),ld(1),1-0.25/ld(1))"
# The xy chromaticities of red, green and blue, by FFmpeg's primaries tag.
_P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
_WIDE_GAMUTS = {BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), 11: _P3, 12: _P3}
_BT709_GAMUT = (0.64, 0.33), (0.30, 0.60), (0.15, 0.06)
_D65 = 0.3127, 0.3290


def is_hdr(color_tags: ColorTags) -> bool:
    return color_tags.transfer in _HDR_EOTFS


def is_wide_gamut(color_tags: ColorTags) -> bool:
    """Whether the video is SDR with a wider gamut than that of BT.709 and sRGB."""
    return color_tags.primaries in _WIDE_GAMUTS and not is_hdr(color_tags)


def normalize_matrix(matrix: int) -> int:
    """Return a YUV matrix tag that swscale supports. Grayscale video may be tagged as RGB."""
    return BT2020 if matrix == 10 else matrix if matrix in (1, 4, 5, 6, 7, 9) else UNSPECIFIED


def infer_matrix(matrix: int, width: int, height: int) -> int:
    """Default an unspecified `matrix` as players do: BT.709 for HD, BT.601 for smaller sizes."""
    if (matrix := normalize_matrix(matrix)) != UNSPECIFIED:
        return matrix
    return BT709 if max(width, height) >= 1280 or min(width, height) > 576 else BT601


def read_orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Round the display matrix to (transpose, horizontal flip, vertical flip), applied in order."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # The pixel (x, y) is displayed at (a·x + c·y, b·x + d·y).
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    return is_transposed, x_scale < 0, y_scale < 0


def build_orientation_filters(frame: av.VideoFrame) -> list[Filter]:
    filters = ("transpose", "cclock_flip"), ("hflip", None), ("vflip", None)
    return list(compress(filters, read_orientation(frame)))


def compute_display_width(width: int, sample_aspect_ratio: Fraction) -> int:
    """Ignore ratios such as 1279:1280, which scalers write when they round to an even size."""
    return width if abs(sample_aspect_ratio - 1) < 0.01 else round(width * sample_aspect_ratio)


def read_container_crop(stream: av.VideoStream) -> list[int]:
    """Return the container's crop in pixels: top, bottom, left and right."""
    data = stream.codec_context.coded_side_data.get("frame_cropping")
    return list(struct.unpack_from("<4I", data)) if data else [0, 0, 0, 0]


def build_bt709_filters(color_tags: ColorTags) -> list[Filter]:
    """Convert HDR or wide-gamut frames to BT.709 RGB. swscale would clip at reference white."""
    to_linear, primaries = "pow(ld(0),2.4)", color_tags.primaries
    if is_hdr(color_tags):
        to_linear = f"st(1,{_HDR_EOTFS[ColorTrc(color_tags.transfer)]});{_TONE_CURVE}"
        primaries = BT2020 if primaries == UNSPECIFIED else primaries
    gamut = _WIDE_GAMUTS.get(primaries, _BT709_GAMUT)
    matrix = np.linalg.solve(_compute_xyz_matrix(_BT709_GAMUT), _compute_xyz_matrix(gamut))
    gains = zip(product("rgb", repeat=2), matrix.flat, strict=True)
    return [
        ("format", "gbrp16le"),
        _build_lut_filter(to_linear),
        ("colorchannelmixer", ":".join(f"{row}{col}={gain:.4f}" for (row, col), gain in gains)),
        _build_lut_filter("pow(ld(0),1/2.4)"),
        ("setparams", "color_primaries=bt709:color_trc=bt709"),
    ]


def _compute_xyz_matrix(gamut: Sequence[tuple[float, float]]) -> NDArray[np.float64]:
    """Return the matrix from linear RGB to XYZ, scaled so that R = G = B maps to D65."""
    xyz = np.array([[x, y, 1 - x - y] for x, y in (*gamut, _D65)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _build_lut_filter(expression: str) -> Filter:
    return "lutrgb", ":".join(f"{c}='st(0,val/maxval);maxval*({expression})'" for c in "rgb")


def apply_filters(frames: Iterator[DecodedFrame], filters: list[Filter]) -> Iterator[DecodedFrame]:
    """Filter frames of one size and pixel format. The graph is flushed before damage is raised."""
    if not filters:
        yield from frames
        return
    pending: deque[DecodedFrame] = deque()
    graph = damage = None

    def push_image(graph: av.filter.Graph, image: av.VideoFrame | None) -> Iterator[DecodedFrame]:
        graph.vpush(image)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                filtered_image = graph.vpull()
                yield pending.popleft()._replace(image=filtered_image)

    try:
        for frame in frames:
            graph = graph or _create_graph(filters, frame.image)
            pending.append(frame)
            frame.image.pts = frame.number
            yield from push_image(graph, frame.image)
    except DamagedFootage as error:
        damage = error
    if graph:
        yield from push_image(graph, None)
    if damage:
        raise damage


def _create_graph(filters: list[Filter], template: av.VideoFrame) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    input_format = (
        f"video_size={template.width}x{template.height}:pix_fmt={template.format.name}:"
        f"time_base=1/1:colorspace={template.colorspace}:range={template.color_range}"
    )
    nodes = [("buffer", input_format), *filters, ("buffersink", None)]
    graph.link_nodes(*(graph.add(*node) for node in nodes)).configure()
    return graph
