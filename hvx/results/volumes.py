"""The result: every person as a motion volume, composed lazily from the store."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hvx.boxes import find_mask_box
from hvx.errors import HvxError
from hvx.results.patches import AssignedPatch, UncompressedPatch, resolve_overlaps
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import IN_MEMORY_PATH, Header, Store
from hvx.results.track_table import TrackRow, generate_track_rows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Person:
    """A person id, and the first and last source frame on which it has a mask."""

    id: int
    first_frame: int
    last_frame: int


@dataclass(frozen=True)
class Instance:
    """One person on one frame, after overlaps are resolved.

    Attributes:
        left, top: the offset of `mask` in the displayed frame.
        mask: (h, w), cropped to its bounding box and never empty.
        confidence: from 0 to 1.
        key: whether this is one of the person's keyframes.
    """

    id: int
    left: int
    top: int
    mask: NDArray[np.bool_]
    confidence: float
    key: bool

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the frame that `mask` covers."""
        height, width = self.mask.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def extract_region(self, top: int, bottom: int, left: int, right: int) -> NDArray[np.bool_]:
        """Return the mask over a region of the frame, padded with False."""
        region = np.zeros((bottom - top, right - left), bool)
        y, x = self.top - top, self.left - left
        crop = self.mask[: max(bottom - self.top, 0), : max(right - self.left, 0)]
        crop = crop[max(-y, 0) :, max(-x, 0) :]
        region[max(y, 0) :, max(x, 0) :][: crop.shape[0], : crop.shape[1]] = crop
        return region

    def trim_mask(self) -> Self:
        """Return a copy whose mask is cropped to its bounding box."""
        box = find_mask_box(self.mask)
        assert box
        left, top, right, bottom = box
        mask = np.ascontiguousarray(self.mask[top:bottom, left:right])
        return replace(self, left=self.left + left, top=self.top + top, mask=mask)


class Volumes:
    """The people in a video. Frames are read on demand.

    Frame numbers are the source's: a result made with `start=` begins at frame `self.start`.

    Attributes:
        people: every person, sorted by id.
        width, height: of the frame as displayed.
        start, stop: the frames that the result covers, `stop` excluded.
        shots: the first frame of each shot.
        fingerprint: a hash of the source and the settings. Corrections do not change it.
        revision: 0 before any correction.
        source: the source's last known path, or None for in-memory frames.
        folder: the result directory, or None for an in-memory result.
        complete: False if the run has not finished, or if the source was damaged.
    """

    def __init__(self, store: Store, revision: int | None = None) -> None:
        self.store = store
        header = store.header
        self.width, self.height, self.fps = header.width, header.height, header.fps
        self.start, self.stop = header.start, store.stop
        self.fingerprint = header.fingerprint
        self.revision = store.revision if revision is None else revision
        self.shots = store.get_shot_starts()
        self.people = self._list_all_people()
        self.source = store.source
        self.folder = None if store.path == IN_MEMORY_PATH else Path(store.path).parent
        self.complete = store.metadata.finished and not store.metadata.damage
        self._selected_ids = frozenset(self.ids)

    @classmethod
    def from_labels(cls, labels: ArrayLike, start: int = 0, fps: float = 25) -> "Volumes":
        """Create an in-memory result from (T, H, W) integer labels: 0 or a person's id."""
        from scipy.ndimage import find_objects

        array = np.ascontiguousarray(labels, np.int32)
        frame_count, height, width = array.shape
        patches = []
        for number, frame in enumerate(array, start):
            for person, box in enumerate(find_objects(frame), 1):
                if box:
                    scores = (frame[box] == person).view(np.uint8)
                    left, top = box[1].start, box[0].start
                    patches.append(Patch(person, number, left, top, scores, 1.0, False))
        identity = {"source": hashlib.sha256(array.data).hexdigest(), "start": start}
        header = Header(width, height, fps, start, identity)
        identities = {patch.track: patch.track for patch in patches}
        times = [number / fps for number in range(start, start + frame_count)]
        chunk = ChunkResult(start + len(times), patches, identities, [], {}, b"")
        return cls(_create_chunk_store(header, chunk, times))

    @property
    def ids(self) -> list[int]:
        return [person.id for person in self.people]

    def __len__(self) -> int:
        return self.stop - self.start

    def __repr__(self) -> str:
        frames = f"frames={self.start}:{self.stop}"
        return f"Volumes(ids={self.ids}, {frames}, size={self.width}x{self.height})"

    def times(self) -> list[float]:
        """Return the source's timestamp of each frame, in seconds."""
        return self.store.get_timestamps()[: len(self)]

    def select(self, ids: Iterable[int]) -> "Volumes":
        """Return a view of the people with `ids`. The others still occlude them."""
        view = copy.copy(self)
        view._selected_ids = frozenset(map(int, ids))
        if missing := view._selected_ids - self._selected_ids:
            raise HvxError(f"person_id={min(missing)} does not exist; valid ids: {self.ids}")
        view.people = [person for person in self.people if person.id in view._selected_ids]
        return view

    def everyone(self) -> "Volumes":
        """Undo `select`."""
        view = copy.copy(self)
        view.people = self._list_all_people()
        view._selected_ids = frozenset(view.ids)
        return view

    def tracks(self, start: int | None = None, stop: int | None = None) -> Iterator[TrackRow]:
        """Yield the rows of `tracks.csv`, by frame and then id. `pandas.DataFrame` accepts them."""
        return generate_track_rows(self, self._get_frame_range(start, stop))

    def instances(self, frame: int) -> list[Instance]:
        """Return the people who are visible on `frame`, sorted by id."""
        # Convert `frame` to int: SQLite would bind a NumPy integer as a blob and match no row.
        patches = self._get_patches(self._get_frame_range(frame, frame).start)
        parts = defaultdict(list)
        for patch, mask in zip(patches, resolve_overlaps(patches), strict=True):
            if patch.person in self._selected_ids and mask.any():
                fields = patch.left, patch.top, mask, patch.confidence, bool(patch.key)
                parts[patch.person].append(Instance(patch.person, *fields))
        return [_merge_instances(parts[person]) for person in sorted(parts)]

    def labels(self, start: int | None = None, stop: int | None = None) -> "Tensor":
        """Return (T, H, W) int32 labels: 0 or a person's id. The default is all frames."""
        return self._render_tensor(self._get_frame_range(start, stop), np.int32)

    def masks(self, person_id: int, start: int | None = None, stop: int | None = None) -> "Tensor":
        """Return the (T, H, W) bool masks of `person_id`. The default is all frames."""
        return self.select([person_id])._render_tensor(self._get_frame_range(start, stop), np.bool_)

    def close(self) -> None:
        """Close the store's file. The next read reopens it."""
        self.store.close()

    def _list_all_people(self) -> list[Person]:
        return [Person(*row) for row in self.store.get_person_extents(self.revision)]

    def _get_patches(self, frame: int) -> Sequence[AssignedPatch]:
        return self.store.get_patches(frame, self.revision)

    def _get_frame_range(self, start: int | None, stop: int | None) -> range:
        start = self.start if start is None else int(start)
        if not self.start <= start <= self.stop:
            raise HvxError(
                f"frame {start} is outside this result, which has the source's frames "
                f"{self.start} to {self.stop - 1}"
            )
        return range(start, self.stop if stop is None else min(int(stop), self.stop))

    def _render_tensor(self, frames: range, dtype: type[np.generic]) -> "Tensor":
        # Imported lazily, because summaries and text exports do not need torch.
        import torch

        return torch.from_numpy(render_label_images(self, frames, dtype))


class _ChunkVolumes(Volumes):
    """Reads a chunk's uncompressed patches. The store is created only if `store` is accessed."""

    def __init__(self, header: Header, chunk: ChunkResult, times: list[float]) -> None:
        self._header, self._chunk, self._times = header, chunk, [float(time) for time in times]
        self.width, self.height, self.fps = header.width, header.height, header.fps
        self.start, self.stop, self.shots = header.start, chunk.stop, list(chunk.shots)
        self.fingerprint, self.revision, self.complete = header.fingerprint, 0, True
        self.source = self.folder = None
        self._patches: dict[int, list[UncompressedPatch]] = {}
        for patch in sorted(chunk.patches, key=lambda patch: patch.track):
            if person := chunk.identities.get(patch.track):
                self._patches.setdefault(patch.frame, []).append(UncompressedPatch(person, patch))
        self.people = self._list_all_people()
        self._selected_ids = frozenset(self.ids)

    @cached_property
    def store(self) -> Store:  # type: ignore[override]
        return _create_chunk_store(self._header, self._chunk, self._times)

    def times(self) -> list[float]:
        return list(self._times)

    def close(self) -> None:
        """Do nothing: there is no file."""

    def _list_all_people(self) -> list[Person]:
        frames = defaultdict(list)
        for frame, patches in self._patches.items():
            for patch in patches:
                frames[patch.person].append(int(frame))
        return [Person(n, min(frames[n]), max(frames[n])) for n in sorted(frames)]

    def _get_patches(self, frame: int) -> Sequence[AssignedPatch]:
        return self._patches.get(frame, [])


def create_chunk_volumes(header: Header, chunk: ChunkResult, times: list[float]) -> Volumes:
    """Return a finished in-memory result that contains only `chunk`, whose arrays it shares."""
    return _ChunkVolumes(header, chunk, times)


def _create_chunk_store(header: Header, chunk: ChunkResult, times: list[float]) -> Store:
    store = Store.create(IN_MEMORY_PATH, header)
    store.append_chunk(chunk, times)
    store.mark_finished()
    return store


def render_label_images(
    volumes: Volumes, frames: Sequence[int], dtype: type[np.generic] = np.int32
) -> NDArray:
    """Return (T, H, W) person ids. Unlike `Volumes.labels`, it does not import torch."""
    images = np.zeros((len(frames), volumes.height, volumes.width), dtype)
    for image, frame in zip(images, frames, strict=True):
        for person in volumes.instances(frame):
            np.copyto(image[person.slices], np.array(person.id).astype(dtype), where=person.mask)
    return images


def _merge_instances(parts: list[Instance]) -> Instance:
    """Return the trimmed union of a person's instances on a frame. A merge can leave several."""
    first = parts[0]
    left, top, mask = first.left, first.top, first.mask
    if len(parts) > 1:
        bottom, right = np.max([[side.stop for side in part.slices] for part in parts], axis=0)
        left, top, mask = 0, 0, np.zeros((bottom, right), bool)
        for part in parts:
            mask[part.slices] |= part.mask
    confidence, key = min(part.confidence for part in parts), any(part.key for part in parts)
    return Instance(first.id, left, top, mask, confidence, key).trim_mask()
