"""Locate the source video of a result."""

from pathlib import Path

from hvx.errors import HvxError
from hvx.results import recorded_source
from hvx.results.store import Store
from hvx.video.loading import open_source
from hvx.video.source import VideoSource


def find_source(store: Store, new_path: str | None) -> VideoSource:
    """Open the result's source at `new_path` or at its stored path, and reject any other video."""
    path = Path(new_path or store.source or "")
    if not new_path and not path.exists():
        raise HvxError(f"the source is no longer at {path}; pass its new path as source=")
    source = recorded_source.open_recorded_source(store, path)
    recorded_source.save_source_record(store, recorded_source.describe_source(source))
    return source


def is_source(store: Store, path: Path) -> bool:
    """Whether `path` is the result's source or, if it does not exist, the stored source path."""
    if not path.exists():
        return store.source == str(path.absolute())
    # An unchanged file need not be opened.
    is_unchanged = store.metadata.stamp == recorded_source.compute_stamp([path])
    return is_unchanged or recorded_source.matches_source(store, open_source(path))
