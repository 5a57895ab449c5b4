"""A clip of frames that the caller passes as an array or an iterable."""

from collections.abc import Generator
from itertools import chain
from typing import Any

import torch

from hvx.config import Config
from hvx.errors import HvxError
from hvx.jobs.clip import Clip, hash_tensor
from hvx.video.in_memory_frames import InMemoryFrames
from hvx.video.loading import parse_rate
from hvx.video.source import Frame


class InMemoryClip(Clip):
    """`frames` is any value that `InMemoryFrames` accepts."""

    def __init__(self, frames: Any, config: Config) -> None:
        super().__init__(config)
        rate = parse_rate(25 if config.fps is None else config.fps)
        self.fps = config.fps if isinstance(config.fps, float) else float(rate)
        self._frames = InMemoryFrames(frames)
        self.is_seekable = self._frames.frame_count is not None
        if config.start or config.end or (config.prompts and not self.is_seekable):
            raise HvxError("start= and end= need a file, and prompts= a file, an array or a list")
        iterator = self._frames.read_frames()
        if (first_frame := next(iterator, None)) is None:
            raise HvxError("there are no frames to read")
        self._first_frame, self._iterator = first_frame, chain([first_frame], iterator)
        self.height, self.width = first_frame.shape[1:]
        self.load_detections(self.get_frame_count())

    def get_frame_count(self) -> int | None:
        return self._frames.frame_count

    def compute_fingerprint(self) -> str:
        """Hash a subsample: an in-memory result does not justify hashing every pixel."""
        if (count := self.get_frame_count()) is None:
            return hash_tensor(self._first_frame)
        sample = (next(self._frames.read_frames(n)) for n in range(0, count, count // 8 + 1))
        return hash_tensor(torch.stack([frame[:, ::8, ::8] for frame in sample]))

    def read_frames(self, start: int) -> Generator[Frame]:
        iterator = self._frames.read_frames(start) if self.is_seekable else self._iterator
        for number, pixels in enumerate(iterator, start):
            yield Frame(number, number / self.fps, pixels)
