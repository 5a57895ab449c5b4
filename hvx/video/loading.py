"""Open a video, an image or a directory of images, and parse frame rates and times."""

import logging
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from hvx.errors import HvxError
from hvx.video.capture import reject_live_source
from hvx.video.image_file import TIFF_SUFFIXES, count_pages
from hvx.video.image_sequence import DEFAULT_RATE, ImageSequence
from hvx.video.source import VideoSource, snap_ntsc_rate
from hvx.video.video_file import DamagePolicy, VideoFile

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".f4v", ".ismv", ".m4v", ".mj2", ".mov", ".mp4", ".qt"}
    | {".m2t", ".m2ts", ".mts", ".tod", ".tp", ".trp", ".ts"}
    | {".m1v", ".m2p", ".m2v", ".mod", ".mpe", ".mpeg", ".mpg", ".mpv", ".vob", ".vro"}
    | {".264", ".265", ".avc", ".h264", ".h265", ".hevc", ".ivf", ".mjpeg", ".mjpg", ".obu", ".y4m"}
    | {".apng", ".asf", ".avi", ".dif", ".divx", ".dv", ".flv", ".gif", ".mk3d", ".mkv", ".mxf"}
    | {".nut", ".ogm", ".ogv", ".rm", ".rmvb", ".webm", ".wmv", ".wtv"}
)

log = logging.getLogger(__name__)


def open_source(
    path: str | Path,
    fps: float | str | None = None,
    read_options: dict[str, Any] | None = None,
    on_damage: DamagePolicy = "raise",
) -> VideoSource:
    """Open a video, an image or a directory of images. Only the first frames are decoded.

    Args:
        fps: the frame rate of images; 25 by default.
        read_options: a stored `VideoSource.read_options`, to reproduce that source's frames.
        on_damage: "fill" reads a video's lost frames as black, and lists them in `lost_frames`.
    """
    reject_live_source(str(path))
    path, has_options = Path(path), read_options is not None
    image_fps = fps if read_options is None else read_options.get("fps")
    rate = DEFAULT_RATE if image_fps is None else parse_rate(image_fps)
    try:
        if path.is_dir():
            return ImageSequence(path, list_images(path), rate, 1 if has_options else None)
        if not path.is_file():
            raise HvxError(f"{path} is not a file or a directory; check the path")
        if is_image(path):
            may_be_animated = read_options is None or "animated" in read_options
            page_count = count_pages(path) if may_be_animated else 1
            if page_count == 1 or path.suffix.lower() in TIFF_SUFFIXES:
                return ImageSequence(path, [path], rate, page_count)
        video = VideoFile(path, read_options, on_damage)
    except OSError as error:
        raise HvxError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if is_image(path):
        video.read_options["animated"] = True
    if fps is not None:
        log.warning("%s keeps its own frame rate; fps= applies only to images", path)
    return video


def list_images(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if is_image(path) and path.name[0] != "."]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_animated(path: Path) -> bool:
    return count_pages(path) > 1


def parse_rate(value: float | str) -> Fraction:
    """Parse frames per second: `24`, `30000/1001`, or `29.97`, which means 30000/1001."""
    try:
        rate = Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        rate = Fraction(0)
    if not Fraction(1, 3600) <= rate <= 10_000:
        raise HvxError(f"fps={value} is not a rate from 1/3600 to 10000; examples: 24, 29.97, 1/5")
    return snap_ntsc_rate(rate).limit_denominator(3600)


def parse_time(value: str | float) -> float:
    """Parse `90`, `90.5`, `90s`, `1:30` or `0:01:30.5` into seconds."""
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    if not re.fullmatch(r"(\d+(:[0-5]?\d){0,2}(\.\d*)?|\.\d+)s?", text):
        raise HvxError(f"{value!r} is not a time; expected seconds (90.5) or [h:]m:s (1:30.5)")
    fields = reversed(text.removesuffix("s").split(":"))
    return sum(float(field) * 60**exponent for exponent, field in enumerate(fields))
