"""An image or a directory of images as a `VideoSource`."""

import logging
import math
import re
from collections.abc import Generator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from hvx.errors import HvxError
from hvx.video.image_file import ImagePage, count_pages
from hvx.video.source import TIMESTAMP_TOLERANCE_SECONDS, DamagedFootage, DecodedFrame, VideoSource

DEFAULT_RATE = Fraction(25)
_WHITE_LEVEL_SAMPLE_COUNT = 6

log = logging.getLogger(__name__)


class ImageSequence(VideoSource):
    """Images in natural sort order, or the pages of one TIFF.

    `page_count` pages are read from each file. If it is None, a multi-page file is an error.
    """

    def __init__(self, path: Path, files: list[Path], rate: Fraction, page_count: int | None):
        if not files:
            raise HvxError(f"{path} has no images; pass a video or a directory of numbered images")
        self.path, self.time_base, self._page_count = path, 1 / rate, page_count
        self.files = _sort_frame_files(files)
        self._pages = list(product(self.files, range(page_count or 1)))
        self.read_options = {} if rate == DEFAULT_RATE else {"fps": str(rate)}
        if len(self._pages) > len(files):
            self.read_options["animated"] = True
        first_image = ImagePage(*self._pages[0]).convert_to_srgb()
        self.width, self.height = first_image.width, first_image.height

    @property
    def rate(self) -> Fraction:
        return 1 / self.time_base

    @property
    def frame_count(self) -> int:
        return len(self._pages)

    def frame_at(self, seconds: float) -> int:
        return min(math.ceil((seconds - TIMESTAMP_TOLERANCE_SECONDS) * self.fps), self.frame_count)

    def decode_frames(self, start: int, stop: int | None, sdr: bool) -> Generator[DecodedFrame]:
        for number, (file, page_index) in enumerate(self._pages[start:stop], start):
            if self._page_count is None and count_pages(file) > 1:
                raise DamagedFootage(
                    f"{file} (frame {number}) contains several frames; "
                    "move it out of the directory, and pass it as a separate input"
                )
            page = ImagePage(file, page_index)
            image = page.convert_to_srgb(page.white_level and self._white_level)
            if (image.width, image.height) != (self.width, self.height):
                raise DamagedFootage(
                    f"{file} (frame {number}) is {image.width}×{image.height}, but the preceding "
                    f"frames are {self.width}×{self.height}; resize or remove it"
                )
            yield DecodedFrame(number, number * self.time_base, self.time_base, image)

    def get_layout(self) -> dict[str, Any]:
        names = None if "animated" in self.read_options else [file.name for file in self.files]
        return {"count": self.frame_count, "names": names}

    @cached_property
    def _white_level(self) -> float:
        white_level = 0.0
        for page in self._pages[:: math.ceil(self.frame_count / _WHITE_LEVEL_SAMPLE_COUNT)]:
            with suppress(DamagedFootage):
                white_level = max(white_level, ImagePage(*page).white_level)
        return white_level


def _sort_frame_files(files: list[Path]) -> list[Path]:
    numbered_files = [file for file in files if re.search(r"\d", file.stem)]
    if len(numbered_files) > len(files) / 2:
        for file in sorted(set(files) - set(numbered_files)):
            log.warning("%s has no number in its name, and is skipped", file)
        files = numbered_files
    tokens = {file: _tokenize_stem(file) for file in files}
    for file, next_file in pairwise(sorted(files, key=lambda file: tokens[file][1::2])):
        if (numbers := tokens[file][1::2]) and numbers == tokens[next_file][1::2]:
            raise HvxError(f"{file} and {next_file.name} have the same number; keep one sequence")
    return sorted(files, key=lambda file: (tokens[file], file.name))


def _tokenize_stem(file: Path) -> list[str | int | Fraction]:
    """Split into alternating text and numbers. A decimal stem is a timestamp: 1.25 precedes 1.5."""
    if re.fullmatch(r"\d+\.\d+", file.stem):
        return ["", Fraction(file.stem), ""]
    tokens = re.split(r"(\d+)", file.stem.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
