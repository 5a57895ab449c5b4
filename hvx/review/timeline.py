"""The page's data about a result, other than frames and masks. No pixels are decoded."""

import base64
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvx.boxes import compute_ious
from hvx.exports.palette import get_person_color
from hvx.results.correction_entries import get_marked_frames
from hvx.results.store import Span, Store
from hvx.results.volumes import Volumes
from hvx.review.history import RevisionHistory
from hvx.review.proxy import GOP_SIZE
from hvx.review.uncertainty import rank_uncertain_frames

_KEYFRAME_FLAG = 128
_MAX_LIST_LENGTH = 2000  # Limits the uncertain frames, and the untracked candidates.
_MAX_UNTRACKED_IOU = 0.5  # A candidate is tracked if a mask's box exceeds this IoU with it.
_FRAME, _ORIGIN, _SIZE, _CONFIDENCE, _IS_KEYFRAME = 0, slice(1, 3), slice(3, 5), 5, 6  # Columns


def describe_result(volumes: Volumes, name: str) -> dict[str, Any]:
    """Return the values that are the same in every revision."""
    values = {key: getattr(volumes, key) for key in ("fingerprint", "width", "height", "start")}
    times = np.round(volumes.times(), 3).tolist()
    return {"name": name, **values, "times": times, "shots": volumes.shots, "group": GOP_SIZE}


class Timeline:
    """Reads patch headers incrementally, so keep one instance while a result is open."""

    def __init__(self) -> None:
        self._history, self._last_rowid = RevisionHistory(), 0
        self._patches: dict[int, NDArray] = defaultdict(lambda: np.zeros((0, 7)))  # By track id
        self._cache: dict[Any, Any] = {}

    def describe_revision(self, volumes: Volumes) -> dict[str, Any]:
        """Return the current revision's people and uncertain frames, and the revision tree."""
        store, spans_by_person = volumes.store, defaultdict(list)
        self._read_new_patches(store)
        for span in store.get_spans():
            spans_by_person[span.person].append(span)
        old_cache, self._cache = self._cache, {}
        marked_frames = get_marked_frames(store.get_applied_entries())
        for person_id in volumes.ids:
            spans, marked = spans_by_person[person_id], marked_frames[person_id]
            key = *spans, *(len(self._patches[span.track]) for span in spans), *marked
            self._cache[key] = old_cache.get(key) or self._describe_person(volumes, spans, marked)
        rows = self._cache.values()
        ranking = sorted(item for _, uncertain, _ in rows for item in uncertain)[:_MAX_LIST_LENGTH]
        return {
            "revision": volumes.revision,
            "revisions": self._history.read_revisions(store),
            "people": [person for person, _, _ in rows],
            "doubts": [(person_id, frame) for _, person_id, frame in ranking],
            "leftOut": _find_untracked_candidates(store, [patches for _, _, patches in rows]),
            "freeId": store.get_next_person_id(),
        }

    def _read_new_patches(self, store: Store) -> None:
        if rows := store.get_patch_headers(self._last_rowid):
            table, self._last_rowid = np.array(rows), rows[-1][0]
            table = table[table[:, 1].argsort(kind="stable")]
            for group in np.split(table, np.flatnonzero(np.diff(table[:, 1])) + 1):
                track_id = int(group[0, 1])
                self._patches[track_id] = np.r_[self._patches[track_id], group[:, 2:]]

    def _describe_person(self, volumes: Volumes, spans: list[Span], marked: list[int]) -> Any:
        """Return a person's description, (confidence, id, frame) of uncertain frames, and patches.

        `track` has a byte per frame: 0 if absent, else 1 + percent confidence, + _KEYFRAME_FLAG.
        """
        tables = [(span, self._patches[span.track]) for span in spans]
        patches = np.concatenate(
            [rows[(rows[:, _FRAME] >= s.start) & (rows[:, _FRAME] < s.stop)] for s, rows in tables]
        )
        person_id, frames = spans[0].person, patches[:, _FRAME].astype(int)
        # Pad by one frame at each end, to detect an abrupt appearance or disappearance.
        start = max(int(frames.min()) - 1, volumes.start)
        count = min(frames.max() + 2, volumes.stop) - start
        confidence, area, is_keyframe = np.ones(count), np.zeros(count), np.zeros(count)
        np.minimum.at(confidence, frames - start, patches[:, _CONFIDENCE].clip(0))
        np.add.at(area, frames - start, patches[:, _SIZE].prod(1))
        np.maximum.at(is_keyframe, frames - start, patches[:, _IS_KEYFRAME])
        track = (area > 0) * (1 + (100 * confidence).round()) + _KEYFRAME_FLAG * is_keyframe
        is_cut = np.isin(start + np.arange(count), volumes.shots)
        excluded = [frame - start for frame in marked]
        ranking = rank_uncertain_frames(confidence, area, is_cut, volumes.fps, excluded)
        person = {
            "id": person_id,
            "colour": get_person_color(person_id),
            "first": start,
            "track": base64.b64encode(track.astype(np.uint8).data).decode(),
            "best": start + int((area * (confidence + 0.01) ** 4).argmax()),
            "marked": marked,
        }
        return person, [(score, person_id, start + index) for score, index in ranking], patches


def _find_untracked_candidates(store: Store, patch_tables: list[NDArray]) -> list[dict[str, Any]]:
    """Return the detector's candidates that still have no mask, in descending order of score."""
    patches = np.concatenate([np.zeros((0, 7)), *patch_tables])
    patches, untracked = patches[patches[:, _FRAME].argsort()], []
    boxes = np.c_[patches[:, _ORIGIN], patches[:, _ORIGIN] + patches[:, _SIZE]]
    for frame, *box, score in sorted(store.get_candidates() or [], key=lambda item: -item.score):
        frame_boxes = boxes[slice(*patches[:, _FRAME].searchsorted([frame, frame + 1]))]
        if not (compute_ious(frame_boxes, np.array([box])) > _MAX_UNTRACKED_IOU).any():
            untracked.append({"frame": frame, "box": [*map(round, box)], "score": round(score, 2)})
        if len(untracked) == _MAX_LIST_LENGTH:
            break
    return untracked
