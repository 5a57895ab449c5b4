"""Stage 1: where people are on a frame, from the detector or from the user's own boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvx.boxes import (
    Boxes,
    Rois,
    compute_intersections,
    compute_ious,
    denormalize_boxes,
    get_box_areas,
    get_box_centers,
    get_box_sizes,
)
from hvx.results.records import Candidate
from hvx.runtime.chunks import Chunk
from hvx.runtime.tasks import Request, Task, gather_tasks, submit_request
from hvx.settings.pipeline import DetectorSettings, FollowSettings

type Size = tuple[int, int]  # a frame's width and height

_TILE_OVERLAP = 0.2
# Tiles cost five looks, so they need this many people to be expected.
_CROWD = 3
# A box within this share of a window's side is cut off by it.
_BORDER = 0.01


@dataclass(frozen=True, eq=False)
class Detection:
    """A box that may hold a person.

    Attributes:
        given: the user's id, or -1.
        mask: coarse, positive on the person, and over `window`; empty if there is none.
    """

    box: Boxes
    score: float
    given: int = -1
    mask: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    window: Rois = field(default_factory=lambda: np.zeros(4, int))

    def size(self, frame: tuple[int, int]) -> float:
        """The box's longer side, as a share of the geometric mean of the frame's sides."""
        return float(get_box_sizes(self.box).max() / np.sqrt(frame[0] * frame[1]))

    def candidate(self, frame: int) -> Candidate:
        left, top, right, bottom = self.box.tolist()
        return Candidate(frame, left, top, right, bottom, self.score)


def boxes_of(detections: Sequence[Detection]) -> Boxes:
    return np.array([one.box for one in detections]).reshape(-1, 4)


def wanted(box: Boxes, size: tuple[int, int], settings: FollowSettings) -> bool:
    """Whether the user's choice of people lets a box of a (width, height) frame start a track."""
    region, place = settings.region or [0, 0, 1, 1], get_box_centers(box) / size
    inside = ((place >= region[:2]) & (place <= region[2:])).all()
    return bool(inside and get_box_sizes(box).max() >= settings.min_height * size[1])


class GivenBoxes:
    """The user's (N, 7) rows of frame, id or -1, x0, y0, x1, y1 and score."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows[rows[:, 0].argsort(stable=True)].double().numpy()
        self.largest_id = int(self._rows[:, 1].max(initial=0))

    def frames(self, frames: range) -> list[int]:
        """Return those of the frames that have a box."""
        return np.unique(self._on(frames.start, frames.stop)[:, 0]).astype(int).tolist()

    def on(self, frame: int, size: tuple[int, int]) -> list[Detection]:
        rows = self._on(frame, frame + 1)
        return _real([Detection(row[2:6].clip(0, size * 2), 1, int(row[1])) for row in rows])

    def _on(self, start: int, stop: int) -> Boxes:
        return self._rows[slice(*np.searchsorted(self._rows[:, 0], [start, stop]))]


@dataclass(frozen=True)
class Look:
    """The detector's view of one frame of a chunk. Detections come the surest first."""

    chunk: Chunk
    frame: int
    settings: DetectorSettings

    def whole(self, turned: bool = False, detail: int = 0) -> Task[list[Detection]]:
        """Look at the frame and, if `turned`, for people who are not upright.

        With a `detail` of 1 it looks at a higher resolution, and with 2 at tiles too. If the people
        prove too small for 0, it looks again. A crop round each doubtful box would cost less, but
        DETR does worse on those than on the whole frame.
        """
        tiles = _tiles(self.chunk.size, max(self.settings.tiles, detail))
        zoom = self.settings.zoom if self.settings.zoom and detail == 1 else 1
        views = yield from gather_tasks(self._detect(tile, zoom) for tile in tiles)
        found = self._distinct([one for view in views for one in view])
        if not detail and (detail := self.detail_for(found)):
            return (yield from self.whole(turned, detail))
        if turned:
            tasks = (self._detect(tiles[0], self.settings.turned_scale, n) for n in (1, 2, 3))
            views = yield from gather_tasks(tasks)
            for one in self._distinct([one for view in views for one in view]):
                known = boxes_of([old for old in found if old.score >= self.settings.certain])
                taken = compute_intersections(one.box[None], known).sum() / get_box_areas(one.box)
                if one.score >= self.settings.certain and taken < self.settings.turned_overlap:
                    # A turned street is full of shapes like people, so this never proves much.
                    found = self._distinct([*found, replace(one, score=self.settings.certain)])
        return found

    def detail_for(self, found: Sequence[Detection]) -> int:
        """Return 1 if some are small, 2 if many and most are half that size, and otherwise 0.

        One small person of whom the detector is certain needs no closer look.
        """
        own = self.settings
        likely = [one for one in found if one.score >= own.likely]
        if not likely or own.tiles > 1 or own.zoom is None:
            return 0
        sizes = np.array([one.size(self.chunk.size) for one in likely])
        scores = np.array([one.score for one in likely])
        small, tiny = scores[sizes < own.small], scores[sizes < own.small / 2]
        if tiny.sum() >= max(_CROWD, scores.sum() / 2):
            return 2
        return int(len(small) > 1 or (small < own.certain).any())

    def _distinct(self, found: list[Detection]) -> list[Detection]:
        """Non-maximum suppression."""
        found = sorted(found, key=lambda one: -one.score)
        same = compute_ious(boxes_of(found), boxes_of(found)) > self.settings.duplicate
        kept: list[int] = []
        for n in range(len(found)):
            kept += [] if same[n, kept].any() else [n]
        return [found[n] for n in kept]

    def _detect(self, window: Rois, scale: float = 1, turns: int = 0) -> Task[list[Detection]]:
        """Leave out what the window cuts off. Only the whole frame can be turned."""
        image, seen = self.chunk[self.frame], window
        if turns:
            image = image.rot90(turns, (1, 2))
            seen = np.array([0, 0, image.shape[2], image.shape[1]])
        request = Request("detect", image, seen, scale, batch_size=self.chunk.batch_size)
        boxes, scores, masks = yield from submit_request(request)
        shares, masks = boxes.double().numpy(), torch.rot90(masks, -turns, (1, 2)).numpy()
        for _ in range(turns):
            shares = shares[:, [3, 0, 1, 2]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
        cut = (abs(shares - [0, 0, 1, 1]) < _BORDER) & (window != [0, 0, *self.chunk.size])
        kept = np.flatnonzero((scores.numpy() >= self.settings.faint) & ~cut.any(1))
        boxes, scores = denormalize_boxes(shares[kept], window), scores.numpy()[kept]
        # In a close-up the detector cannot choose between two boxes, and shares the score out.
        close = get_box_areas(boxes) > self.settings.close_up * np.prod(self.chunk.size)
        same = (compute_ious(boxes, boxes) > 0.5) & close & close[:, None]
        pooled = 1 - np.where(same, 1 - scores, 1).prod(1)
        best = scores >= (same * scores).max(1, initial=0)
        rows = zip(boxes, np.maximum(scores, pooled * best).tolist(), masks[kept], strict=True)
        return _real([Detection(box, score, -1, mask, window) for box, score, mask in rows])


def _real(found: list[Detection]) -> list[Detection]:
    return [one for one in found if get_box_sizes(one.box).min() >= 2]


def _tiles(size: tuple[int, int], count: int) -> Rois:
    """Return the whole frame and, if `count` is above one, count × count overlapping tiles."""
    share = 1 / (count - (count - 1) * _TILE_OVERLAP)
    starts = np.linspace(0, 1 - share, count if count > 1 else 0)
    tiles = [[x, y, x + share, y + share] for x in starts for y in starts]
    return (np.array([[0, 0, 1, 1], *tiles]) * (size * 2)).round().astype(int)
