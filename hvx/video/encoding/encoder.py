"""Encode a video file on a worker thread, with the source's timestamps."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from hvx.video.encoding.audio import AudioTrackCopier
from hvx.video.encoding.dropped_content import LossReport
from hvx.video.encoding.projection import Projection, read_projection, reserve_tags, write_tags
from hvx.video.encoding.timecode import advance_timecode
from hvx.video.packet_index import get_video_stream, open_container
from hvx.video.source import ColorTags, VideoSource
from hvx.video.streams import list_audio_tracks, list_video_tracks
from hvx.video.video_file import VideoFile


@dataclass(frozen=True)
class Codec:
    name: str
    pixel_format: str
    options: dict[str, str]


H264 = Codec("libx264", "yuv420p", {"preset": "superfast", "crf": "20"})
# For videos that are published, rather than previewed.
H264_HIGH_QUALITY = Codec("libx264", "yuv420p", {"preset": "veryfast", "crf": "17"})
# Over twice as fast as `H264`, with larger files. The parameters recover most of the lost quality.
FAST_X264_OPTIONS = {"preset": "ultrafast", "x264-params": "deblock=0,0:8x8dct=1"}


class VideoEncoder(AbstractContextManager["VideoEncoder"]):
    """Writes a video derived from `video`. Its time 0 is the first frame written.

    Args:
        audio: which of the source's audio tracks to copy.
        timecode: for editing over the source, copy its timecode, and use a constant frame rate if
            its timestamps differ from one only by rounding.
        is_cropped: omit the source's projection.

    Attributes:
        export_name: the name in the log line that lists what the output does not keep. An export of
            several files sets it to None for all but one, to log that line once.
    """

    def __init__(
        self,
        path: Path,
        codec: Codec,
        video: VideoSource,
        *,
        audio: Literal["none", "default", "all"] = "none",
        timecode: bool = False,
        thread_count: int = 4,
        is_cropped: bool = False,
    ) -> None:
        self.export_name: str | None = path.name
        self._path, self._codec, self._video, self._thread_count = path, codec, video, thread_count
        self._audio, self._has_timecode, self._is_cropped = audio, timecode, is_cropped
        self._rate = video.nominal_rate.limit_denominator(3600)
        self._time_base = 1 / self._rate if timecode and video.is_on_frame_grid else video.time_base
        options = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
        if path.suffix != ".webm":
            # MP4 rounds a track's duration to this timescale, so it must represent every tick.
            tick_rate = self._time_base.denominator
            options["movie_timescale"] = str(tick_rate * math.ceil(1000 / tick_rate))
        self._stack = ExitStack()
        self._container = av.open(str(path.absolute()), "w", container_options=options)
        self._stack.enter_context(self._container)
        self._executor = self._stack.enter_context(ThreadPoolExecutor(1))
        self._futures: deque[Future[None]] = deque()
        self._stream: av.VideoStream | None = None
        self._audio_copiers: list[AudioTrackCopier] = []
        self._projection, self._losses = Projection(), LossReport()
        self._durations_by_pts: dict[int, int] = {}
        self._start_time = self._end_time = Fraction(0)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if error_type is not None or self._stream is None:
                return
            self._futures.append(self._executor.submit(self._encode_frame, None, self._end_time))
            for future in self._futures:
                future.result()
            for copier in self._audio_copiers:
                self._losses.content += copier.list_losses()
        write_tags(self._projection, self._path)
        if self.export_name:
            self._losses.log_losses(self.export_name, self._video.path.name)

    def write_frame(
        self, image: av.VideoFrame, color_tags: ColorTags, seconds: Fraction, duration: Fraction
    ) -> None:
        if self._stream is None:
            self._start_time = seconds
            self._add_streams(image, color_tags)
        image.pts = round((seconds - self._start_time) / self._time_base)
        # Without NONE, the encoder would copy the source's keyframe positions.
        image.time_base, image.pict_type = self._time_base, PictureType.NONE
        self._durations_by_pts[image.pts] = max(round(duration / self._time_base), 1)
        self._end_time = seconds + duration
        self._futures.append(self._executor.submit(self._encode_frame, image, self._end_time))
        if len(self._futures) > 2:
            self._futures.popleft().result()

    def _add_streams(self, image: av.VideoFrame, color_tags: ColorTags) -> None:
        # Timecode measures elapsed time, so it also counts dropped frames.
        elapsed_frames = round(self._start_time * self._rate)
        timecode = advance_timecode(self._video.timecode, elapsed_frames, float(self._rate))
        if self._has_timecode and timecode:
            self._container.metadata["timecode"] = timecode
        elif self._video.timecode:
            self._losses.metadata.append("the timecode")
        size: dict[str, Any] = {"width": image.width, "height": image.height}
        name, rate, options = self._codec.name, self._rate, dict(self._codec.options)
        stream = self._container.add_stream(name, rate, options, time_base=self._time_base, **size)
        assert isinstance(stream, av.VideoStream)
        self._stream, context = stream, stream.codec_context
        context.pix_fmt, context.color_range = self._codec.pixel_format, ColorRange.MPEG
        context.colorspace, context.color_primaries = color_tags.matrix, color_tags.primaries
        context.color_trc = color_tags.transfer
        context.thread_type, context.thread_count = "AUTO", self._thread_count
        if isinstance(self._video, VideoFile):
            with open_container(self._video.path) as source:
                self._copy_source_tracks(source, stream)

    def _copy_source_tracks(self, source: InputContainer, stream: av.VideoStream) -> None:
        """Add the audio tracks and the projection of `source`, and record what is omitted."""
        assert isinstance(self._video, VideoFile)
        first_index = list_video_tracks(source, self._video.path)[0].index
        video_track = get_video_stream(source, self._video.read_options.get("track", first_index))
        track_limit = {"none": 0, "default": 1, "all": None}[self._audio]
        audio_indices = [track.index for track in list_audio_tracks(source)[:track_limit]]
        for index in audio_indices:
            copier = AudioTrackCopier(self._video, index, self._container, self._start_time)
            self._stack.callback(copier.close)
            self._audio_copiers.append(copier)
        if self._audio_copiers:
            self._audio_copiers[0].stream.disposition |= Disposition.default
        self._losses.add_dropped_content(source, {video_track.index, *audio_indices})
        projection = read_projection(video_track)
        self._losses.content += projection.unsupported
        if not self._is_cropped:
            self._projection = projection
            reserve_tags(projection, stream)
        elif projection.box_type or projection.stereo_mode:
            self._losses.content.append("the projection tag")

    def _encode_frame(self, image: av.VideoFrame | None, end_time: Fraction) -> None:
        """Mux `image` and the audio up to `end_time`. None flushes the encoder."""
        assert self._stream
        for packet in self._stream.encode(image):
            packet.duration = self._durations_by_pts.pop(packet.pts or 0, 0)
            self._container.mux(packet)
        for copier in self._audio_copiers:
            copier.copy_packets(end_time, is_last=image is None)
