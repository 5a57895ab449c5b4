"""The quick half of live video: bring each person's last key frame up to the present frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hvx.boxes import Boxes, denormalize_boxes, get_box_areas, get_box_centers
from hvx.live.scout import Known
from hvx.pipeline.compose import MaskField, compose_patches
from hvx.propagation import propagator
from hvx.results.records import Patch
from hvx.runtime.chunks import Chunk
from hvx.settings.pipeline import Settings
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import KeyFrame
from hvx.tracking.segmenter import despeckle

# Pixels of a window that one CPU thread composes in a quarter of a frame's time.
_PIXELS = 300_000


@dataclass
class _Carried:
    """`mask` holds a level set in place of logits, and `picture` is its frame."""

    known: Known
    mask: KeyFrame
    picture: Tensor
    speed: Boxes


class Carrier:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._people: dict[int, _Carried] = {}
        self._last: list[Patch] = []

    def patches(self, known: Mapping[int, Known], chunk: Chunk, steps: int | None) -> list[Patch]:
        """Return each track's mask on the chunk's own frame. Show it every frame in turn.

        In real time, a late key frame may catch up in so many `steps`. With none, the last masks
        only keep their speed.
        """
        if steps == 0:
            return [self._coasted(patch, chunk) for patch in self._last if patch.track in known]
        self._people = {n: self._updated(one, chunk) for n, one in known.items()}
        now = chunk.start
        for left in range(steps or 1, 0, -1):
            shown = (p for p in self._people.values() if p.mask.box is not None)
            if late := [p for p in shown if p.mask.frame < now]:
                ends = [p.mask.frame + -(-(now - p.mask.frame) // left) for p in late]
                self._step(late, [max(end, chunk.buffer_start) for end in ends], chunk)
        fields = []
        for n, p in self._people.items():
            if p.mask.box is not None:
                key, confidence = p.known.track.keys[-1].frame == now, p.known.confidence
                fields.append(MaskField(n, now, p.mask.window, p.mask.logits, confidence, key))
        if steps and chunk[now].is_cpu:
            self._last = [patch for field in fields for patch in self._coarse(field, chunk)]
        else:
            self._last = compose_patches(fields, chunk, self.settings.edges)
        return self._last

    def _coasted(self, patch: Patch, chunk: Chunk) -> Patch:
        shift = self._people[patch.track].speed * (chunk.start - patch.frame)
        room = np.subtract(chunk.size, patch.scores.shape[::-1])
        left, top = np.add([patch.left, patch.top], shift).round().clip(0, room).astype(int)
        return replace(patch, frame=chunk.start, left=left, top=top, key=False)

    def _coarse(self, field: MaskField, chunk: Chunk) -> list[Patch]:
        """Compose a large window on every nth pixel, and repeat those."""
        n = math.ceil(math.sqrt(get_box_areas(field.roi) / (_PIXELS * torch.get_num_threads())))
        x0, y0, x1, y1 = field.roi.tolist()
        picture = chunk[field.frame][:, y0:y1:n, x0:x1:n]
        whole = replace(field, roi=np.array([0, 0, picture.shape[2], picture.shape[1]]))
        own = replace(chunk, frames=[picture], buffer_start=field.frame)
        patches = []
        for patch in compose_patches([whole], own, self.settings.edges):
            left, top = x0 + n * patch.left, y0 + n * patch.top
            scores = patch.scores.repeat(n, 1).repeat(n, 0)[: y1 - top, : x1 - left]
            patches.append(replace(patch, left=left, top=top, scores=scores))
        return patches

    def _updated(self, known: Known, chunk: Chunk) -> _Carried:
        track, key = known.track, known.track.keys[-1]
        old = self._people.get(track.number)
        if old and old.known.track.keys[-1].logits is key.logits:
            return replace(old, known=known)
        [window], [phi] = propagator.compute_keyframe_level_sets([key], chunk, self.settings)
        frames, boxes = track.frames[-2:], track.boxes[-2:]
        shift = get_box_centers(boxes[-1]) - get_box_centers(boxes[0])
        speed = shift / max(frames[-1] - frames[0], 1)
        return _Carried(known, replace(key, window=window, logits=phi.cpu()), known.picture, speed)

    def _step(self, people: list[_Carried], ends: list[int], chunk: Chunk) -> None:
        """Carry each mask to a later frame, as if that were the next."""
        intervals, pictures = list[Interval](), list[Tensor]()
        for one, end in zip(people, ends, strict=True):
            assert one.mask.box is not None
            rows = range(len(pictures), len(pictures) + 2)
            shift = one.speed * (end - one.mask.frame)
            boxes = np.stack([one.mask.box, one.mask.box + np.tile(shift, 2)])
            key = replace(one.mask, frame=rows[0])
            intervals.append(Interval(one.known.track, rows, boxes, [key]))
            pictures += [one.picture, chunk[end]]
        pairs = replace(chunk, frames=pictures, buffer_start=0)
        volume = propagator.PackedVolume.pack_intervals(intervals, pairs, self.settings)
        phi = propagator.propagate_masks(volume, self.settings).phi[1::2].cpu()
        for one, end, values, window in zip(
            people, ends, phi, volume.crop_boxes[1::2], strict=True
        ):
            assert one.mask.box is not None
            # A speck that is carried on grows, and draws the window away.
            if (box := despeckle(values.numpy(), self.settings.keyframes.speck)) is not None:
                box = denormalize_boxes(box, window)
                shift = get_box_centers(box) - get_box_centers(one.mask.box)
                one.speed = (one.speed + shift / (end - one.mask.frame)) / 2
            one.mask = replace(one.mask, frame=end, window=window, logits=values, box=box)
            one.picture = chunk[end]
