"""Decode a video stream's packets up to the first damage."""

import re
from collections import deque
from collections.abc import Collection, Iterator

import av
from av.video.frame import PictureType

# H.264 NAL header bytes: a slice with nal_ref_idc=0; SEI, access unit delimiter and filler.
_NON_REFERENCE_SLICE, _AUXILIARY_UNITS = 0x01, {0x06, 0x09, 0x0C}
_MPEG_SEQUENCE_HEADER = re.compile(rb"\x00\x00\x01\xb3(...)", re.DOTALL)


class DecodeError(Exception):
    """The decoder's state is invalid until the next keyframe.

    Attributes:
        pts: of the damaged packet, or None if it is unknown or packets are missing.
    """

    def __init__(self, pts: int | None = None) -> None:
        self.pts = pts


def decode_packets(
    packets: Iterator[av.Packet],
    stream: av.VideoStream,
    *,
    keyframe_pts: int | None = None,
    drain: bool = False,
    reorder: bool = False,
    is_legacy: bool = False,
) -> Iterator[av.VideoFrame]:
    """Yield intact frames, and raise `DecodeError` at the first damage.

    Args:
        packets: may raise `DecodeError` too.
        keyframe_pts: the pts of the first packet, if that is a keyframe that must decode.
            Otherwise errors before the first frame are ignored: a recording may start mid-GOP.
        drain: after damage, also yield the frames that are buffered in the decoder. They may not
            be consecutive.
        reorder: packets have presentation timestamps. A B-frame is then delayed until its forward
            references have been output, because only those carry the decoder's corruption flag.
        is_legacy: as hvx 0.2.0 did, always drain, and drop the frame before an MPEG-2 size change.
    """
    # Frame threads would hide errors, and report others with a variable delay.
    if not stream.codec_context.is_open:
        stream.codec_context.thread_type = "SLICE"
    # For each packet in the decoder, the highest pts up to it in decoding order.
    release_pts: dict[int | None, int] = {}
    delayed: deque[tuple[int, av.VideoFrame]] = deque()
    highest_pts, has_started, mpeg_size = None, False, None
    is_mpeg = stream.codec_context.name in ("mpeg1video", "mpeg2video") and not is_legacy
    # Without a pts, delay an MPEG-4 B-frame until the next I- or P-frame, its forward reference.
    delays_b_frames = stream.codec_context.name == "mpeg4" and not (reorder or is_legacy)

    def is_leading(pts: int | None) -> bool:
        """An open GOP's leading frames refer to the previous GOP, which was not decoded."""
        return reorder and keyframe_pts is not None and pts is not None and pts < keyframe_pts

    def release_frames(frames: list[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        nonlocal has_started
        for frame in frames:
            pts = frame.pts or 0
            if is_leading(frame.pts):
                continue
            if frame.is_corrupt and (has_started or keyframe_pts is not None):
                raise DecodeError(frame.pts)
            has_started = True
            delayed.append((release_pts.pop(frame.pts, pts), frame))
            if delays_b_frames and frame.pict_type == PictureType.B:
                continue
            while delayed and (not reorder or delayed[0][0] <= pts):
                yield delayed.popleft()[1]

    def decode_packet(packet: av.Packet) -> list[av.VideoFrame]:
        nonlocal mpeg_size
        frames: list[av.VideoFrame] = []
        try:
            if is_mpeg and (header := _MPEG_SEQUENCE_HEADER.search(bytes(memoryview(packet)[:64]))):
                # At a size change, the decoder would discard the frame that it has buffered.
                if mpeg_size not in (None, header[1]):
                    frames = stream.decode(None)
                    stream.codec_context.flush_buffers()
                mpeg_size = header[1]
            return frames + (stream.decode(packet) if packet.size else [])
        except av.FFmpegError as error:
            if (has_started or keyframe_pts is not None) and not is_leading(packet.pts):
                raise DecodeError(packet.pts) from error
            return frames

    failure, is_releasing = None, False
    try:
        for packet in packets:
            if reorder and packet.pts is not None and not packet.is_discard:
                highest_pts = packet.pts if highest_pts is None else max(highest_pts, packet.pts)
                release_pts[packet.pts] = highest_pts
            frames = decode_packet(packet)
            is_releasing = True
            yield from release_frames(frames)
            is_releasing = False
    except DecodeError as error:
        # After a corrupt frame, the buffered frames may be predicted from it.
        if is_releasing or not (drain or is_legacy):
            raise
        failure = error
    yield from release_frames(stream.decode(None))
    if failure:
        raise failure
    yield from (frame for _, frame in delayed)


def stop_at_damage(
    packets: Iterator[av.Packet], damage_offsets: Collection[int], checks_first: bool = False
) -> Iterator[av.Packet]:
    """Raise `DecodeError` at `damage_offsets`: after the first keyframe, unless `checks_first`."""
    is_checked = checks_first
    for packet in packets:
        if is_checked and packet.pos in damage_offsets:
            raise DecodeError
        is_checked |= packet.is_keyframe
        yield packet


def is_non_reference(packet: av.Packet, extradata: bytes | None) -> bool:
    """Whether an H.264 packet is well-formed, and no other frame is predicted from it."""
    data = bytes(packet)
    if extradata and len(extradata) > 4 and extradata[0] == 1:
        headers, offset, prefix_size = set(), 0, (extradata[4] & 3) + 1
        while offset + prefix_size < len(data):
            headers.add(data[offset + prefix_size])
            offset += prefix_size + int.from_bytes(data[offset : offset + prefix_size])
        if offset != len(data):
            return False
    else:
        headers = {header[0] for header in re.findall(rb"\x00\x00\x01(.)", data, re.DOTALL)}
    return headers - _AUXILIARY_UNITS == {_NON_REFERENCE_SLICE}
