"""Record a result's source video in its store, and reopen it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from hvx.errors import HvxError
from hvx.results.store import IN_MEMORY_PATH, Store
from hvx.video.loading import open_source
from hvx.video.source import VideoSource


class SourceMismatchError(HvxError):
    """The files differ from those that the result was made from."""


class SourceRecord(TypedDict, total=False):
    source: str
    stamp: str
    layout: dict[str, Any]


def describe_source(video: VideoSource) -> SourceRecord:
    source, stamp = str(video.path.absolute()), compute_stamp(video.files)
    return SourceRecord(source=source, stamp=stamp, layout=video.get_layout())


def save_source_record(store: Store, record: SourceRecord) -> None:
    """Write only if a value changed, so that a run with nothing to do does not modify `store`."""
    values: dict[str, Any] = dict(record)
    if source := record.get("source"):
        directory = None if store.path == IN_MEMORY_PATH else Path(store.path).parent.resolve()
        is_sibling = Path(source).parent.resolve() == directory
        values["sibling_source_name"] = Path(source).name if is_sibling else None
    if any(getattr(store.metadata, name) != value for name, value in values.items()):
        with store.open_transaction():
            for name, value in values.items():
                setattr(store.metadata, name, value)


def compute_stamp(files: Iterable[Path]) -> str:
    """Hash the files' stat results. While it is unchanged, their content is not hashed again."""
    stats = ((file.name, file.stat()) for file in files)
    fields = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    return hashlib.sha256(ascii(fields).encode()).hexdigest()


def matches_source(store: Store, video: VideoSource, verified_stamp: str | None = None) -> bool:
    is_unchanged = compute_stamp(video.files) in (store.metadata.stamp, verified_stamp)
    return is_unchanged or video.get_fingerprint() == store.header.identity["source"]


def is_legacy_store(store: Store) -> bool:
    """Whether hvx 0.2.0 or older wrote the store. Those versions did not number lost frames."""
    return store.metadata.lost_frames is None


def open_recorded_source(
    store: Store, path: Path, verified_stamp: str | None = None
) -> VideoSource:
    """Open `path` with the result's read options. Raise if it is not the result's source."""
    header, read_options = store.header, store.header.identity.get("reading", {})
    video = open_source(path, None, read_options, "legacy" if is_legacy_store(store) else "fill")
    if not matches_source(store, video, verified_stamp):
        raise SourceMismatchError(
            f"{path} is not the source video of this result; pass that video as source="
        )
    if (video.width, video.height) != (header.width, header.height):
        raise HvxError(
            f"{path} now decodes as {video.width}×{video.height}, but its masks are "
            f"{header.width}×{header.height}; pass it as input= with overwrite=true"
        )
    return video
