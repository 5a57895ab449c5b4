"""Decode a track into numbered frames, with black placeholders for those that damage has lost."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from hvx.errors import HvxError
from hvx.video.decoder import DecodeError, decode_packets, is_non_reference, stop_at_damage
from hvx.video.lost_frames import MAX_GAP_SECONDS, create_black_frame
from hvx.video.packet_index import PacketIndex, get_timestamp, get_video_stream, open_container
from hvx.video.source import DecodedFrame

# An AVI frame has the dts of the packet at which the decoder outputs it, up to this many later.
_MAX_AVI_DELAY = 6


@dataclass(frozen=True)
class Track:
    """A video stream. Times are in ticks of `time_base`.

    Attributes:
        has_frame_per_packet: a packet that yields no frame is damaged, not a field or hidden frame.
        nominal_ticks: a frame's duration at the declared rate.
        is_legacy: raise `DecodeError` at damage, and number only the frames that decode.
        lost_frames: receives the number of each placeholder.
    """

    path: Path
    stream_index: int
    container_format: str
    codec_name: str
    has_frame_per_packet: bool
    first_frame: av.VideoFrame
    packet_index: PacketIndex
    time_base: Fraction
    first_timestamp: int
    nominal_ticks: int
    is_legacy: bool
    lost_frames: set[int]

    def create_frame(
        self, number: int, time: int, ticks: int, image: av.VideoFrame
    ) -> DecodedFrame:
        return DecodedFrame(number, time * self.time_base, ticks * self.time_base, image)

    def create_placeholder(self, number: int, time: int, end_time: int) -> DecodedFrame:
        self.lost_frames.add(number)
        image = create_black_frame(self.first_frame)
        return self.create_frame(number, time, end_time - time, image)


class SequentialReader:
    """Reads, once and from its start, a track whose packets cannot be matched to frames."""

    def __init__(self, track: Track) -> None:
        self._track, self._origin = track, track.first_timestamp
        # The next frame's number, and the previous frame's time and duration.
        self._number, self._time, self._ticks = 0, -track.nominal_ticks, track.nominal_ticks
        # The packets that have yielded no frame yet, and how many of them damage has discarded.
        self._pending_count = self._discarded_count = 0

    def read_frames(self) -> Generator[DecodedFrame]:
        track = self._track
        with open_container(track.path) as container:
            stream = get_video_stream(container, track.stream_index)
            remaining = packets = self._count_packets(container.demux(stream))
            while True:
                try:
                    packets = stop_at_damage(packets, track.packet_index.damage_offsets)
                    for frame in decode_packets(packets, stream, is_legacy=track.is_legacy):
                        yield from self._add_frame(frame, get_timestamp(frame, container))
                    break
                except DecodeError:
                    if track.is_legacy:
                        raise
                keyframe = next((packet for packet in remaining if packet.is_keyframe), None)
                keyframe_count = int(keyframe is not None)
                self._discarded_count += self._pending_count - keyframe_count
                self._pending_count = keyframe_count
                if keyframe is None:
                    break
                stream.codec_context.flush_buffers()
                packets = chain([keyframe], remaining)
        if not track.packet_index.is_truncated:
            lost_count = self._discarded_count
            yield from self._fill_gap(lost_count, self._time + self._ticks * (lost_count + 1))

    def _count_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        has_keyframe = False
        for packet in packets:
            has_keyframe |= packet.is_keyframe
            self._pending_count += bool(has_keyframe and packet.size)
            yield packet

    def _add_frame(self, frame: av.VideoFrame, timestamp: int | None) -> Iterator[DecodedFrame]:
        track, lost_count = self._track, self._discarded_count
        time = self._time + self._ticks * (lost_count + 1)
        if timestamp is not None:
            # Concatenated recordings restart the clock.
            if timestamp - self._origin <= self._time:
                self._origin = timestamp - time
            time = timestamp - self._origin
        if lost_count:
            # Timestamps also count absent packets, and count two fields once. VP8 has no fields,
            # and often a variable rate.
            gap = time - self._time
            if track.codec_name != "vp8" and gap * track.time_base <= MAX_GAP_SECONDS:
                lost_count = max(round(gap / self._ticks) - 1, 1)
            yield from self._fill_gap(min(lost_count, gap - 1), time)
        self._time, self._ticks = time, frame.duration or track.nominal_ticks
        self._pending_count, self._discarded_count = max(self._pending_count - 1, 0), 0
        yield track.create_frame(self._number, time, self._ticks, frame)
        self._number += 1

    def _fill_gap(self, lost_count: int, next_time: int) -> Iterator[DecodedFrame]:
        times = np.linspace(self._time, next_time, lost_count + 2).round().astype(int).tolist()
        for time, end_time in pairwise(times[1:]):
            yield self._track.create_placeholder(self._number, time, end_time)
            self._number += 1


class SeekingReader:
    """Reads a track from a keyframe. After damage, it seeks to the next keyframe.

    A seek and a sequential read therefore decode each GOP from the same state.
    """

    def __init__(self, track: Track, timestamps: NDArray[np.int64]) -> None:
        self._track, self._timestamps = track, timestamps
        self._gop_starts = track.packet_index.keyframe_timestamps
        self._is_avi = track.container_format == "avi"
        # In HEVC, a frame marked as non-reference may be referenced by a higher temporal layer.
        self._can_omit = track.codec_name == "h264" and not self._is_avi

    def read_frames(self, start: int) -> Generator[DecodedFrame]:
        """Yield every frame from `start` on, and some before it."""
        gop_starts, timestamps = self._gop_starts, self._timestamps
        delay = _MAX_AVI_DELAY if self._is_avi else 0
        gop_index = self._find_gop(timestamps[max(min(start, len(timestamps) - 1) - delay, 0)])
        # Damaged packets. If no frame is predicted from one, only its own frame is lost.
        excluded_pts: set[int] = set()
        number, has_failed = start, False
        while gop_index is None or gop_index < len(gop_starts):
            last_timestamp = timestamps[0] if gop_index is None else gop_starts[gop_index]
            try:
                with closing(self._decode_segment(gop_index, number, excluded_pts)) as segment:
                    for frame in segment:
                        is_late = frame.number > number == start and not has_failed
                        if is_late and gop_index is not None:
                            # With intra refresh, output starts some frames after the keyframe.
                            gop_index = self._find_gop(gop_starts[gop_index] - 1)
                            break
                        # In AVI, an open GOP's leading frames have a later dts than its keyframe.
                        is_timed = frame.image.dts is not None and frame.image.key_frame
                        if is_timed or not self._is_avi:
                            last_timestamp = timestamps[min(frame.number, len(timestamps) - 1)]
                        if frame.number < start and not has_failed:
                            yield frame
                        elif frame.number >= number:
                            yield from self._fill_gap(number, frame.number)
                            yield frame
                            number = frame.number + 1
                    else:
                        break
            except DecodeError as error:
                if self._track.is_legacy:
                    raise
                has_failed, can_retry = True, self._can_omit and self._track.has_frame_per_packet
                if can_retry and error.pts is not None and error.pts not in excluded_pts:
                    excluded_pts.add(error.pts)
                    gop_index = self._find_gop(last_timestamp)
                else:
                    gop_index = int(np.searchsorted(gop_starts, last_timestamp, "right"))
        if has_failed and not self._track.packet_index.is_truncated:
            # An AVI's delayed last frames have no timestamp.
            packet_count = len(self._track.packet_index.timestamps)
            yield from self._fill_gap(number, packet_count if self._is_avi else len(timestamps))

    def _fill_gap(self, start: int, stop: int) -> Iterator[DecodedFrame]:
        for number in range(start, stop):
            times = self._get_time(number), self._get_time(number + 1)
            yield self._track.create_placeholder(number, *times)

    def _get_time(self, number: int) -> int:
        index = min(number, len(self._timestamps) - 1)
        extrapolated_ticks = (number - index) * self._track.nominal_ticks
        return int(self._timestamps[index]) - self._track.first_timestamp + extrapolated_ticks

    def _find_gop(self, timestamp: int) -> int | None:
        """Return the index of the GOP that contains `timestamp`; None for the file's start."""
        index = int(np.searchsorted(self._gop_starts, timestamp, "right")) - 1
        is_first = index < 0 or self._gop_starts[index] <= self._track.first_timestamp
        return None if is_first else index

    def _decode_segment(
        self, gop_index: int | None, start: int, excluded_pts: set[int]
    ) -> Generator[DecodedFrame]:
        """Yield frames from a keyframe to the first damage; some before `start` are omitted."""
        track, timestamps = self._track, self._timestamps
        keyframe_pts = None if gop_index is None else self._gop_starts[gop_index]
        start_pts = timestamps[min(start, len(timestamps) - 1)]
        omitted_pts: set[int | None] = set()

        def omit_non_reference(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
            for packet in packets:
                pts = packet.pts
                is_unneeded = pts is not None and (pts < start_pts or pts in excluded_pts)
                if is_unneeded and is_non_reference(packet, stream.codec_context.extradata):
                    omitted_pts.add(pts)
                else:
                    yield packet

        with open_container(track.path) as container:
            stream = get_video_stream(container, track.stream_index)
            required_pts = None if track.is_legacy else keyframe_pts
            # In Matroska, `damage_offsets` marks the intact packet after the damage.
            checks_first = required_pts is not None and "matroska" not in track.container_format
            packets = self._seek_to_gop(container, stream, gop_index)
            packets = stop_at_damage(packets, track.packet_index.damage_offsets, checks_first)
            frames = decode_packets(
                omit_non_reference(packets) if self._can_omit else packets,
                stream,
                keyframe_pts=required_pts,
                drain=track.has_frame_per_packet,
                is_legacy=track.is_legacy,
                reorder=not (self._is_avi or track.is_legacy),
            )
            number, time, ticks = -1 if keyframe_pts is None else None, -1, 1
            for frame in frames:
                timestamp = get_timestamp(frame, container)
                if number is None:
                    # An open GOP starts with frames that refer to the previous GOP.
                    if timestamp is None or timestamp < (keyframe_pts or 0):
                        continue
                    number = int(np.searchsorted(timestamps, timestamp)) - 1
                number += 1
                while number < len(timestamps) and timestamp is not None:
                    if timestamps[number] >= timestamp:
                        break
                    if timestamps[number] not in omitted_pts:
                        if track.has_frame_per_packet:
                            raise DecodeError(int(timestamps[number]))
                        break
                    number += 1
                if timestamp is not None and timestamp - track.first_timestamp > time:
                    time = timestamp - track.first_timestamp
                else:
                    time += ticks
                ticks = frame.duration or track.nominal_ticks
                yield track.create_frame(number, time, ticks, frame)

    def _seek_to_gop(
        self, container: InputContainer, stream: av.VideoStream, gop_index: int | None
    ) -> Iterator[av.Packet]:
        """Return the packets from the keyframe of GOP `gop_index` on."""
        if gop_index is None:
            return container.demux(stream)
        # Some demuxers seek past the target, so retry with earlier targets.
        for target_index in (gop_index, max(gop_index - 2, 0), 0):
            container.seek(self._track.packet_index.seek_timestamps[target_index], stream=stream)
            packets = container.demux(stream)
            for packet in packets:
                timestamp = get_timestamp(packet, container)
                if timestamp == self._gop_starts[gop_index]:
                    return chain([packet], packets)
                if timestamp is not None and timestamp > self._gop_starts[gop_index]:
                    break
        raise HvxError(f"cannot seek in {self._track.path}; remux it into an MP4 or MKV file")
