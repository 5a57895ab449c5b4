"""Stages 1 and 2 of the paper: cluster detections into people, then apply templates."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hvx.boxes import Boxes, compute_intersections, compute_ious, get_box_areas, interpolate_boxes
from hvx.paper.top_down import choose_key_frames, segment_keyframes
from hvx.runtime.tasks import Request, Task, gather_tasks, submit_request
from hvx.tracking.base import BaseTracker
from hvx.tracking.detection import Detection, Look, boxes_of, wanted
from hvx.tracking.intervals import Interval
from hvx.tracking.track import Status, Track

_CROP_SIZE = (32, 16)
# A box duplicates a higher-scoring one above this overlap (of the smaller) and similarity.
_MIN_OVERLAP, _MIN_SIMILARITY = 0.7, 0.8


@dataclass(eq=False)
class Clusters(BaseTracker):
    """Clusters detections by appearance and spatiotemporal coherence.

    A track's only memory is the running mean of its colors, and `support` counts its detections.
    """

    _bank: Tensor

    def _step(self, frames: range, ends_shot: bool) -> Task[list[Interval]]:
        stride = max(round(self.settings.detector.interval * self.chunk.fps), 1)
        shot = self._state.shot
        if self.given:
            for frame in self.given.frames(frames):
                yield from self._assign_detections(frame, self.given.on(frame, self.chunk.size))
        elif self.detects:
            passes = [n for n in frames if (n - shot) % stride == 0 or n == frames[-1]]
            yield from self._run_detection_passes(passes)
        self._expire_tracks(frames[-1])

        # Too few detections are a false positive, unless the shot is too short for more.
        min_support = 1 if self.given else self.settings.clusters.min_detections
        if ends_shot:
            min_support = min(min_support, (frames[-1] - shot) // stride + 1)
        earliest = max(shot, self.chunk.buffer_start)
        ready = [t for t in self.tracks if t.frames[-1] >= max(earliest, t.done + 1)]
        return self._create_intervals([track for track in ready if track.support >= min_support])

    def _run_detection_passes(self, passes: list[int]) -> Task[None]:
        """With no visible track, skip passes; run the skipped ones only after a detection."""
        while passes:
            is_active = self._with(Status.VISIBLE) or passes[0] == self._state.shot
            count = 1 if is_active else self.settings.clusters.idle_stride_passes
            (*skipped, frame), passes = passes[:count], passes[count:]
            detections = yield from self._detect_people(frame)
            for earlier in skipped if detections else []:
                earlier_detections = yield from self._detect_people(earlier)
                yield from self._assign_detections(earlier, earlier_detections)
            yield from self._assign_detections(frame, detections)

    def _detect_people(self, frame: int) -> Task[list[Detection]]:
        detections = yield from Look(self.chunk, frame, self.settings.detector).whole()
        self._note(frame, detections)
        return detections

    def _expire_tracks(self, frame: int) -> None:
        since = max(frame - self.settings.clusters.max_missed_frames, self.chunk.buffer_start)
        self.end(*(track.number for track in self.tracks if track.frames[-1] < since))

    def _assign_detections(self, frame: int, detections: list[Detection]) -> Task[None]:
        self._expire_tracks(frame)
        if not detections:
            return
        tasks = (self._embed_colors(frame, detection.box) for detection in detections)
        colors = np.stack((yield from gather_tasks(tasks)))
        if not self.given:
            unique = np.flatnonzero(~_find_duplicates(boxes_of(detections), colors))
            detections, colors = [detections[n] for n in unique], colors[unique]
        size, follow = self.chunk.size, self.settings.follow
        is_confident = [d.score >= self.settings.detector.min_score for d in detections]
        can_start = np.array(is_confident) & [wanted(d.box, size, follow) for d in detections]
        matches = self._match_tracks(frame, detections, colors, can_start)
        weight = self.settings.clusters.color_update_fraction
        for n, color in enumerate(torch.from_numpy(colors)):
            if track := matches.get(n):
                color = torch.lerp(track.memories[0].cpu(), color, weight)
            elif can_start[n]:
                track = replace(self._new(detections[n].given), status=Status.VISIBLE)
            else:
                continue
            track = track.at(frame, detections[n].box)
            self._keep(replace(track, memories=[color], support=track.support + 1))

    def _match_tracks(
        self, frame: int, detections: list[Detection], colors: np.ndarray, can_start: np.ndarray
    ) -> dict[int, Track]:
        if not (tracks := self._with(Status.VISIBLE)):
            return {}
        config, boxes = self.settings.clusters, boxes_of(detections)
        predicted = np.stack([track.expected_box(frame) for track in tracks])
        latest = np.stack([track.boxes[-1] for track in tracks])
        overlap = np.maximum(compute_ious(predicted, boxes), compute_ious(latest, boxes))
        track_colors = np.stack([track.memories[0].cpu() for track in tracks])
        score = overlap + config.color_weight * track_colors @ colors.T
        min_iou = np.where(can_start, config.min_iou, config.low_score_min_iou)
        is_match = (overlap > min_iou) & (score > config.min_match_score)
        # Prefer high-confidence boxes, then tracks with more support and more recent detections.
        priority = [1 + min(t.support, 10) / 50 - (frame - t.frames[-1]) / 200 for t in tracks]
        score = is_match * (score + can_start) * np.array(priority)[:, None]
        track_ids = np.array([[track.given] for track in tracks])
        ids = np.array([detection.given for detection in detections])
        score = np.where((track_ids >= 0) | (ids >= 0), 3 * (track_ids == ids), score)
        pairs = zip(*linear_sum_assignment(score, maximize=True), strict=True)
        return {int(box): tracks[track] for track, box in pairs if score[track, box]}

    def _embed_colors(self, frame: int, box: Boxes) -> Task[Tensor]:
        """Embed the colors in `box`, weighted towards its center, where the person probably is."""
        roi = np.r_[np.floor(box[:2]), np.ceil(box[2:])].astype(int)
        weights = torch.hann_window(_CROP_SIZE[1], periodic=False).expand(_CROP_SIZE)
        request = Request("embed", self.chunk[frame], roi, 1, (weights,), self.chunk.batch_size)
        return submit_request(request)

    def _create_intervals(self, tracks: list[Track]) -> list[Interval]:
        settings, selected, start = self.settings.templates, [], self.chunk.buffer_start
        for track in tracks:
            new_frames = [n for n in track.frames if n > track.done and n >= start]
            seed = f"{self.settings.seed} {self.chunk.start} {track.number}"
            selected += [(track, n) for n in choose_key_frames(new_frames, settings.share, seed)]
        boxes = np.array([track.boxes[track.frames.index(n)] for track, n in selected])
        keys = segment_keyframes(self._bank, self.chunk, [n for _, n in selected], boxes, settings)

        intervals = []
        for track in tracks:
            new = [key for (owner, _), key in zip(selected, keys, strict=True) if owner is track]
            # Start from the last keyframe of the previous chunk, so that its shape propagates.
            old = [key for key in track.keys if start <= key.frame <= track.done][-1:]
            first = old[0].frame if old else max(track.done + 1, track.frames[0], start)
            frames = range(first, track.frames[-1] + 1)
            path = interpolate_boxes(frames, track.frames, np.stack(track.boxes))
            path = gaussian_filter1d(path, 1, 0, mode="nearest")
            self._keep(replace(track, keys=track.keys + new))
            intervals.append(Interval(track, frames, path, old + new))
        return intervals


def _find_duplicates(boxes: Boxes, colors: np.ndarray) -> np.ndarray:
    """Flag the boxes that show all or part of the same person as an earlier box."""
    areas = get_box_areas(boxes)
    overlap = compute_intersections(boxes, boxes) / np.minimum.outer(areas, areas)
    return np.tril((overlap > _MIN_OVERLAP) & (colors @ colors.T > _MIN_SIMILARITY), -1).any(1)
