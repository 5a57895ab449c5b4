"""A video file as a `VideoSource`."""

from collections.abc import Generator
from contextlib import closing, suppress
from fractions import Fraction
from functools import cached_property
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from hvx.errors import HvxError
from hvx.video import display
from hvx.video.decoder import DecodeError, decode_packets
from hvx.video.lost_frames import MAX_GAP_SECONDS, insert_missing_timestamps
from hvx.video.packet_index import PacketIndex, build_packet_index, get_timestamp, open_container
from hvx.video.resolution import Size, build_letterbox_filters
from hvx.video.source import (
    TIMESTAMP_TOLERANCE_SECONDS,
    ColorTags,
    DamagedFootage,
    DecodedFrame,
    VideoSource,
    check_frame_size,
    snap_ntsc_rate,
)
from hvx.video.streams import list_video_tracks, select_video_track
from hvx.video.timeline import SeekingReader, SequentialReader, Track

# Packet timestamps number the frames only if they match those of this many decoded frames.
_PROBE_FRAME_COUNT = 7
_COMMON_RATES = [Fraction(n) for n in (12, 15, 24, 25, 30, 48, 50, 60, 90, 100, 120, 240)]

# At a lost frame: "raise" `DamagedFootage`, or "fill" it with black and resume at the next
# keyframe. "legacy" raises too, but numbers only the frames that decode, as hvx 0.2.0 did.
type DamagePolicy = Literal["raise", "fill", "legacy"]


class VideoFile(VideoSource):
    """Each frame number yields the same image after a seek as in a sequential read.

    `read_options` overrides the track, crop and size that a player would select.
    """

    def __init__(
        self, path: Path, read_options: dict[str, Any] | None, on_damage: DamagePolicy = "raise"
    ) -> None:
        self.path, self.files = path, [path]
        self._on_damage, self._is_legacy = on_damage, on_damage == "legacy"
        self._detects_size = read_options is None
        self.lost_frames = self._lost_frames = set[int]()
        try:
            with open_container(path) as container:
                self._probe_stream(container, self._select_stream(container, read_options))
        except OSError:
            raise
        except (av.FFmpegError, DecodeError) as error:
            raise HvxError(
                f"{path} is not a video, or is damaged from its start; check that it plays"
            ) from error

    def _select_stream(
        self, container: InputContainer, options: dict[str, Any] | None
    ) -> av.VideoStream:
        tracks = list_video_tracks(container, self.path)
        if options is None:
            selected = select_video_track(tracks, self.path)
            options = {} if selected.index == tracks[0].index else {"track": selected.index}
            if any(crop := display.read_container_crop(selected)):
                options["crop"] = crop
        self._base_options = dict(options)
        # A missing track implies a different file, which the fingerprint check reports.
        return next((track for track in tracks if track.index == options.get("track")), tracks[0])

    def _probe_stream(self, container: InputContainer, stream: av.VideoStream) -> None:
        context = stream.codec_context
        check_frame_size(self.path, context.width, context.height)
        frames = decode_packets(container.demux(stream), stream, is_legacy=self._is_legacy)
        if (first := next(frames, None)) is None:
            raise DecodeError
        self._probed_timestamps = [get_timestamp(first, container)]
        with suppress(DecodeError):
            next_frames = islice(frames, _PROBE_FRAME_COUNT - 1)
            self._probed_timestamps += [get_timestamp(frame, container) for frame in next_frames]

        assert stream.time_base
        # Convert PyAV's rational type, which lacks some methods of Fraction.
        self.time_base = Fraction(1) * stream.time_base
        self._first_timestamp = self._probed_timestamps[0] or 0
        self.start_time = self._first_timestamp * self.time_base
        self._declared_rate = Fraction(1) * (stream.guessed_rate or 25)
        matrix = display.normalize_matrix(first.colorspace)
        self.color_tags = ColorTags(matrix, first.color_primaries, first.color_trc)
        tags = [stream.metadata, container.metadata, *(s.metadata for s in container.streams)]
        timecodes = (text for tag in tags for key, text in tag.items() if key.lower() == "timecode")
        self.timecode = next(timecodes, None)
        self._stream_index, self._container_format = stream.index, container.format.name
        self._codec_name = codec_name = context.codec.canonical_name
        self._is_interlaced = bool(first.interlaced_frame or context.field_order > 1)
        is_progressive_h264 = codec_name == "h264" and not self._is_interlaced
        is_one_to_one = is_progressive_h264 or codec_name in ("av1", "hevc", "mpeg2video", "vp9")
        is_excluded = self._container_format == "avi" or self._is_legacy
        self._has_frame_per_packet = is_one_to_one and not is_excluded

        self._first_frame, self._first_size = first, (first.width, first.height)
        self._orientation = display.read_orientation(first)
        self._crop = self._base_options.get("crop", [0, 0, 0, 0])
        self._aspect_ratio = Fraction(1) * (stream.sample_aspect_ratio or 1)
        if min(self._get_cropped_size(self._first_size)) < 1:
            raise HvxError(f"{self.path} has crop={self._crop}, which leaves no pixels; check it")
        check_frame_size(self.path, *self._get_display_size(self._first_size))

    def _get_cropped_size(self, coded_size: Size) -> Size:
        top, bottom, left, right = self._crop
        return coded_size[0] - left - right, coded_size[1] - top - bottom

    def _get_display_size(self, coded_size: Size) -> Size:
        aspect_ratio = self._aspect_ratio
        if coded_size != self._first_size:
            aspect_ratio = self._index.aspect_ratios.get(coded_size, aspect_ratio)
        width, height = self._get_cropped_size(coded_size)
        width = display.compute_display_width(width, aspect_ratio)
        return (height, width) if self._orientation[0] else (width, height)

    @cached_property
    def read_options(self) -> dict[str, Any]:  # type: ignore[override]
        """Lazy, because detecting a resolution change builds the packet index."""
        if not self._detects_size or self._index.aspect_ratios.keys() <= {self._first_size}:
            return self._base_options
        sizes = map(self._get_display_size, [self._first_size, *self._index.aspect_ratios])
        largest_size = max(sizes, key=lambda size: size[0] * size[1])
        check_frame_size(self.path, *largest_size)
        return self._base_options | {"size": list(largest_size)}

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        return self.read_options.get("size", self._get_display_size(self._first_size))[0]

    @cached_property
    def height(self) -> int:  # type: ignore[override]
        return self.read_options.get("size", self._get_display_size(self._first_size))[1]

    @cached_property
    def _index(self) -> PacketIndex:
        return build_packet_index(self.path, self._stream_index, self._is_legacy)

    @cached_property
    def _timestamps(self) -> NDArray[np.int64] | None:
        """Each frame's timestamp, or None if only a sequential read can number the frames."""
        probed = self._probed_timestamps
        # VP8 stores its hidden frames in separate packets.
        if not self._index.is_monotonic or self._codec_name == "vp8" or None in probed:
            return None
        timestamps = np.sort(self._index.timestamps)
        timestamps = timestamps[timestamps >= self._first_timestamp]
        is_consistent = timestamps[: len(probed)].tolist() == probed
        if self._has_frame_per_packet and not is_consistent:
            # Damage may have removed some of the probed frames.
            is_consistent = timestamps[np.isin(timestamps, np.array(probed))].tolist() == probed
        if not (is_consistent and np.diff(timestamps).all()):
            return None
        if self._is_legacy:
            return timestamps
        max_gap_ticks = round(MAX_GAP_SECONDS / self.time_base)
        return insert_missing_timestamps(timestamps, self._index.damage_timestamps, max_gap_ticks)

    @property
    def rate(self) -> Fraction:
        timestamps = self._index.timestamps if self._timestamps is None else self._timestamps
        interval_count, span = len(timestamps) - 1, int(np.ptp(timestamps))
        if not (self._index.is_monotonic and span):
            return self._declared_rate
        # Tolerate rounded timestamps and a few dropped frames, which would turn 29.97 into 29.96.
        if abs(interval_count / self._declared_rate / self.time_base - span) <= 0.5 + span / 100:
            return self._declared_rate
        mean_rate = interval_count / (span * self.time_base)
        # Packets that are fields or hidden frames inflate the mean.
        return min(mean_rate, self._declared_rate) if self._timestamps is None else mean_rate

    @cached_property
    def nominal_rate(self) -> Fraction:
        declared = snap_ntsc_rate(self._declared_rate)
        if self._timestamps is None or len(self._timestamps) < 2 or self._matches_rate(declared):
            return declared
        # For a variable frame rate, FFmpeg declares a rate that fits all timestamps, such as 1000.
        median = 1 / (int(np.median(np.diff(self._timestamps))) * self.time_base)
        close_rates = (rate for rate in (declared, *_COMMON_RATES) if abs(rate / median - 1) < 0.03)
        return next(close_rates, Fraction(round(median)) or median)

    @property
    def is_on_frame_grid(self) -> bool:
        return self._matches_rate(self.nominal_rate)

    def _matches_rate(self, rate: Fraction) -> bool:
        """Whether the timestamps are multiples of 1 / `rate`, allowing for dropped frames."""
        if self._timestamps is None:
            return False
        frames_per_tick = float(self.time_base * rate)
        positions = (self._timestamps - self._timestamps[0]) * frames_per_tick
        steps, max_error = np.diff(np.rint(positions)), np.abs(positions - np.rint(positions)).max()
        is_aligned = max_error <= min(1.01 * frames_per_tick, 0.25)
        return bool(is_aligned and (not len(steps) or steps.min() == 1))

    @property
    def has_monotonic_timestamps(self) -> bool:
        """Whether the container's timestamps never decrease, so that a seek is unambiguous."""
        return self._index.is_monotonic

    @property
    def frame_count(self) -> int:
        if self._timestamps is None or not self._index.damage_timestamps:
            return len(self._index.timestamps)
        # Count the packets before the first frame too, as in an undamaged file.
        leading_count = np.sum(np.asarray(self._index.timestamps) < self._timestamps[0])
        return len(self._timestamps) + int(leading_count)

    def frame_at(self, seconds: float) -> int:
        min_seconds = seconds - TIMESTAMP_TOLERANCE_SECONDS
        if self._timestamps is not None:
            frame_seconds = (self._timestamps - self._timestamps[0]) * float(self.time_base)
            if min_seconds <= frame_seconds[-1]:
                return int(np.searchsorted(frame_seconds, min_seconds))
        # The last frames of an AVI have no timestamp, so they must be decoded.
        number = 0 if self._timestamps is None else len(self._timestamps) - 1
        with suppress(DamagedFootage):
            for frame in self._read_coded_frames(number):
                if frame.seconds >= min_seconds:
                    return frame.number
                number = max(number, frame.number + 1)
        return number

    def decode_frames(self, start: int, stop: int | None, sdr: bool) -> Generator[DecodedFrame]:
        return self._decode_range(start, stop, sdr and display.is_hdr(self.color_tags))

    def decode_srgb_frames(self, start: int, stop: int | None) -> Generator[DecodedFrame]:
        to_bt709 = display.is_hdr(self.color_tags) or display.is_wide_gamut(self.color_tags)
        return self._decode_range(start, stop, to_bt709)

    def get_layout(self) -> dict[str, Any]:
        coded = {
            "size": list(self._first_size),
            "crop": self._crop,
            "orientation": list(self._orientation),
            "rotation": self._first_frame.rotation,
        }
        is_resized = self._get_display_size(self._first_size) != self._first_size
        is_transformed = is_resized or any(self._crop) or any(self._orientation)
        is_transformed &= "size" not in self.read_options
        return {"count": self.frame_count, "coded": coded if is_transformed else None}

    def _decode_range(
        self, start: int, stop: int | None, to_bt709: bool
    ) -> Generator[DecodedFrame]:
        if stop is not None and stop <= start:
            return
        # The deinterlacer also needs frame `start - 1`.
        with closing(self._read_coded_frames(max(start - 1, 0))) as coded_frames:
            needed_frames = dropwhile(lambda frame: frame.number < start - 1, coded_frames)
            frames = map(self._normalize_frame, needed_frames)
            for size, segment in groupby(frames, lambda f: (f.image.width, f.image.height)):
                for frame in display.apply_filters(segment, self._build_filters(size, to_bt709)):
                    if frame.number >= start:
                        if self._on_damage == "raise" and frame.number in self.lost_frames:
                            raise self._create_damage_error(frame.number, frame.seconds)
                        yield frame
                    if frame.number + 1 == stop:
                        return

    def _build_filters(self, coded_size: Size, to_bt709: bool) -> list[display.Filter]:
        filters = [display.DEINTERLACE] if self._is_interlaced else []
        if any(self._crop):
            (width, height), (top, _, left, _) = self._get_cropped_size(coded_size), self._crop
            filters.append(("crop", f"{width}:{height}:{left}:{top}:exact=1"))
        filters += display.build_orientation_filters(self._first_frame)
        if "size" in self.read_options:
            size, canvas_size = self._get_display_size(coded_size), (self.width, self.height)
            matrix = display.infer_matrix(self.color_tags.matrix, *canvas_size)
            filters += build_letterbox_filters(size, canvas_size, matrix)
        return filters + (display.build_bt709_filters(self.color_tags) if to_bt709 else [])

    def _normalize_frame(self, frame: DecodedFrame) -> DecodedFrame:
        """Set the YUV matrix, and match frame 0's pixel format and (unless letterboxed) size."""
        image = frame.image
        size = (image.width, image.height) if "size" in self.read_options else self._first_size
        image.colorspace = display.infer_matrix(image.colorspace, *size)
        return frame._replace(image=image.reformat(*size, self._first_frame.format.name))

    def _read_coded_frames(self, start: int) -> Generator[DecodedFrame]:
        """Yield unfiltered frames with increasing times: some before `start`, and all from it."""
        track = Track(
            path=self.path,
            stream_index=self._stream_index,
            container_format=self._container_format,
            codec_name=self._codec_name,
            has_frame_per_packet=self._has_frame_per_packet,
            first_frame=self._first_frame,
            packet_index=self._index,
            time_base=self.time_base,
            first_timestamp=self._first_timestamp,
            nominal_ticks=max(round(1 / self._declared_rate / self.time_base), 1),
            is_legacy=self._is_legacy,
            lost_frames=self._lost_frames,
        )
        if self._timestamps is None:
            frames = SequentialReader(track).read_frames()
        else:
            frames = SeekingReader(track, self._timestamps).read_frames(start)
        next_number, next_seconds = 0, Fraction(0)
        try:
            with closing(frames):
                for frame in frames:
                    next_number, next_seconds = frame.number + 1, frame.seconds + frame.duration
                    yield frame
            if self._index.is_truncated:
                raise DecodeError
        except (av.FFmpegError, DecodeError) as error:
            raise self._create_damage_error(next_number, next_seconds) from error

    def _create_damage_error(self, number: int, seconds: Fraction) -> DamagedFootage:
        return DamagedFootage(
            f"{self.path} is damaged or truncated at frame {number} ({float(seconds):.2f} s); "
            "copy it again, or exclude that range with start= or end="
        )
