"""Propagate a corrected mask through time, in one direction.

The mask model tracks the person from the corrected frame. The regions that the user added or
removed are updated while they remain visible. The rest of the mask is refined only near that frame,
since farther away the prediction is no more accurate than the original mask.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hvx.corrections import mask_geometry as geometry
from hvx.corrections.mask_geometry import Mask, get_mask_box, get_mask_size, get_slices
from hvx.corrections.revision_builder import Correction
from hvx.corrections.segmenter import InteractiveSegmenter
from hvx.models.mask_selection import score_stability
from hvx.results.run_lengths import decode_mask_rle
from hvx.results.volumes import Volumes, render_label_images
from hvx.runtime.batcher import MAX_LOGIT
from hvx.settings.corrections import CorrectionSettings
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.track import Track

_MIN_SAME_OBJECT_IOU = 0.3

# A frame index, and the frame's new mask and confidence, or None if the mask is unchanged.
type FrameUpdate = tuple[int, tuple[Mask, float] | None]


def propagate_mask(
    correction: Correction,
    step: int,
    base: Volumes,
    segmenter: InteractiveSegmenter,
    settings: CorrectionSettings,
) -> Iterator[FrameUpdate]:
    """Yield updates to `base`, the uncorrected result: forward if `step` is 1, backward if -1."""
    shape, person_id = (base.height, base.width), correction.person
    old_mask, new_mask = (decode_mask_rle(rle, shape) for rle in (correction.old, correction.new))
    end = correction.stop if step > 0 else correction.start - 1
    if not (frames := range(correction.frame + step, end, step)) or not (old_mask | new_mask).any():
        return
    keyframe = segmenter.encode_keyframe(new_mask if new_mask.any() else old_mask, correction.frame)
    if not (track := Track(correction.track).begun(keyframe)).boxes:
        return  # The mask is below the model's resolution.
    if not new_mask.any():
        yield from _propagate_removal(track, frames, person_id, base, segmenter)
        return
    regions = [EditedRegion(is_added, old_mask, new_mask, settings) for is_added in (True, False)]
    radius, idle_count = settings.outline_radius_frames, 0
    for distance, frame in enumerate(frames, 1):
        keyframe = segmenter.predict_keyframe(track, frame)
        labels = render_label_images(base, [frame])[0]
        logits, old_mask = _paste_logits(keyframe, shape), labels == person_id
        min_visible_area = (1 - segmenter.settings.covered) * np.count_nonzero(logits > 0)
        logits[(labels > 0) & ~np.isin(labels, [person_id, *correction.rivals])] = -MAX_LOGIT
        if np.count_nonzero(prediction := logits > 0) <= min_visible_area:
            keyframe, mask, is_active = keyframe.absent(), old_mask, False
        else:
            mask = _refine_mask(old_mask, logits, settings) if distance <= radius else old_mask
            for region in regions:
                mask = np.where(region.track_pixels(old_mask, prediction), region.is_added, mask)
            if distance <= radius and not old_mask.any():
                mask = prediction  # The original run lost the person: there is no mask to refine.
            is_active = any(region.is_visible for region in regions)
        confidence = keyframe.confidence * float(score_stability(keyframe.logits))
        confidence *= geometry.compute_mask_iou(mask, prediction)
        yield frame, (mask, confidence) if (mask != old_mask).any() else None
        track = segmenter.advance_track(track, keyframe)
        idle_count = 0 if is_active else idle_count + 1
        timeout_frames = radius / 2 if mask.any() else settings.lost_timeout_seconds * base.fps
        if distance >= radius and idle_count >= timeout_frames:
            return


def _refine_mask(old_mask: Mask, logits: NDArray[np.float32], settings: CorrectionSettings) -> Mask:
    """Add all confident pixels. Remove only thin strips: a missed limb is confident background."""
    mask, prediction = old_mask | (logits > settings.override_logit), logits > 0
    crop = get_slices(get_mask_box(old_mask | prediction))
    strip_width = settings.min_part_width_fraction * get_mask_size(prediction)
    strip = geometry.compute_distances(prediction[crop]) <= strip_width
    mask[crop] &= ~(strip & (logits[crop] < -settings.override_logit))
    return mask


def _propagate_removal(
    track: Track, frames: range, person_id: int, base: Volumes, segmenter: InteractiveSegmenter
) -> Iterator[FrameUpdate]:
    """Track the object that was mislabeled as `person_id`, and clear their mask while on it."""
    for frame in frames:
        keyframe = segmenter.predict_keyframe(track, frame)
        mask = render_label_images(base, [frame])[0] == person_id
        prediction = _paste_logits(keyframe, mask.shape) > 0
        if geometry.compute_mask_iou(mask, prediction) < _MIN_SAME_OBJECT_IOU:
            return
        yield frame, (np.zeros_like(mask), 0)
        track = segmenter.advance_track(track, keyframe)


class EditedRegion:
    """The pixels that the user added or removed, tracked with the person. Excludes thin strips."""

    def __init__(self, is_added: bool, old: Mask, new: Mask, settings: CorrectionSettings) -> None:
        self.is_added, self.is_visible, self._settings = is_added, True, settings
        self._pixels, self._centroid = self._compute_difference(old, new), np.argwhere(new).mean(0)
        self._size_fraction = get_mask_size(self._pixels) / get_mask_size(new)
        self._is_whole_mask = not (old & new).any()

    def track_pixels(self, old: Mask, new: Mask) -> Mask:
        """Return the components of the next frame's mask difference that continue this region."""
        self.is_visible, settings, pixels = False, self._settings, np.zeros_like(old)
        if not self._size_fraction or not (difference := self._compute_difference(old, new)).any():
            return pixels
        centroid, size = np.argwhere(new).mean(0), get_mask_size(new)
        expected = np.roll(self._pixels, (centroid - self._centroid).round().astype(int), (0, 1))
        crop = get_slices(get_mask_box(difference | expected))
        seeds = geometry.compute_distances(expected[crop]) <= settings.max_shift_fraction * size
        pixels[crop] = geometry.select_components(difference[crop], seeds)
        # Above max_growth_ratio it has leaked to another object; below the inverse it is vanishing.
        growth = 1 if self._is_whole_mask else get_mask_size(pixels) / (self._size_fraction * size)
        if not pixels.any() or growth > settings.max_growth_ratio:
            return np.zeros_like(old)
        self._pixels, self._centroid = pixels, centroid
        self.is_visible = growth * settings.max_growth_ratio >= 1
        return pixels

    def _compute_difference(self, old: Mask, new: Mask) -> Mask:
        if (difference := new & ~old if self.is_added else old & ~new).any() and (old & new).any():
            crop = get_slices(get_mask_box(difference))
            width = max(round(self._settings.min_part_width_fraction * get_mask_size(new)), 2) | 1
            eroded = ndimage.minimum_filter(difference[crop], width, mode="constant")
            difference[crop] &= ndimage.maximum_filter(eroded, 2 * width + 1)
        return difference


def _paste_logits(keyframe: KeyFrame, shape: tuple[int, ...]) -> NDArray[np.float32]:
    crop = (logits := np.full(shape, -MAX_LOGIT, np.float32))[get_slices(keyframe.window)]
    crop[:] = geometry.resize_logits(keyframe.logits, crop.shape)
    return logits
