"""Record a source in a subprocess, and read the recording while it is being written."""

import json
import os
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import asdict
from fractions import Fraction
from io import BufferedIOBase
from itertools import dropwhile, pairwise
from pathlib import Path
from statistics import median
from threading import Event, Thread
from typing import NamedTuple

import av

from hvx.errors import HvxError
from hvx.video.capture import LiveSource
from hvx.video.source import DecodedFrame
from hvx.video.video_file import VideoFile

STALL_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.05


class Keyframe(NamedTuple):
    """`pts` is in milliseconds, and `offset` is the file's size before the frame was written."""

    number: int
    pts: int
    offset: int


class Gap(NamedTuple):
    """Frames that did not arrive, before frame `frame` and from `seconds` into the recording.

    `duration` is in seconds, or None if the source's timestamps restarted.
    """

    frame: int
    seconds: float
    duration: float | None


class RecordingOutcome(NamedTuple):
    """`failure` is empty after a normal end, and otherwise follows the source's label in a message.

    `is_truncated` is set if the protocol has an end marker, as HLS does, and failed before it.
    """

    frame_count: int
    seconds: float
    failure: str
    is_truncated: bool = False


class Recorder:
    """Records from construction until the source ends, `end_seconds`, or `request_stop`.

    `on_exit` and `on_gap` are called on another thread.
    """

    def __init__(
        self,
        source: LiveSource,
        path: Path,
        end_seconds: float | None,
        on_exit: Callable[[RecordingOutcome], None],
        on_gap: Callable[[Gap], None],
    ) -> None:
        self.path, self.label, self._on_exit, self._on_gap = path, source.label, on_exit, on_gap
        self.keyframes, self.gaps = list[Keyframe](), list[Gap]()
        self.finished, self.is_stopped = Event(), False
        self.outcome = RecordingOutcome(0, 0, "failed (the recording process exited unexpectedly)")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hvx.video.capture"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # FFmpeg's log may contain the URL.
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._send_line(json.dumps([asdict(source), str(path), end_seconds, STALL_TIMEOUT_SECONDS]))
        Thread(target=self._read_events, daemon=True).start()

    @property
    def frame_count(self) -> int:
        """The number of recorded frames; up to one second behind while recording."""
        return self.outcome.frame_count or (self.keyframes[-1].number + 1 if self.keyframes else 0)

    def request_stop(self) -> None:
        self.is_stopped = True
        self._send_line("")

    def wait_for_exit(self, until: Callable[[], bool] = lambda: False) -> None:
        # Poll, because Ctrl-C cannot interrupt an unbounded wait on Windows.
        while not until() and not self.finished.wait(_POLL_SECONDS):
            pass

    def has_first_gop(self) -> bool:
        """Whether the first GOP, of one second, is on disk."""
        return len(self.keyframes) > 1 and self.keyframes[-1].offset > self.keyframes[0].offset

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(line.encode() + b"\n")

    def _read_events(self) -> None:
        assert self._process.stdout
        try:
            with self._process:
                for event in map(json.loads, self._process.stdout):
                    if "keyframe" in event:
                        self.keyframes.append(keyframe := Keyframe(*event["keyframe"]))
                        self.outcome = self.outcome._replace(seconds=keyframe.pts / 1000)
                    elif "gap" in event:
                        self.gaps.append(gap := Gap(*event["gap"]))
                        self._on_gap(gap)
                    else:
                        self.outcome = RecordingOutcome(*event["outcome"])
            self._on_exit(self.outcome)
        finally:
            self.finished.set()


class GrowingVideoFile(VideoFile):
    """A recording in progress, which yields the same frames as the finished file will.

    A read blocks at the end of the written data. The frame count and fingerprint are undefined.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.path, {})
        self.recorder = recorder
        # The largest frame size is not known yet, so frames are letterboxed into the first.
        self.read_options = {"size": [self.width, self.height]}

    def _get_display_size(self, coded_size: tuple[int, int]) -> tuple[int, int]:
        """A recording is upright and has square pixels, so this needs no packet index."""
        return coded_size

    @property
    def rate(self) -> Fraction:
        """The declared rate, or the measured one if lower. Bursts inflate the measured rate."""
        declared = self._declared_rate
        intervals = [(end or 0) - (start or 0) for start, end in pairwise(self._probed_timestamps)]
        measured = 1 / (round(median(intervals)) * self.time_base) if intervals else declared
        return measured if measured < 0.8 * declared else declared

    def _read_coded_frames(self, start: int) -> Generator[DecodedFrame]:
        keyframes, origin = self.recorder.keyframes, self._first_timestamp
        keyframe = keyframes[bisect_right(keyframes, start, key=lambda item: item.number) - 1]
        try:
            with (
                self.path.open("rb") as file,
                av.open(_TailReader(file, keyframe.offset, self.recorder), "r", "matroska") as mkv,
            ):
                packets = mkv.demux(mkv.streams.video[0])
                packets = dropwhile(lambda p: (p.pts or 0) - origin < keyframe.pts, packets)
                frames = (frame for packet in packets for frame in packet.decode())
                for number, frame in enumerate(frames, keyframe.number):
                    seconds = ((frame.pts or 0) - origin) * self.time_base
                    yield DecodedFrame(number, seconds, 1 / self._declared_rate, frame)
        except av.FFmpegError as error:
            raise HvxError(f"cannot read {self.path}: {error.strerror}; check its disk") from error


class _TailReader:
    """Reads the file's header, then everything from `offset`, which is the start of a cluster.

    Matroska writes its index last, so FFmpeg could seek only by reading from the start.
    """

    def __init__(self, file: BufferedIOBase, offset: int, recorder: Recorder) -> None:
        self._file, self._recorder = file, recorder
        self._header = file.read(recorder.keyframes[0].offset)
        file.seek(offset)

    def read(self, size: int) -> bytes:
        data, self._header = self._header[:size], self._header[size:]
        while not data and not (data := self._file.read(size)):
            if self._recorder.finished.wait(_POLL_SECONDS):
                return self._file.read(size)
        return data
