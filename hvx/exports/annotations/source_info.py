"""The source's names and layout, for annotation formats. The source may no longer exist."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvx.results.recorded_source import open_recorded_source
from hvx.results.volumes import Volumes
from hvx.video.loading import VIDEO_SUFFIXES, open_source

log = logging.getLogger(__name__)


def get_video_name(volumes: Volumes) -> str:
    path = Path(volumes.source or "video")
    return path.name if path.is_dir() else path.stem


def get_source_layout(volumes: Volumes) -> dict[str, Any]:
    """Return `VideoSource.get_layout()`, or the stored layout if the source is missing.

    A modified source raises an error, since the annotations would refer to the wrong frames.
    """
    store, path = volumes.store, volumes.source
    if path and Path(path).exists():
        # Only a result that was read from files has a stamp to verify.
        stamp = store.metadata.stamp
        source = open_recorded_source(store, Path(path)) if stamp else open_source(path)
        return source.get_layout()
    if path and not store.metadata.layout:
        log.warning("%s is missing, so frames are named by number; set source= to its path", path)
    return store.metadata.layout or {"count": volumes.stop}


def create_frame_namer(volumes: Volumes) -> Callable[[int], str]:
    """Return a function from frame number to filename. Source images keep their filenames."""
    # A video file has no frame names, and opening it would index all of its packets.
    path = Path(volumes.source or "")
    is_video_file = path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()
    names = None if is_video_file else get_source_layout(volumes).get("names")
    return names.__getitem__ if names else "{:05d}.jpg".format
