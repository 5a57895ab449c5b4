"""Split a stream of frames into overlapping chunks on a fixed grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import torch
from torch import Tensor

from hvx.runtime.capacity import MAX_BATCH_SIZE
from hvx.runtime.crops import upload_tensor

# History bounds backtracking; the lookahead distinguishes flashes and dissolves from cuts.
CHUNK_FRAMES, HISTORY_FRAMES, LOOKAHEAD_FRAMES = 48, 32, 8
# Larger frames get shorter chunks, so that a chunk holds at most about this many pixels.
_MAX_CHUNK_PIXELS = 400_000_000

# Yields the uint8 (3, H, W) frames of the source, starting at a frame index.
type FrameReader = Callable[[int], Iterator[Tensor]]


@dataclass(frozen=True)
class Chunk:
    """Frames `start` to `stop`, with history and lookahead. Index it by source frame number.

    Attributes:
        frames: uint8 (3, H, W), starting at frame `buffer_start`.
        run_start: the first frame of the whole run.
        is_last: whether the source ends at `stop`.
        batch_size: the SAM crops that fit on the device. Other batch sizes derive from it.
    """

    frames: list[Tensor]
    buffer_start: int
    start: int
    stop: int
    run_start: int
    fps: float
    is_last: bool
    batch_size: int = MAX_BATCH_SIZE

    def __getitem__(self, frame: int) -> Tensor:
        return self.frames[frame - self.buffer_start]

    def split_at_shots(self, shots: list[int]) -> list[range]:
        """Split the range `start` to `stop` at the first frames of `shots`."""
        return [range(*bounds) for bounds in pairwise(sorted({self.start, *shots, self.stop}))]

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of a frame."""
        return self.frames[0].shape[2], self.frames[0].shape[1]


def read_chunks(
    read: FrameReader, run_start: int, start: int, fps: float, device: torch.device
) -> Iterator[Chunk]:
    """Yield the chunks from frame `start` on. A reader's error is raised after the last of them."""
    buffer_start = max(run_start, start - HISTORY_FRAMES)
    errors: list[Exception] = []

    def read_frames() -> Iterator[Tensor]:
        try:
            yield from read(buffer_start)
        except Exception as error:
            errors.append(error)

    source = (upload_tensor(frame, device) for frame in read_frames())
    buffer = list(islice(source, 1))
    pixels = buffer[0][0].numel() if buffer else 1
    buffer_pixels = (CHUNK_FRAMES + HISTORY_FRAMES + LOOKAHEAD_FRAMES) * pixels
    divisor = min(1 + buffer_pixels // _MAX_CHUNK_PIXELS, 4)
    while True:
        # The first chunk is one longer, so that every chunk ends on a multiple of its length.
        stop = start + CHUNK_FRAMES // divisor + (start == run_start)
        expired_count = max(start - HISTORY_FRAMES // divisor - buffer_start, 0)
        length = stop + LOOKAHEAD_FRAMES // divisor - buffer_start
        buffer = list(islice(chain(buffer, source), expired_count, length))
        buffer_start += expired_count
        end = buffer_start + len(buffer)
        if end <= start:
            break
        yield Chunk(buffer, buffer_start, start, min(stop, end), run_start, fps, end <= stop)
        start = stop
    if errors:
        raise errors[0]
