"""Public API for decoding a video exactly as the pipeline does."""

from pathlib import Path

from hvx.video.loading import open_source
from hvx.video.source import DamagedFootage, VideoSource

__all__ = ["DamagedFootage", "open_footage"]


def open_footage(path: str | Path, fps: float | str | None = None) -> VideoSource:
    """Open a video, an image or a directory of images. A damaged frame raises `DamagedFootage`.

    Args:
        fps: the frame rate of images; 25 by default.
    """
    return open_source(path, fps)
