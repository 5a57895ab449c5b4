"""Compute one person's mask on one frame from the user's marks: clicks, boxes, strokes and images.

The model predicts several candidate masks for a click, from a sleeve to the whole person. Users
click near the center of their target, so candidates that are centered on the click rank first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hvx.boxes import Boxes, Rois, create_boxes, get_box_sizes, normalize_boxes
from hvx.corrections import mask_geometry as geometry
from hvx.corrections.mask_geometry import Mask, get_mask_box, get_mask_size, get_slices
from hvx.corrections.segmenter import InteractiveSegmenter
from hvx.errors import HvxError
from hvx.models.mask_selection import score_box_fit
from hvx.models.protocols import BOTTOM_RIGHT, TOP_LEFT, MaskCandidates
from hvx.results.correction_entries import CorrectionEntry
from hvx.settings.corrections import CorrectionSettings

# A score is confidence * size ** _SIZE_EXPONENT, so that a person outranks one of their parts.
_SIZE_EXPONENT = 0.1


class Click(NamedTuple):
    x: int
    y: int
    is_positive: bool


@dataclass(frozen=True)
class MaskState:
    """One person's mask on a frame, after a sequence of marks.

    Attributes:
        locked: the pixels that marks have set. Only another mark changes them.
        roi: the last crop. It is reused while it is large enough, since its features are cached.
        is_user_edited: whether the user has edited the mask, which disables outline refinement.
    """

    mask: Mask
    locked: Mask
    confidence: float = 1
    clicks: tuple[Click, ...] = ()
    roi: Rois | None = None
    is_user_edited: bool = False


@dataclass(frozen=True)
class MaskEditor:
    """Applies marks on `frame`, where `other_people` is the union of all other masks."""

    segmenter: InteractiveSegmenter
    settings: CorrectionSettings
    frame: int
    other_people: Mask

    def apply_entry(self, state: MaskState, entry: CorrectionEntry) -> MaskState:
        values, (height, width) = entry.values, state.mask.shape
        if (mask := entry.read_mask()) is not None:
            state = MaskState(mask, np.zeros_like(mask), is_user_edited=True)
        elif "box" in values:
            state = self._segment_box(np.clip(values["box"], 0, [width, height] * 2))
        for key, is_positive in (("points", True), ("not_points", False)):
            for x, y in values.get(key, []):
                click = Click(min(int(x), width - 1), min(int(y), height - 1), is_positive)
                if state.mask.any():
                    state = self._apply_click(state, click)
                elif is_positive:
                    state = self._segment_click(click)
        for key, is_positive in (("brush", True), ("eraser", False)):
            if key in values:
                stroke = geometry.rasterize_stroke((height, width), values[key], values["radius"])
                mask, locked = np.where(stroke, is_positive, state.mask), state.locked | stroke
                clicks = tuple(click for click in state.clicks if not stroke[click.y, click.x])
                state = MaskState(mask, locked, 1, clicks, state.roi, is_user_edited=True)
        return state

    def _segment_box(self, box: Boxes) -> MaskState:
        roi = self.segmenter.compute_roi(box)
        logits, confidence = self._predict_masks(roi, (), box)
        # The most confident candidate is often a part, such as a shirt, so add the box's fit.
        fit = score_box_fit(logits[None], logits.new_tensor(normalize_boxes(box, roi))[None])[0]
        best_index = int((confidence + fit).argmax())
        if not (mask := self._paste_mask(logits[best_index], roi)).any():
            raise HvxError("box: the model predicts an empty mask; tighten it, or use the brush")
        return MaskState(mask, np.zeros_like(mask), float(confidence[best_index]), (), roi)

    def _segment_click(self, click: Click) -> MaskState:
        """Segment a person who has no mask, at several scales since their size is unknown."""
        position, editable, candidates = (click.y, click.x), self._get_editable_pixels(click), []
        for fraction in self.settings.search_height_fractions:
            size = np.array([0, fraction * self.segmenter.frame_size[1]])
            roi = self.segmenter.compute_roi(create_boxes(np.array(click[:2]), size))
            for logits, confidence in zip(*self._predict_masks(roi, [click]), strict=True):
                if (mask := self._paste_mask(logits, roi) & editable)[position]:
                    mask = geometry.select_components(mask, position)
                    score = float(confidence) * get_mask_size(mask) ** _SIZE_EXPONENT
                    depth = geometry.compute_depth_fraction(mask, position)
                    is_centered = depth >= self.settings.min_click_depth_fraction
                    candidates.append((is_centered, score, float(confidence), mask))
        if not candidates:
            raise HvxError(f"points: no mask contains {list(click[:2])}; use a box or the brush")
        *_, best_confidence, mask = max(candidates, key=lambda candidate: candidate[:2])
        return MaskState(mask, np.zeros_like(mask), best_confidence, (click,))

    def _apply_click(self, state: MaskState, click: Click) -> MaskState:
        """Add or remove the part under `click`, and refine the rest of the outline."""
        x, y, is_positive = click
        clicks = *(previous for previous in state.clicks if previous[:2] != (x, y)), click
        box, roi = get_mask_box(state.mask), self._select_roi(state, click)
        if is_positive:
            box = _merge_boxes(box, np.array([x, y, x + 1, y + 1]))
        from_box, crop = self._predict_masks(roi, clicks, box), get_slices(roi)
        mask, locked = state.mask.copy(), state.locked.copy()
        if mask[y, x] != is_positive:
            from_mask = self._predict_masks(roi, clicks, mask=state.mask)
            from_click = self._predict_masks(roi, [Click(x, y, True)])
            sign = 1 if is_positive else -1
            candidates = [
                (factor * logits, float(confidence))
                for factor, prediction in ((sign, from_box), (sign, from_mask), (1, from_click))
                for logits, confidence in zip(*prediction, strict=True)
            ]
            editable = ((mask != is_positive) & self._get_editable_pixels(click))[crop]
            position = y - roi[1], x - roi[0]
            region = self._select_region(candidates, editable, position, get_mask_size(mask))
            mask[crop][region], locked[crop][region] = is_positive, True
        for column, row, value in clicks:
            mask[row, column], locked[row, column] = value, True
        logits = geometry.resize_logits(from_box.logits[0], mask[crop].shape)
        if not state.is_user_edited:
            fixed = locked[crop] | self.other_people[crop]
            mask[crop] = np.where(fixed, mask[crop], self._refine_outline(mask[crop], logits))
        score = float(from_box.confidence[0]) * geometry.compute_mask_iou(mask[crop], logits > 0)
        return replace(state, mask=mask, locked=locked, confidence=score, clicks=clicks, roi=roi)

    def _select_roi(self, state: MaskState, click: Click) -> Rois:
        """Enlarge the ROI if `click` is near its edge: the clicked part then extends beyond it."""
        box, segmenter = get_mask_box(state.mask), self.segmenter
        roi = segmenter.compute_roi(box) if state.roi is None else state.roi
        size = np.full(2, segmenter.settings.margin * get_box_sizes(box).max()) + 1
        click_box = create_boxes(np.array(click[:2]) + 0.5, size).clip(0, segmenter.frame_size * 2)
        is_inside = (_merge_boxes(roi, click_box) == roi).all()
        return roi if is_inside else segmenter.compute_roi(_merge_boxes(box, click_box))

    def _select_region(
        self,
        candidates: list[tuple[Tensor, float]],
        editable: Mask,
        position: tuple[int, int],
        person_size: float,
    ) -> Mask:
        """Return the `editable` pixels of the most confident candidate centered on `position`."""
        min_depth, off_center_regions = self.settings.min_click_depth_fraction, []
        for logits, _ in sorted(candidates, key=lambda candidate: -candidate[1]):
            region = (geometry.resize_logits(logits, editable.shape) > 0) & editable
            if region[position]:
                region = geometry.select_components(region, position)
                # A region that covers two corners of the ROI is background.
                if region[[0, 0, -1, -1], [0, -1, 0, -1]].sum() >= 2:
                    continue
                if (depth := geometry.compute_depth_fraction(region, position)) >= min_depth:
                    return region
                if depth >= min_depth / 2:
                    off_center_regions.append(region)
        # Clicks are imprecise, and the smallest region costs least if it is wrong.
        if off_center_regions:
            return min(off_center_regions, key=np.count_nonzero)
        # No candidate fits, so use a disk that is centered on the click and touches the outline.
        rows, columns = np.ogrid[: len(editable), : editable.shape[1]]
        distances = np.hypot(rows - position[0], columns - position[1])
        radius = distances[~editable].min(initial=self.settings.max_shift_fraction * person_size)
        return geometry.select_components(editable & (distances < radius + 0.5), position)

    def _refine_outline(self, mask: Mask, logits: np.ndarray) -> Mask:
        """Near the outline, apply only confident `logits`: the others harm as often as help."""
        depth = np.where(mask, geometry.compute_distances(~mask), geometry.compute_distances(mask))
        band = depth <= self.settings.max_shift_fraction * get_mask_size(mask)
        is_confident = abs(logits) > self.settings.outline_override_logit
        return np.where(band & is_confident, logits > 0, mask)

    def _get_editable_pixels(self, click: Click) -> Mask:
        """Exclude other people's pixels, unless `click` is negative or is on one of them."""
        return ~self.other_people | self.other_people[click.y, click.x] | (not click.is_positive)

    def _predict_masks(
        self, roi: Rois, clicks: Sequence[Click], box: Boxes | None = None, mask: Mask | None = None
    ) -> MaskCandidates:
        table = np.array(clicks, int).reshape(-1, 3)
        table = table[((table[:, :2] >= roi[:2]) & (table[:, :2] < roi[2:])).all(1)]
        points, labels = table[:, :2] + 0.5, table[:, 2].tolist()
        if box is not None:
            points, labels = np.r_[box.reshape(2, 2), points], [TOP_LEFT, BOTTOM_RIGHT, *labels]
        return self.segmenter.predict_candidates(self.frame, roi, points, labels, mask)

    def _paste_mask(self, logits: Tensor, roi: Rois) -> Mask:
        crop = (mask := np.zeros_like(self.other_people))[get_slices(roi)]
        crop[:] = geometry.resize_logits(logits, crop.shape) > 0
        return mask


def _merge_boxes(first: Boxes | Rois, second: Boxes | Rois) -> Boxes:
    return np.r_[np.minimum(first, second)[:2], np.maximum(first, second)[2:]].astype(float)
