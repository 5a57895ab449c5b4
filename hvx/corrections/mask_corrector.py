"""Mask corrections of one result: apply the marks on a frame, and propagate the new mask."""

from collections.abc import Generator
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from hvx.corrections.interaction import MaskEditor, MaskState
from hvx.corrections.mask_geometry import Mask
from hvx.corrections.propagation import propagate_mask
from hvx.corrections.revision_builder import Correction
from hvx.corrections.segmenter import InteractiveSegmenter
from hvx.pipeline import Pipeline
from hvx.results.correction_entries import CorrectionEntry
from hvx.results.store import Store
from hvx.results.volumes import Volumes, render_label_images
from hvx.runtime.chunks import FrameReader
from hvx.settings.corrections import CorrectionSettings


class MaskCorrector:
    def __init__(
        self, pipeline: Pipeline, reader: FrameReader, settings: CorrectionSettings
    ) -> None:
        self.settings = settings
        self._create_segmenter = partial(InteractiveSegmenter, pipeline, reader)
        self._segmenter: InteractiveSegmenter | None = None
        # Cache the state before and after each entry, so that a new entry recomputes no other.
        self._cache_key: object = None
        self._entries: list[dict[str, Any]] = []
        self._states: list[MaskState] = []

    def apply_marks(self, volumes: Volumes, entries: list[CorrectionEntry]) -> MaskState:
        """Return the mask that results from `entries`, which all have the same id and frame."""
        person_id, frame = entries[0].values["id"], entries[0].values["frame"]
        editor, mask = self._create_editor(volumes, person_id, frame)
        # Refining the outline of a corrected mask would revert that correction.
        patches, originals = (volumes.store.get_patches(frame, n) for n in (volumes.revision, 0))
        track_ids = {patch.track for patch in patches if patch.person == person_id}
        is_edited = not track_ids <= {patch.track for patch in originals}
        cache_key = person_id, frame, is_edited, np.packbits([mask, editor.other_people]).tobytes()
        if cache_key != self._cache_key:
            self._cache_key, self._entries = cache_key, []
            self._states = [MaskState(mask, np.zeros_like(mask), is_user_edited=is_edited)]
        for index, entry in enumerate(entries):
            if self._entries[index : index + 1] != [entry.values]:
                self._states[index + 1 :] = [editor.apply_entry(self._states[index], entry)]
                self._entries[index:] = [entry.values]
        return self._states[len(entries)]

    def prefetch_features(self, volumes: Volumes, person_id: int, frame: int) -> None:
        """Encode the crop of `person_id` on `frame`, which is the slow part of a click."""
        editor, mask = self._create_editor(volumes, person_id, frame)
        if mask.any():
            editor.segmenter.encode_keyframe(mask, frame)

    def propagate_correction(self, store: Store, correction: Correction) -> Generator[int]:
        """Update the frames around `correction`, nearest first, and yield each frame's index."""
        base = Volumes(store, correction.base)
        forward, backward = (
            propagate_mask(correction, step, base, self._create_segmenter(base), self.settings)
            for step in (1, -1)
        )
        for frame, update in filter(None, chain.from_iterable(zip_longest(forward, backward))):
            if update:
                correction.write_mask(store, frame, *update)
            yield frame

    def _create_editor(
        self, volumes: Volumes, person_id: int, frame: int
    ) -> tuple[MaskEditor, Mask]:
        self._segmenter = self._segmenter or self._create_segmenter(volumes)
        labels = render_label_images(volumes, [frame])[0]
        mask = labels == person_id
        return MaskEditor(self._segmenter, self.settings, frame, (labels > 0) & ~mask), mask
