"""`VideoSource`, the interface of video files and image sequences, and its frame types."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import av
from av.video.reformatter import VideoReformatter

from hvx.errors import HvxError

if TYPE_CHECKING:
    from torch import Tensor

_MAX_SIDE_PIXELS, _MAX_PIXEL_COUNT = 8192, 8192 * 4320
# Matroska rounds timestamps to milliseconds, so a timestamp may be this much too low.
TIMESTAMP_TOLERANCE_SECONDS = 0.0006


class DamagedFootage(HvxError):
    """The source is damaged or truncated. The frames before the damage have been yielded."""


class Frame(NamedTuple):
    """The source's frame number, seconds since frame 0, and uint8 (3, H, W) RGB as displayed."""

    number: int
    seconds: float
    pixels: "Tensor"


class DecodedFrame(NamedTuple):
    """An upright, progressive frame in the source's pixel format and sample aspect ratio."""

    number: int
    seconds: Fraction
    duration: Fraction
    image: av.VideoFrame


@dataclass(frozen=True)
class ColorTags:
    """FFmpeg's color tags; 2 means unspecified."""

    matrix: int = 2
    primaries: int = 2
    transfer: int = 2


class VideoSource(ABC):
    """A sequence of frames, as a player displays them.

    Attributes:
        width, height: the display size, after rotation and with square pixels.
        time_base: the unit of the timestamps, in seconds.
        start_time: the container's timestamp of frame 0, in seconds; aligns the audio.
        timecode: of frame 0, if the file has one.
        read_options: `track`, `crop`, `size`, `animated` and `fps`. A result stores them, so that
            its masks always match the same frames. If empty, a video is its first track, uncropped
            and stretched to its first frame's size, and an image is one frame of 1/25 s.
        lost_frames: the numbers of the frames read so far that are black placeholders.
    """

    path: Path
    files: Sequence[Path]
    width: int
    height: int
    time_base: Fraction
    read_options: dict[str, Any]
    start_time = Fraction(0)
    color_tags = ColorTags()
    timecode: str | None = None
    lost_frames: Set[int] = frozenset()
    _fingerprint: str | None = None

    @property
    @abstractmethod
    def rate(self) -> Fraction:
        """Frames per second; the mean, if the frame rate is variable."""

    @property
    def fps(self) -> float:
        return float(self.rate)

    @property
    def nominal_rate(self) -> Fraction:
        """The frame rate that the camera was set to, which is also the timecode's."""
        return self.rate

    @property
    def is_on_frame_grid(self) -> bool:
        """Whether every timestamp is a multiple of 1 / `nominal_rate`, up to rounding."""
        return True

    @property
    @abstractmethod
    def frame_count(self) -> int:
        """The expected number of frames."""

    @abstractmethod
    def frame_at(self, seconds: float) -> int:
        """Return the number of the first frame at or after `seconds`, or else the frame count."""

    @abstractmethod
    def decode_frames(self, start: int, stop: int | None, sdr: bool) -> Generator[DecodedFrame]:
        """Yield the frames in [`start`, `stop`). If `sdr`, tone-map HDR."""

    def decode_srgb_frames(self, start: int, stop: int | None) -> Generator[DecodedFrame]:
        """Yield SDR frames in the sRGB gamut, for output formats that have no color tags."""
        return self.decode_frames(start, stop, sdr=True)

    @abstractmethod
    def get_layout(self) -> dict[str, Any]:
        """Return how the files store the frames, as JSON for the annotation exports.

        `count` is the frame count, `names` lists the file names if each frame is a file, and
        `coded` describes a video's coded frame if that differs from the displayed frame.
        """

    def get_fingerprint(self) -> str:
        """Return the cached SHA-256 of the files' content, which is independent of their paths."""
        if self._fingerprint is None:
            digest = hashlib.sha256()
            for path in self.files:
                try:
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
                except OSError as error:
                    message = f"cannot read {path}: {error.strerror}; check the file"
                    raise HvxError(message) from error
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def read(self, start: int = 0, stop: int | None = None) -> Generator[Frame]:
        """Yield the frames in [`start`, `stop`), prefetched on another thread."""
        return prefetch_items(self._decode_rgb_frames(start, stop))

    def _decode_rgb_frames(self, start: int, stop: int | None) -> Generator[Frame]:
        # Imported lazily: exports decode without torch, which is slow to import.
        import torch

        scaler = VideoReformatter()
        for number, seconds, _, image in self.decode_frames(start, stop, sdr=True):
            rgb = scaler.reformat(image, self.width, self.height, "rgb24", threads=1)
            # If no conversion was needed, the buffer may be the decoder's reference frame.
            rgb.make_writable()
            yield Frame(number, float(seconds), torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1))


def snap_ntsc_rate(rate: Fraction) -> Fraction:
    """Return the exact NTSC rate if `rate` is a rounded one: 29.97 becomes 30000/1001."""
    ntsc_rate = Fraction(1000 * math.ceil(rate), 1001)
    return ntsc_rate if rate > 20 and abs(rate - ntsc_rate) < 0.005 else rate


def check_frame_size(path: Path, width: int, height: int) -> None:
    if max(width, height) > _MAX_SIDE_PIXELS or width * height > _MAX_PIXEL_COUNT:
        raise HvxError(f"{path} is {width}×{height}, above the limit of 8192×4320; scale it down")


def prefetch_items[T](items: Generator[T], depth: int = 3) -> Generator[T]:
    """Run `items` on another thread, up to `depth` items ahead. Errors are raised in order."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
