"""Find a known person on another frame, by the mask model's memory of them."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hvx.boxes import Boxes, compute_intersections, create_boxes, get_box_centers, get_box_sizes
from hvx.runtime.tasks import Task
from hvx.tracking.intervals import Interval
from hvx.tracking.keyframes import KeyFrame, likeness, overlaps
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import RECENT, Status, Track

_MOST_RETRIES = 2
# A mask within this share of its window's side touches that side.
_BORDER = 0.02


def follow(segmenter: Segmenter, track: Track, frame: int, small: bool = False) -> Task[KeyFrame]:
    """Return a track's next key frame, forward or backward in time."""
    box, visible = track.expected_box(frame), track.status == Status.VISIBLE
    key = yield from _search(segmenter, frame, box, track.memories, small, visible)
    if key.box is None or not (shown := track.shown[-RECENT:]):
        return key
    # A mask model that has lost the person settles, often very surely, on something else.
    settings, alike = segmenter.settings, max(likeness(k.signature, key.signature) for k in shown)
    near = compute_intersections(key.box[None], np.stack([box, track.boxes[-1]])).any()
    strays = alike < (settings.likeness_near if near else settings.likeness_far)
    min_confidence = settings.least if visible else settings.back
    return key.absent() if strays or key.confidence < min_confidence else key


def halve(segmenter: Segmenter, gap: Interval, tracks: Sequence[Track]) -> Task[Interval]:
    """Return a gap with a new key frame in its middle, which reads the two ends' memories."""
    middle = len(gap.frames) // 2
    boxes = gap.boxes[[0, middle, -1]]
    box = (boxes[1] + np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])) / 2
    nearest = [key.memory for key in gap.keys if key.box is not None and key.memory is not None]
    memories, small = [gap.track.memories[0], *nearest], any(key.small for key in gap.keys)
    key = yield from _search(segmenter, gap.frames[middle], box, memories, small, visible=False)
    if any(end.box is None for end in gap.keys):
        # Next to where a person vanishes, the mask is drawn to whoever hides them.
        others = (k for track in tracks if track.number != gap.track.number for k in track.keys)
        covered, _ = overlaps(key, [k for k in others if abs(k.frame - key.frame) <= 2])
        if covered.max(initial=0) > segmenter.settings.covered:
            key = key.absent()
    return Interval.between(gap.track, [gap.keys[0], key, gap.keys[1]])


def _search(
    segmenter: Segmenter, frame: int, box: Boxes, memories: list[Tensor], small: bool, visible: bool
) -> Task[KeyFrame]:
    """Look round a box, and again more widely if the window misses the person or cuts them off."""
    key = yield from segmenter.track(frame, box, memories, small)
    reach = segmenter.settings.wider * get_box_sizes(box).max()
    for _ in range(_MOST_RETRIES):
        if key.box is None and visible:
            wider = create_boxes(get_box_centers(box), get_box_sizes(box) + 2 * reach)
        elif key.box is not None and (cut := _cut_sides(key, segmenter.chunk.size)).any():
            grown = key.box + cut * [-1, -1, 1, 1] * reach
            size = np.maximum(get_box_sizes(grown), get_box_sizes(box))
            wider = create_boxes(get_box_centers(grown), size)
        else:
            break
        if (again := (yield from segmenter.track(frame, wider, memories, small))).box is None:
            break
        key = again
    return key


def _cut_sides(key: KeyFrame, size: tuple[int, int]) -> np.ndarray:
    """Return which sides of the window, other than the frame's own, the mask touches."""
    assert key.box is not None
    touches = np.abs(key.box - key.window) < _BORDER * np.tile(get_box_sizes(key.window), 2)
    return touches & (key.window != [0, 0, *size])
