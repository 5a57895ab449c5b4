"""Receive and decode the video and audio frames of a camera or a stream."""

import errno
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from queue import Empty, Queue
from threading import Event, Thread
from typing import NamedTuple

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Discard

from hvx.video.capture import LiveSource
from hvx.video.capture.connection import CaptureError, Connection
from hvx.video.streams import list_audio_tracks

_MAX_QUEUED_FRAMES = 48

# A frame with its timestamp in seconds on the source's clock.
type TimedFrame = tuple[Fraction | None, av.VideoFrame | av.AudioFrame]


class StreamFormat(NamedTuple):
    rate: Fraction
    sample_aspect_ratio: Fraction
    audio_channel_count: int


class Receiver:
    """Reads on a thread that is never joined, since a blocked camera read is uninterruptible.

    `format` is set before the first frame is yielded.
    """

    format: StreamFormat

    def __init__(self, source: LiveSource, timeout: float, stop_event: Event) -> None:
        self._source, self._timeout, self._stop_event = source, timeout, stop_event
        self.connection = Connection(source, timeout)
        self._queue: Queue[TimedFrame | Exception | None] = Queue(_MAX_QUEUED_FRAMES)
        Thread(target=self._read_source, daemon=True).start()

    def __iter__(self) -> Iterator[TimedFrame]:
        """Yield frames until the source ends or `stop_event` is set."""
        # Allow an extra timeout for connecting and for the first keyframe.
        last_video_time = time.monotonic() + self._timeout
        while not self._stop_event.is_set():
            with suppress(Empty):
                if (item := self._queue.get(timeout=0.1)) is None:
                    return
                if isinstance(item, Exception):
                    raise item
                # Time spent in a stalled consumer does not count toward the timeout.
                is_video = isinstance(item[1], av.VideoFrame)
                idle_seconds = 0 if is_video else time.monotonic() - last_video_time
                yield item
                last_video_time = time.monotonic() - idle_seconds
            # Let FFmpeg's timeout expire first where it works, since that flushes the decoder.
            if time.monotonic() - last_video_time > self.connection.stall_timeout + 1:
                raise self._create_timeout_error()
        for _ in range(self._queue.qsize()):
            if isinstance(item := self._queue.get(), tuple):
                yield item

    def _create_timeout_error(self) -> CaptureError:
        return CaptureError(f"sent no video frame for {self.connection.stall_timeout:g} s")

    def _read_source(self) -> None:
        try:
            self.connection.read_containers(self._enqueue_frames)
        except TimeoutError:
            self._queue.put(self._create_timeout_error())
        except av.FFmpegError as error:
            # `str(error)` contains the URL.
            self._queue.put(CaptureError(f"failed ({error.strerror})"))
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(None)

    def _enqueue_frames(self, container: InputContainer) -> None:
        video = container.streams.best("video")
        audio = next(iter(list_audio_tracks(container)), None)
        if not isinstance(video, av.VideoStream) or not video.codec_context:
            raise CaptureError("has no video that FFmpeg can decode")
        streams = {stream.index: stream for stream in (video, audio) if stream}
        # The HLS demuxer would otherwise download every variant.
        for stream in container.streams:
            stream.discard = Discard.default if stream.index in streams else Discard.all
        rate = Fraction(1) * (video.guessed_rate or 0)
        self.format = StreamFormat(
            rate.limit_denominator(1001) if Fraction(1, 60) <= rate <= 240 else Fraction(25),
            Fraction(1) * (video.sample_aspect_ratio or 1),
            audio.codec_context.channels if audio else 0,
        )
        video.codec_context.thread_type = "SLICE"
        # Multipart JPEG has no timestamps, and FFmpeg generates them at 25 fps.
        is_live = (container.size or 0) <= 0
        uses_arrival_time = is_live and Flags.no_timestamps in Flags(container.format.flags)

        def decode_packet(
            stream: av.VideoStream | av.AudioStream, packet: av.Packet | None
        ) -> None:
            # Skip a frame that packet loss has made undecodable, and keep recording.
            with suppress(av.FFmpegError):
                for frame in stream.decode(packet):
                    frame.time_base = stream.time_base
                    seconds = None if frame.pts is None else Fraction(frame.pts) * frame.time_base
                    timestamp = Fraction(time.monotonic()) if uses_arrival_time else seconds
                    self._queue.put((timestamp, frame))

        try:
            while True:
                # AVFoundation returns EAGAIN between frames.
                with suppress(av.BlockingIOError):
                    for packet in container.demux(*streams.values()):
                        if packet.size:
                            decode_packet(streams[packet.stream_index], packet)
                    return
                time.sleep(0.005)
        except av.FFmpegError as error:
            # A stream of unknown length ends by closing its connection, which FFmpeg reports as
            # EIO. A camera or a UDP socket has no connection to close.
            is_udp = self._source.directory_prefix in ("udp", "rtp")
            if error.errno != errno.EIO or self._source.format or is_udp or not is_live:
                raise
        finally:
            decode_packet(video, None)
