"""Random access to frames, for a correction that propagates in either direction."""

from dataclasses import dataclass
from itertools import islice

import torch

from hvx.errors import HvxError
from hvx.results.volumes import Volumes
from hvx.runtime.chunks import Chunk, FrameReader
from hvx.runtime.crops import upload_tensor

_READAHEAD_FRAMES = 16  # Backward propagation needs one seek per chunk.
_READAHEAD_PIXELS = 100_000_000  # The limit for large frames


@dataclass
class FrameCache:
    read_frames: FrameReader
    volumes: Volumes
    device: torch.device
    _chunk: Chunk | None = None

    def get_chunk(self, origin: int, target: int) -> Chunk:
        """Return a chunk with the frames from `origin` to `target`. Read ahead past `target`."""
        start, stop, volumes = min(origin, target), max(origin, target) + 1, self.volumes
        if self._chunk is None or start < self._chunk.start or stop > self._chunk.stop:
            count = min(_READAHEAD_FRAMES, _READAHEAD_PIXELS // (volumes.width * volumes.height))
            start = max(start - count * (target < origin), volumes.start)
            stop = min(stop + count * (target > origin), volumes.stop)
            self._chunk = None
            decoded = islice(self.read_frames(start), stop - start)
            frames = [upload_tensor(frame, self.device) for frame in decoded]
            if len(frames) < stop - start:
                raise HvxError(f"the source ends at frame {start + len(frames)}; check source=")
            self._chunk = Chunk(
                frames, start, start, stop, volumes.start, volumes.fps, is_last=False
            )
        return self._chunk
