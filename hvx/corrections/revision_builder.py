"""Build a revision, the assignment of tracklets to people, one correction entry at a time."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvx.errors import HvxError
from hvx.results.correction_entries import CorrectionEntry, get_marked_frames
from hvx.results.records import Patch
from hvx.results.run_lengths import encode_mask_rle
from hvx.results.store import Span, Store, reassign_spans
from hvx.results.volumes import Volumes, render_label_images

# The minimum pixel score on a marked frame, far above any score from the model.
_MIN_MARKED_SCORE = 128
# If this fraction of a corrected mask was another person's, the reassignment is intentional.
_MIN_REASSIGNED_FRACTION = 0.05


@dataclass(frozen=True)
class Correction:
    """A mask change on one frame, not yet propagated. The field names are stored as JSON keys.

    Attributes:
        revision: the revision that introduced it.
        base: the revision that has the other frames' uncorrected masks.
        track: the tracklet that receives the new masks.
        start, stop: the propagation range: the shot, between the person's other marked frames.
        old, new: the masks on `frame`, from `encode_mask_rle`.
        rivals: the person ids that lost pixels on `frame`, and may lose them on other frames.
    """

    revision: int
    base: int
    track: int
    person: int
    frame: int
    start: int
    stop: int
    old: dict[str, Any]
    new: dict[str, Any]
    rivals: list[int]

    def write_mask(self, store: Store, frame: int, mask: NDArray, confidence: float) -> None:
        """Set the person's mask on `frame`, in every revision that contains this correction."""
        with store.open_write_transaction():
            if any(patch.track == self.track for patch in store.get_patches(frame, self.revision)):
                return  # An interrupted run already wrote it.
            patches = store.get_patches(frame, self.base)
            for patch in patches:
                if patch.person == self.person:
                    store.supersede_patch(patch.track, self.track, frame, self.revision)
            if not mask.any():
                return
            # A mask on a marked frame outscores all others. A propagated mask outscores the rest.
            is_marked = frame == self.frame
            peaks = [int(patch.decode_scores().max()) for patch in patches]
            score = 1 + max((n for n in peaks if is_marked or n < _MIN_MARKED_SCORE), default=0)
            low, high = (_MIN_MARKED_SCORE, 255) if is_marked else (0, _MIN_MARKED_SCORE - 1)
            score = min(max(score, low), high)
            left, top, width, height = encode_mask_rle(mask)["box"]
            scores = mask[top : top + height, left : left + width] * np.uint8(score)
            store.add_patches([Patch(self.track, frame, left, top, scores, confidence, is_marked)])


class RevisionBuilder:
    """Adds a revision to `store`. Use it in a transaction, so that a failure rolls it back."""

    def __init__(self, store: Store, entries: list[CorrectionEntry]) -> None:
        self.store, self.parent = store, store.revision
        self.applied_entries = store.get_applied_entries()  # Includes earlier revisions' entries.
        store.add_revision(store.get_spans(), entries=[entry.values for entry in entries])

    @property
    def volumes(self) -> Volumes:
        return Volumes(self.store)

    def reassign_ids(self, entry: CorrectionEntry) -> None:
        """Apply a merge, split or drop `entry`."""
        spans = self.store.get_spans()
        last_frames = {person.id: person.last_frame for person in self.volumes.people}
        for person_id in np.ravel(entry.values[entry.kind]).tolist():
            if person_id not in last_frames:
                raise HvxError(
                    f"{entry.kind}: id {person_id} does not exist after the preceding corrections; "
                    f"valid ids: {list(last_frames)}"
                )
        match entry.values:
            case {"merge": [target_id, *merged_ids]}:
                for person_id in merged_ids:
                    spans = reassign_spans(spans, person_id, target_id)
            case {"split": person_id, "frame": frame, "new_id": new_id}:
                if (end := last_frames[person_id]) < frame:
                    raise HvxError(f"split: id {person_id} ends at frame {end}, before {frame=}")
                if last_frames.get(new_id, -1) >= frame:
                    raise HvxError(f"split: {new_id=} is in use at or after {frame=}; use another")
                spans = reassign_spans(spans, person_id, new_id, frame)
            case {"drop": person_id}:
                spans = reassign_spans(spans, person_id, 0)
        self.store.replace_spans(spans)

    def correct_mask(
        self, person_id: int, frame: int, mask: NDArray, confidence: float
    ) -> Correction:
        """Write the boolean `mask` on `frame`, and create a tracklet for its propagation.

        The tracklet's span covers the whole propagation range immediately, so that a later merge,
        split or drop also applies to the masks that are not yet written.
        """
        volumes, store, track_id = self.volumes, self.store, self.store.get_next_track_id()
        if not mask.any() and person_id not in volumes.ids:
            raise HvxError(f"id {person_id} is new and its mask is empty; add points or a box")
        other_frames = [n for n in get_marked_frames(self.applied_entries)[person_id] if n != frame]
        bounds = sorted([*volumes.shots, volumes.stop, *(n + (n < frame) for n in other_frames)])
        start, stop = bounds[(index := bisect_right(bounds, frame)) - 1], bounds[index]
        store.replace_spans([*store.get_spans(), Span(track_id, person_id, start, stop)])
        labels, revision = render_label_images(volumes, [frame])[0], volumes.revision
        is_donor = np.bincount(labels[mask]) > _MIN_REASSIGNED_FRACTION * np.count_nonzero(mask)
        donor_ids = sorted(set(np.flatnonzero(is_donor).tolist()) - {0, person_id})
        rles = encode_mask_rle(labels == person_id), encode_mask_rle(mask)
        correction = Correction(
            revision, revision, track_id, person_id, frame, start, stop, *rles, donor_ids
        )
        correction.write_mask(store, frame, mask, confidence)
        return correction
