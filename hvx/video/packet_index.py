"""Index a video stream's timestamps, keyframes and damage by demuxing it, without decoding."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from hvx.video.h264 import FrameNumChecker
from hvx.video.resolution import ResolutionProbe, Size

# Excludes playlist formats, with which FFmpeg would read files that the fingerprint omits.
_ALLOWED_FORMATS = (
    "apng,asf,av1,avi,dv,flv,gif,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,"
    "mpegvideo,mxf,nut,obu,ogg,rm,webp_anim,wtv,yuv4mpegpipe"
)
# An upper bound on the size of the headers between two Matroska packets.
_MAX_HEADER_BYTES = 1024


def open_container(path: Path) -> InputContainer:
    # FFmpeg would parse a relative path such as `cam:1.mp4` as a URL.
    return av.open(str(path.absolute()), container_options={"format_whitelist": _ALLOWED_FORMATS})


def get_video_stream(container: InputContainer, stream_index: int) -> av.VideoStream:
    stream = container.streams[stream_index]
    assert isinstance(stream, av.VideoStream)
    return stream


def get_timestamp(item: av.Packet | av.VideoFrame, container: InputContainer) -> int | None:
    """Return the pts, or for AVI the dts: AVI stores no pts, and FFmpeg's guess is unreliable."""
    return item.dts if container.format.name == "avi" else item.pts


@dataclass
class PacketIndex:
    """The packets of a video stream. Timestamps are in ticks of its time base.

    Attributes:
        timestamps: of the packets that are displayed, in file order.
        keyframe_timestamps, seek_timestamps: of each keyframe, and the seek target to reach it.
        is_monotonic: whether every packet has a timestamp, and the dts never decreases.
        damage_offsets, damage_timestamps: of the packets at which damage starts.
        is_truncated: whether the file ends prematurely.
        aspect_ratios: see `ResolutionProbe`.
    """

    timestamps: array = field(default_factory=lambda: array("q"))
    keyframe_timestamps: array = field(default_factory=lambda: array("q"))
    seek_timestamps: array = field(default_factory=lambda: array("q"))
    is_monotonic: bool = True
    damage_offsets: set[int] = field(default_factory=set)
    damage_timestamps: list[int] = field(default_factory=list)
    is_truncated: bool = False
    aspect_ratios: dict[Size, Fraction] = field(default_factory=dict)


def build_packet_index(path: Path, stream_index: int, is_legacy: bool = False) -> PacketIndex:
    """If `is_legacy`, skip the `frame_num` check, so that 0.2.0's results keep their frames."""
    index = PacketIndex()
    with open_container(path) as container:
        stream = get_video_stream(container, stream_index)
        is_mpegts = container.format.name == "mpegts"
        dts, offset, end_seconds, follows_corrupt = None, 0, 0.0, False
        probe = ResolutionProbe(stream)
        checker = FrameNumChecker() if container.format.name == "h264" and not is_legacy else None
        # The running packet count and the byte offset of each packet that may have lost bytes.
        corrupt_packets: list[tuple[int, int]] = []
        try:
            for packet in _demux_and_detect_gaps(container, stream, index.damage_offsets):
                if (timestamp := get_timestamp(packet, container)) is not None:
                    end_ticks = timestamp + (packet.duration or 0)
                    end_seconds = max(end_seconds, end_ticks * float(packet.time_base))
                if packet.stream_index != stream.index or not packet.size:
                    continue
                if timestamp is None or (dts and packet.dts is not None and packet.dts < dts):
                    index.is_monotonic = False
                previous_dts, dts, offset = dts, packet.dts, packet.pos or 0
                if not packet.is_discard:
                    index.timestamps.append(timestamp or 0)
                if offset in index.damage_offsets:
                    index.damage_timestamps.append(timestamp or 0)
                packet_count = len(index.timestamps)
                if (checker and checker.has_gap(packet)) or packet.is_corrupt or follows_corrupt:
                    corrupt_packets.append((packet_count, offset))
                # FFmpeg's parsers buffer one frame, so the flag is set one packet early.
                follows_corrupt = is_mpegts and packet.is_corrupt
                recent_count = sum(count >= packet_count - 2 for count, _ in corrupt_packets[-3:])
                if recent_count and is_mpegts and _is_splice_point(path, packet, previous_dts):
                    del corrupt_packets[-recent_count:]
                    follows_corrupt = False
                if packet.is_keyframe:
                    probe.add_keyframe(packet)
                if packet.is_keyframe and timestamp is not None:
                    index.keyframe_timestamps.append(timestamp)
                    index.seek_timestamps.append(timestamp if dts is None else dts)
        except av.FFmpegError:
            index.is_truncated = True
        index.damage_offsets.update(offset for _, offset in corrupt_packets)
        index.damage_timestamps += [index.timestamps[n - 1] for n, _ in corrupt_packets if n]
        index.aspect_ratios = probe.aspect_ratios
        index.is_truncated |= _is_truncated(container, stream, end_seconds)
        # These demuxers return a partial last packet without flagging it.
        if index.is_truncated and container.format.name in ("gif", "mpegts"):
            index.damage_offsets.add(offset)
    return index


def _is_splice_point(path: Path, packet: av.Packet, previous_dts: int | None) -> bool:
    """Whether an MPEG-TS continuity error is due to concatenation rather than packet loss.

    A new recording starts with a keyframe, and with a dts jump or a continuity counter of 0.
    """
    if not packet.is_keyframe or packet.dts is None or packet.pos is None:
        return False
    if previous_dts is None or not 0 < (packet.dts - previous_dts) * packet.time_base < 1:
        return True
    with path.open("rb") as file:
        file.seek(packet.pos)
        header = file.read(20)
    # The offset of the sync byte in packets of 188, 192 and 204 bytes.
    return any(header[offset] == 0x47 and header[offset + 3] & 15 == 0 for offset in (0, 4, 16))


def _demux_and_detect_gaps(
    container: InputContainer, stream: av.VideoStream, damage_offsets: set[int]
) -> Iterator[av.Packet]:
    """Yield all packets. Matroska skips damage silently, leaving a gap in both offsets and pts."""
    is_matroska = container.format.name.startswith("matroska")
    end_offset, max_next_pts, has_offset_gap = 0, None, False
    for packet in container.demux():
        if is_matroska and packet.pos is not None:
            has_offset_gap |= packet.pos - end_offset > _MAX_HEADER_BYTES
            side_data_size = sum(data.data_size for data in packet.iter_sidedata())
            end_offset = max(end_offset, packet.pos) + packet.size + side_data_size
            if packet.stream_index == stream.index and packet.pts is not None:
                if has_offset_gap and max_next_pts is not None and packet.pts > max_next_pts:
                    damage_offsets.add(packet.pos)
                max_next_pts, has_offset_gap = packet.pts + 1.5 * (packet.duration or 0), False
        yield packet


def _is_truncated(container: InputContainer, stream: av.VideoStream, end_seconds: float) -> bool:
    """Compare the file with its header, since FFmpeg reports no error for most truncated files."""
    file_size = container.size or 0
    match container.format.name.split(",")[0]:
        case "mov":
            entries = stream.index_entries
            last_entry = entries[len(entries) - 1] if len(entries) else None
            return last_entry is not None and last_entry.pos + last_entry.size > file_size
        case "avi":
            with Path(container.name).open("rb") as file:
                while (header := file.read(8)).startswith(b"RIFF"):
                    file.seek(int.from_bytes(header[4:], "little"), 1)
                return file.tell() > file_size
        case "matroska" | "flv" | "mxf":
            header_seconds = (container.duration or 0) / av.time_base
            return end_seconds + max(1.5 / float(stream.guessed_rate or 25), 0.1) < header_seconds
        case "mpegts":
            return all(file_size % packet_size for packet_size in (188, 192, 204))
        case "gif":
            with Path(container.name).open("rb") as file:
                file.seek(-16, 2)
                return b"\0;" not in file.read()
    return False
