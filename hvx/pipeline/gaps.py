"""Propagate masks across the gaps between keyframes, and bisect gaps with high uncertainty."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from hvx.pipeline.compose import MaskField, compose_patches
from hvx.propagation import propagator
from hvx.results.records import Patch
from hvx.runtime.chunks import Chunk
from hvx.runtime.stage_timer import StageTimer
from hvx.runtime.tasks import Task, gather_tasks
from hvx.settings.pipeline import Settings
from hvx.tracking.confidence import key_confidence
from hvx.tracking.follow import halve
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import Track

# Person-frames in a volume that fits a CPU's cache. A GPU takes `Chunk.batch_size` times more.
_VOLUME_ROWS = 64
# Confidence lost for each unit of a gap's uncertainty, which is several times one frame's error.
_UNCERTAINTY_WEIGHT = 0.25

# Maps an interval and its gaps' uncertainties to the confidence of each frame to keep.
type Scorer = Callable[[Interval, Iterator[float]], dict[int, float]]


def fill_gaps(
    intervals: list[Interval],
    chunk: Chunk,
    tracks: Sequence[Track],
    settings: Settings,
    timer: StageTimer,
) -> Task[list[Patch]]:
    """Stages 3 and 4: return the masks of the frames after each `Track.done`."""
    if settings.keyframes.model is None:
        return _propagate_intervals(intervals, chunk, _score_all_frames, settings, timer)
    uncertain: list[Interval] = []

    def score_frames(interval: Interval, uncertainties: Iterator[float]) -> dict[int, float]:
        limit = settings.keyframes.disagreement
        get_confidence = partial(key_confidence, interval.track)
        confidences, rejected = _score_gaps(interval, uncertainties, limit, get_confidence)
        uncertain.extend(rejected)
        return confidences

    def compose_keyframes(pairs: list[tuple[Track, KeyFrame]]) -> list[Patch]:
        pairs = [(t, key) for t, key in pairs if key.frame > t.done and key.box is not None]
        with timer("compose"):
            keys = [key for _, key in pairs]
            rois, phi = propagator.compute_keyframe_level_sets(keys, chunk, settings)
            fields = [
                MaskField(track.number, key.frame, roi, values, key_confidence(track, key), True)
                for (track, key), roi, values in zip(pairs, rois, phi, strict=True)
            ]
            return compose_patches(fields, chunk, settings.edges)

    segmenter = Segmenter(chunk, settings.keyframes)
    patches = compose_keyframes([(gap.track, key) for gap in intervals for key in gap.keys])
    while intervals := [gap for gap in intervals if len(gap.frames) > len(gap.keys)]:
        patches += _propagate_intervals(intervals, chunk, score_frames, settings, timer)
        with timer("key_frames"):
            intervals = yield from gather_tasks(halve(segmenter, gap, tracks) for gap in uncertain)
        uncertain.clear()
        patches += compose_keyframes([(gap.track, gap.keys[1]) for gap in intervals])
    return patches


def _propagate_intervals(
    intervals: list[Interval], chunk: Chunk, score: Scorer, settings: Settings, timer: StageTimer
) -> list[Patch]:
    patches, max_rows = [], _VOLUME_ROWS * (1 if chunk.frames[0].is_cpu else chunk.batch_size)
    for batch in propagator.batch_intervals(intervals, max_rows):
        with timer("propagate"):
            volume = propagator.PackedVolume.pack_intervals(batch, chunk, settings)
            propagated = propagator.propagate_masks(volume, settings)
            uncertainties = iter(propagator.compute_gap_uncertainties(volume, propagated))
        rows = {
            start + frame - interval.frames.start: (interval.track.number, frame, confidence)
            for interval, start in zip(batch, volume.start_rows, strict=True)
            for frame, confidence in score(interval, uncertainties).items()
            if frame > interval.track.done
        }
        with timer("smooth"):
            phi = propagator.smooth_level_sets(volume, propagated, list(rows), settings)
        keys = set(volume.keyframe_rows)
        fields = [
            MaskField(track, frame, volume.crop_boxes[row], values, confidence, row in keys)
            for (row, (track, frame, confidence)), values in zip(rows.items(), phi, strict=True)
        ]
        with timer("compose"):
            patches += compose_patches(fields, chunk, settings.edges)
    return patches


def _score_all_frames(interval: Interval, uncertainties: Iterator[float]) -> dict[int, float]:
    """Keep every frame: the paper adds no keyframes, and also smooths the existing ones."""
    nearest = {n: min(interval.keys, key=lambda key: abs(key.frame - n)) for n in interval.frames}
    between, _ = _score_gaps(interval, uncertainties, math.inf, lambda key: key.confidence)
    return {n: key.confidence for n, key in nearest.items()} | between


def _score_gaps(
    interval: Interval,
    uncertainties: Iterator[float],
    limit: float,
    get_confidence: Callable[[KeyFrame], float],
) -> tuple[dict[int, float], list[Interval]]:
    """Return the frame confidences of gaps with uncertainty up to `limit`, and the other gaps."""
    confidences, rejected = dict[int, float](), []
    for left, right in pairwise(interval.keys):
        uncertainty, between = next(uncertainties), range(left.frame + 1, right.frame)
        visible = [key for key in (left, right) if key.box is not None]
        if not between or not visible:
            continue
        if uncertainty > limit:
            rejected.append(Interval.between(interval.track, [left, right]))
        else:
            confidence = min(map(get_confidence, visible)) * (1 - _UNCERTAINTY_WEIGHT * uncertainty)
            confidences |= dict.fromkeys(between, confidence)
    return confidences, rejected
