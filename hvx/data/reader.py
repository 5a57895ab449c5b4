"""Decode clips from the sources of results."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hvx.data.results import DatasetResult
from hvx.errors import HvxError
from hvx.results.recorded_source import SourceMismatchError, compute_stamp, open_recorded_source
from hvx.video.source import VideoSource
from hvx.video.video_file import VideoFile

# Opening a video scans its packets, so sources are cached. They hold no file descriptor.
_MAX_CACHED_SOURCES = 256
# A seek decodes from the preceding I-frame, which usually costs more than this many frames.
_MAX_SKIPPED_FRAMES = 48


class _Decoder:
    """Decodes consecutive clips of one source, on a dedicated thread."""

    def __init__(self, result: DatasetResult, source: VideoSource, start: int, stop: int) -> None:
        self.directory, self.position = result.directory, start
        self._frames = source.read(start, stop)
        self._executor = ThreadPoolExecutor(1)
        self._last_clip, self._failed = range(0), False
        self._buffer: dict[int, Tensor] = {}

    def can_read(self, frames: range) -> bool:
        if self._failed or frames.start > self.position + _MAX_SKIPPED_FRAMES:
            return False
        return all(number in self._last_clip for number in frames if number < self.position)

    def read_clip(self, frames: range) -> Future[Tensor]:
        count = max(frames.stop - self.position, 0)
        self._last_clip, self.position = frames, self.position + count
        return self._executor.submit(self._decode_frames, frames, count)

    def _decode_frames(self, frames: range, count: int) -> Tensor:
        buffer = self._buffer = {n: pixels for n, pixels in self._buffer.items() if n in frames}
        try:
            for frame in islice(self._frames, count):
                if frame.number in frames:
                    buffer[frame.number] = frame.pixels
        except Exception:
            self._failed = True
            raise
        # NumPy allocates huge pages, which cause fewer page faults.
        pixels = np.stack([buffer[number].permute(1, 2, 0).numpy() for number in frames])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)


class ClipReader:
    """Keeps up to `max_decoders` decoders open, so that consecutive clips need no seek."""

    def __init__(self) -> None:
        self.max_decoders = 1
        self._sources: dict[Path, VideoSource] = {}
        # A copied source has a new stamp. Record it, so that the copy is hashed only once.
        self._verified_stamps: dict[Path, str] = {}
        # Keyed by pid, because a forked worker must neither use nor close its parent's decoders.
        self._idle_decoders: dict[int, list[_Decoder]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ClipReader, ()

    def read_clip(self, result: DatasetResult, frames: range) -> Future[Tensor]:
        """Start decoding uint8 (T, 3, H, W) frames, channels-last, which resizes fastest."""
        idle = self._idle_decoders.setdefault(os.getpid(), [])
        if usable := [d for d in idle if d.directory == result.directory and d.can_read(frames)]:
            decoder = max(usable, key=lambda decoder: decoder.position)
            idle.remove(decoder)
        elif isinstance(source := self._get_source(result), VideoFile):
            decoder = _Decoder(result, source, frames.start, result.volumes.stop)
        else:
            return _Decoder(result, source, frames.start, frames.stop).read_clip(frames)
        idle[:] = [*idle, decoder][-self.max_decoders :]
        return decoder.read_clip(frames)

    def _get_source(self, result: DatasetResult) -> VideoSource:
        source = self._sources.pop(result.directory, None) or self._open_source(result)
        self._sources[result.directory] = source
        if len(self._sources) > _MAX_CACHED_SOURCES:
            del self._sources[next(iter(self._sources))]
        return source

    def _open_source(self, result: DatasetResult) -> VideoSource:
        stamp = self._verified_stamps.get(result.directory)
        try:
            with closing(result.volumes.store) as store:
                source = open_recorded_source(store, result.source, stamp)
        except SourceMismatchError:
            raise HvxError(
                f"{result.source} is not the source of {result.directory}; "
                "map the recorded path to its current location with sources="
            ) from None
        self._verified_stamps[result.directory] = compute_stamp(source.files)
        return source
