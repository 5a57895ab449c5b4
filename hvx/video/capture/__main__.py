"""The recording process, isolated so that inference, imports or a crash in hvx cannot block it.

It reads its arguments as one JSON line from stdin, which keeps the URL out of its command line, and
stops at any further input or at EOF. It writes events to stdout as JSON lines, for `Recorder`.
"""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from threading import Event, Thread

import av

from hvx.errors import HvxError
from hvx.video import display
from hvx.video.capture import LiveSource
from hvx.video.capture.connection import CaptureError
from hvx.video.capture.receiver import Receiver
from hvx.video.capture.writer import LOSSY, RecordingWriter
from hvx.video.encoding.conversion import FrameConverter, pad_to_even_size
from hvx.video.source import TIMESTAMP_TOLERANCE_SECONDS, ColorTags, DecodedFrame, check_frame_size

_TIME_BASE = Fraction(1, 1000)
# A frame interval is a gap if it exceeds the expected one by this many seconds and by this factor.
_MIN_GAP_SECONDS, _MIN_GAP_FACTOR = 0.25, 2.5


class RecordingSession:
    """Writes the received frames as displayed, with timestamps that start at 0 and increase.

    A timestamp that jumps by `max_gap` seconds is a clock discontinuity: a real gap would time out.
    """

    def __init__(self, receiver: Receiver, path: Path, end: float | None, max_gap: float) -> None:
        self._receiver, self._path, self._end, self._max_gap = receiver, path, end, max_gap
        self._pending_audio: list[av.AudioFrame] = []
        self.frame_count, self.seconds, self.failure = 0, 0.0, ""

    def record_frames(self) -> None:
        writer = None
        with ExitStack() as stack:
            for frame, color_tags in self._convert_frames():
                image, (rate, _, channel_count) = frame.image, self._receiver.format
                if not writer:
                    video_format = (image.width, image.height), color_tags, rate, _TIME_BASE
                    writer = RecordingWriter(self._path, LOSSY, *video_format, channel_count)
                    stack.enter_context(closing(writer))
                while self._pending_audio:
                    writer.write_audio(self._pending_audio.pop(0))
                pts, offset = int(frame.seconds / _TIME_BASE), self._path.stat().st_size
                if writer.write_frame(image, pts):
                    emit_event(keyframe=[frame.number, pts, offset])
                self.frame_count = writer.frame_count
                self.seconds = float(frame.seconds + frame.duration)

    def _convert_frames(self) -> Iterator[tuple[DecodedFrame, ColorTags]]:
        """Yield each frame upright and at its display size, with its color tags."""
        # A filter graph accepts one frame size and pixel format.
        get_format = attrgetter("image.width", "image.height", "image.format.name")
        for _, frames in groupby(self._receive_frames(), get_format):
            first = next(frames)
            image, aspect_ratio = first.image, self._receiver.format.sample_aspect_ratio
            color_tags = ColorTags(image.colorspace, image.color_primaries, image.color_trc)
            filters = [display.DEINTERLACE] if image.interlaced_frame else []
            filters += display.build_orientation_filters(image)
            filters += display.build_bt709_filters(color_tags) if display.is_hdr(color_tags) else []
            size = display.compute_display_width(image.width, aspect_ratio), image.height
            size = size[::-1] if display.read_orientation(image)[0] else size
            check_frame_size(Path("a frame"), *size)
            converter = FrameConverter(color_tags, LOSSY.pixel_format, True)
            for frame in display.apply_filters(chain([first], frames), filters):
                converted = pad_to_even_size(converter(frame.image, *size))
                yield frame._replace(image=converted), converter.color

    def _receive_frames(self) -> Iterator[DecodedFrame]:
        """Yield the video frames, queue the audio between them, and report gaps."""
        number, first_size = 0, None
        # `seconds` is the last frame's time in the recording, which is `origin` behind the source.
        seconds = origin = previous_interval = Fraction(0)
        try:
            for timestamp, frame in self._receiver:
                elapsed = timestamp - origin - seconds if number and timestamp is not None else None
                if isinstance(frame, av.AudioFrame):
                    # Audio on a different clock would be padded with hours of silence.
                    if elapsed is not None and abs(elapsed) < self._max_gap:
                        frame.pts = round((seconds + elapsed) / frame.time_base)
                        self._pending_audio.append(frame)
                    continue
                period = 1 / self._receiver.format.rate
                next_seconds = seconds + period if number else seconds
                interval = period if elapsed is None else elapsed
                # The declared rate of a source may be higher than its actual rate.
                expected = max(period, previous_interval) if number > 1 else interval
                is_gap = interval > max(expected * _MIN_GAP_FACTOR, expected + _MIN_GAP_SECONDS)
                if is_gap or interval <= -1:
                    gap_seconds = float(interval - period) if is_gap else None
                    emit_event(gap=[number, float(next_seconds), gap_seconds])
                previous_interval = interval
                if elapsed is not None and -1 < elapsed < self._max_gap:
                    next_seconds = seconds + elapsed
                elif timestamp is not None:
                    # The first frame, or the sender has restarted its clock.
                    origin = timestamp - next_seconds
                min_seconds = seconds + _TIME_BASE * bool(number)
                seconds = max(round(next_seconds / _TIME_BASE) * _TIME_BASE, min_seconds)
                if self._end is not None and seconds >= self._end - TIMESTAMP_TOLERANCE_SECONDS:
                    return
                first_size = first_size or (frame.width, frame.height)
                frame.colorspace = display.infer_matrix(frame.colorspace, *first_size)
                yield DecodedFrame(number, seconds, period, frame)
                number += 1
        except CaptureError as error:
            self.failure = str(error)


def emit_event(**event: object) -> None:
    # If the parent process has been killed, the recording must still be closed.
    with suppress(OSError):
        os.write(1, json.dumps(event).encode() + b"\n")


def main() -> None:
    stop_event = Event()
    # A terminal signals both processes, and the parent handles the signal.
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    source_fields, path, end_seconds, timeout = json.loads(sys.stdin.buffer.readline())

    def wait_for_stop_request() -> None:
        sys.stdin.buffer.read(1)
        stop_event.set()

    Thread(target=wait_for_stop_request, daemon=True).start()
    receiver = Receiver(LiveSource(**source_fields), timeout, stop_event)
    session = RecordingSession(receiver, Path(path), end_seconds, 3 * timeout)
    try:
        session.record_frames()
    except HvxError as error:
        session.failure = f"cannot be recorded ({error})"
    except Exception as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        session.failure = f"could not be written ({cause})"
    is_truncated = bool(session.failure) and receiver.connection.has_end_marker
    emit_event(outcome=[session.frame_count, session.seconds, session.failure, is_truncated])
    # The receiver's thread may be blocked forever.
    os._exit(0)


if __name__ == "__main__":
    main()
