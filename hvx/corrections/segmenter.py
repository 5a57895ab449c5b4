"""Synchronous calls to the mask model, on the frames of a finished result."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.boxes import Boxes, Rois, compute_rois
from hvx.corrections.frames import FrameCache
from hvx.corrections.mask_geometry import Mask, get_mask_box, get_slices
from hvx.models.protocols import MaskCandidates
from hvx.pipeline import Pipeline
from hvx.results.volumes import Volumes
from hvx.runtime.batcher import MAX_LOGIT
from hvx.runtime.chunks import FrameReader
from hvx.tracking.follow import follow
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import RECENT, Track


class InteractiveSegmenter:
    def __init__(self, pipeline: Pipeline, read_frames: FrameReader, volumes: Volumes) -> None:
        self.settings = pipeline.settings.keyframes
        self.frame_size = volumes.width, volumes.height
        self._frames = FrameCache(read_frames, volumes, pipeline.device)
        self._run_task = pipeline.batcher.run_task

    def compute_roi(self, box: Boxes) -> Rois:
        return compute_rois(box, self.settings.margin, self.settings.size, self.frame_size)

    def predict_candidates(
        self, frame: int, roi: Rois, points: Boxes, labels: list[int], prior_mask: Mask | None
    ) -> MaskCandidates:
        """Return the candidate masks for `points` in `roi`, as edits of `prior_mask` if any."""
        segmenter = self._create_segmenter(frame, frame)
        logits = None if prior_mask is None else _convert_to_logits(prior_mask, roi, segmenter)
        return self._run_task(segmenter.click(frame, roi, points, labels, logits))

    def encode_keyframe(self, mask: Mask, frame: int) -> KeyFrame:
        """Create a keyframe, with its memory encoding, from a non-empty `mask`."""
        segmenter, roi = self._create_segmenter(frame, frame), self.compute_roi(get_mask_box(mask))
        return self._run_task(segmenter.adopt(frame, roi, _convert_to_logits(mask, roi, segmenter)))

    def predict_keyframe(self, track: Track, frame: int) -> KeyFrame:
        segmenter = self._create_segmenter(track.keys[-1].frame, frame)
        return self._run_task(follow(segmenter, track, frame))

    def advance_track(self, track: Track, keyframe: KeyFrame) -> Track:
        """Append `keyframe`, and discard the keyframes that will not be read again."""
        track = track.advanced(keyframe, self.settings.memories)
        hidden_keyframes = [keyframe] if keyframe.box is None else []
        return replace(track, keys=track.shown[-RECENT:] + hidden_keyframes)

    def _create_segmenter(self, origin: int, target: int) -> Segmenter:
        return Segmenter(self._frames.get_chunk(origin, target), self.settings)


def _convert_to_logits(mask: Mask, roi: Rois, segmenter: Segmenter) -> Tensor:
    pixels = torch.from_numpy(mask[get_slices(roi)]).float()[None, None]
    coverage = F.interpolate(pixels, segmenter.grid, mode="bilinear", antialias=True)[0, 0]
    return MAX_LOGIT * (2 * coverage - 1)
