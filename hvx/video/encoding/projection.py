"""Copy a video's spherical projection and stereo layout to an MP4, MOV or WebM file.

PyAV cannot set this side data on an output stream. The muxer therefore writes a placeholder track
title, which is replaced in place by the Spherical Video V2 tags: no file offset changes.
"""

import io
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import av

_PLACEHOLDER_TITLE = "x" * 128
# FFmpeg's AVSphericalProjection.
_EQUIRECTANGULAR, _CUBEMAP, _TILED, _HALF_EQUIRECTANGULAR, _RECTILINEAR = range(5)
# (AVStereo3DType, is inverted) to the mode in MP4's st3d box and Matroska's name for it.
_STEREO_MODES = {(1, False): (2, "left_right"), (2, False): (1, "top_bottom")}
# From a trak box to its sample entry, whose type depends on the codec.
_SAMPLE_ENTRY_PATH = (b"mdia", b"minf", b"stbl", b"stsd", None)
# Matroska's element ids.
_SEGMENT, _TRACKS, _TRACK_ENTRY, _NAME, _VIDEO = 0x18538067, 0x1654AE6B, 0xAE, 0x536E, 0xE0
_PROJECTION, _TYPE, _PRIVATE, _YAW, _VOID = 0x7670, 0x7671, 0x7672, 0x7673, 0xEC


@dataclass
class Projection:
    """A video's spherical projection and stereo layout.

    Attributes:
        box_type: `equi` or `cbmp`; None for flat video.
        box_payload: that box's content, which is also Matroska's ProjectionPrivate.
        pose: yaw, pitch and roll in degrees, as 16.16 fixed point.
        stereo_mode: a value of `_STEREO_MODES`; None for monoscopic video.
        unsupported: descriptions of the source's tags that cannot be written.
    """

    box_type: bytes | None = None
    box_payload: bytes = b""
    pose: tuple[int, ...] = (0, 0, 0)
    stereo_mode: tuple[int, str] | None = None
    unsupported: list[str] = field(default_factory=list)


def read_projection(stream: av.VideoStream) -> Projection:
    side_data, projection = stream.codec_context.coded_side_data, Projection()
    if data := side_data.get("spherical"):
        type_id, *pose, left, top, right, bottom, padding = struct.unpack_from("4i5I", data)
        projection.pose = tuple(pose)
        if type_id == _HALF_EQUIRECTANGULAR:
            left = right = 2**30  # a quarter of the sphere's width, as 0.32 fixed point
        if type_id in (_EQUIRECTANGULAR, _TILED, _HALF_EQUIRECTANGULAR):
            projection.box_type = b"equi"
            projection.box_payload = struct.pack(">5I", 0, top, bottom, left, right)
        elif type_id == _CUBEMAP:
            projection.box_type, projection.box_payload = b"cbmp", struct.pack(">3I", 0, 0, padding)
        elif type_id != _RECTILINEAR:
            projection.unsupported.append("the projection tag")
    if data := side_data.get("stereo_3d"):
        type_id, flags = struct.unpack_from("2i", data)
        projection.stereo_mode = _STEREO_MODES.get((type_id, bool(flags & 1)))
        if type_id and not projection.stereo_mode:
            projection.unsupported.append("the stereo 3D tag")
    return projection


def reserve_tags(projection: Projection, stream: av.VideoStream) -> None:
    """Call before the header is written. `stream` must be the container's first."""
    is_webm = stream.container.format.name == "webm"
    if is_webm and projection.stereo_mode:
        stream.metadata["stereo_mode"] = projection.stereo_mode[1]
    if projection.box_type or (projection.stereo_mode and not is_webm):
        stream.metadata["title"] = _PLACEHOLDER_TITLE


def write_tags(projection: Projection, path: Path) -> None:
    """Call after the container is closed, to replace the placeholder of `reserve_tags`."""
    with path.open("r+b") as file:
        if path.suffix != ".webm":
            if boxes := _build_boxes(projection):
                _write_mp4_boxes(file, boxes)
        elif projection.box_type:
            _write_webm_element(file, _build_projection_element(projection))


def _build_boxes(projection: Projection) -> bytes:
    boxes = b""
    if projection.stereo_mode:
        boxes += _pack_box(b"st3d", struct.pack(">IB", 0, projection.stereo_mode[0]))
    if projection.box_type:
        mapping = _pack_box(b"prhd", struct.pack(">I3i", 0, *projection.pose))
        mapping += _pack_box(projection.box_type, projection.box_payload)
        header = _pack_box(b"svhd", b"\0\0\0\0hvx\0")
        boxes += _pack_box(b"sv3d", header + _pack_box(b"proj", mapping))
    return boxes


def _pack_box(box_type: bytes, payload: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def _seek_box(file: BinaryIO, box_type: bytes | None) -> tuple[int, int]:
    """Skip siblings up to the payload of a `box_type` box, or of any box for None.

    Returns the box's offset and size.
    """
    while True:
        offset = file.tell()
        size, actual_type = struct.unpack(">I4s", file.read(8))
        if size == 1:
            size = int.from_bytes(file.read(8))
        if box_type in (None, actual_type):
            return offset, size
        file.seek(offset + size)


def _write_mp4_boxes(file: BinaryIO, boxes: bytes) -> None:
    """Append `boxes` to the first track's sample entry, and shrink its udta box by as much."""
    _seek_box(file, b"moov")
    _, track_size = _seek_box(file, b"trak")
    track_offset = file.tell()
    track = io.BytesIO(file.read(track_size - 8))
    data = bytearray(track.getvalue())
    offset, size = _seek_box(track, b"udta")
    data[offset : offset + size] = _pack_box(b"free", bytes(size - 8 - len(boxes)))
    track.seek(0)
    for box_type in _SAMPLE_ENTRY_PATH:
        offset, size = _seek_box(track, box_type)
        struct.pack_into(">I", data, offset, size + len(boxes))
        if box_type == b"stsd":
            track.seek(8, io.SEEK_CUR)  # the version, flags and entry count
    data[offset + size : offset + size] = boxes
    file.seek(track_offset)
    file.write(data)


def _build_projection_element(projection: Projection) -> bytes:
    payload = _pack_element(_TYPE, b"\1" if projection.box_type == b"equi" else b"\2")
    payload += _pack_element(_PRIVATE, projection.box_payload)
    for element_id, angle in enumerate(projection.pose, _YAW):
        payload += _pack_element(element_id, struct.pack(">d", angle / 2**16))
    return _pack_element(_PROJECTION, payload)


def _pack_element(element_id: int, payload: bytes) -> bytes:
    """An EBML element with a two-byte size."""
    id_bytes = element_id.to_bytes((element_id.bit_length() + 7) // 8)
    return id_bytes + (0x4000 | len(payload)).to_bytes(2) + payload


def _read_varint(file: BinaryIO) -> tuple[int, int]:
    """An EBML variable-length integer, with its length marker (an id) and without (a size)."""
    first_byte = file.read(1)
    length = 9 - first_byte[0].bit_length()
    value = int.from_bytes(first_byte + file.read(length - 1))
    return value, value ^ 1 << 7 * length


def _seek_element(file: BinaryIO, element_id: int) -> tuple[int, int]:
    """Skip siblings up to the payload of `element_id`. Returns the element's start and end."""
    while True:
        start = file.tell()
        actual_id, size = _read_varint(file)[0], _read_varint(file)[1]
        if actual_id == element_id:
            return start, file.tell() + size
        file.seek(size, io.SEEK_CUR)


def _write_webm_element(file: BinaryIO, element: bytes) -> None:
    """Append `element` to the first track's Video element, and replace its Name with padding."""
    for element_id in (_SEGMENT, _TRACKS, _TRACK_ENTRY):
        _seek_element(file, element_id)
    name_start, name_end = _seek_element(file, _NAME)
    file.seek(name_end)
    video_start, video_end = _seek_element(file, _VIDEO)
    video = _pack_element(_VIDEO, file.read(video_end - file.tell()) + element)
    file.seek(name_end)
    data = file.read(video_start - name_end) + video
    file.seek(name_start)
    file.write(data + _pack_element(_VOID, bytes(video_end - name_start - len(data) - 3)))
