"""When to spend: who gets a key frame, at what size, and when the detector looks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from hvx.boxes import Boxes, create_boxes, get_box_areas, get_box_centers, get_box_sizes
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import KeyFrameSettings, Settings
from hvx.tracking.keyframes import KeyFrame, overlaps
from hvx.tracking.track import RECENT, Status, Track


@dataclass(frozen=True)
class LastLook:
    """What the scheduler remembers of the detector's last look.

    Attributes:
        thumbnail, boxes: the frame, and the people who were known on it.
        turned: the last frame that was also looked at sideways and upside down, on schedule.
        unsettled: whether someone was in doubt then, or has been lost since.
        spent: the key frames that have been made since.
        detail: how closely the people's sizes call for looking.
    """

    frame: int
    thumbnail: NDArray[np.float32]
    boxes: list[Boxes] = field(default_factory=list)
    turned: int = 0
    unsettled: bool = False
    spent: int = 0
    detail: int = 0


def look_is_due(
    last: LastLook,
    frame: int,
    final: bool,
    visible: Sequence[Track],
    thumbnails: Thumbnails,
    fps: float,
    settings: Settings,
) -> bool:
    """`final` is for a shot's last frame, which is the last chance to find anyone."""
    own = settings.detector
    # Rounded to the nearer tick, so that half a second is not stretched to the one after.
    waited = (frame - last.frame + settings.keyframes.stride / 2) / fps
    busy = own.key_frames is not None and last.spent >= own.key_frames
    if busy or waited >= own.max_interval:
        return True
    if waited < own.interval * (0.5 if final else 1):
        return False
    boxes = [*last.boxes, *(track.expected_box(frame) for track in visible)]
    known = [create_boxes(get_box_centers(box), 1.2 * get_box_sizes(box)) for box in boxes]
    count_changes = thumbnails.count_unexplained_pixels
    return last.unsettled or count_changes(last.thumbnail, frame, known) >= own.stir


def key_frame_is_due(
    track: Track, ahead: int, change: float, thumbnails: Thumbnails, settings: KeyFrameSettings
) -> bool:
    """Whether waiting until frame `ahead` would leave too much to propagation."""
    key = track.keys[-1]
    if key.box is None or ahead - key.frame > settings.max_gap:
        return True
    return thumbnails.measure_change(key.frame, ahead, key.box) > change


def next_stride(track: Track, key: KeyFrame, settings: KeyFrameSettings) -> int:
    """Halve the stride while the shape changes fast and the mask model struggles to follow it.

    It loses limbs that jump. In a crowd, a shape changes mostly because others pass before it.
    """
    stride, before = track.stride or settings.stride, track.keys[-1]
    if key.box is None or before.box is None or key.small or key.quality > settings.easy:
        return settings.stride
    shift = np.tile(get_box_centers(key.box) - get_box_centers(before.box), 2).round().astype(int)
    moved = replace(before, window=before.window + shift, box=before.box + shift)
    change = 1 - overlaps(key, [moved])[1][0]
    if change > settings.deformation:
        return max(stride // 2, 1)
    return min(2 * stride, settings.stride) if change < 0.6 * settings.deformation else stride


def small_windows(tracks: Sequence[Track], settings: KeyFrameSettings) -> set[int]:
    """Return the numbers of those who are in a crowd and do not stand out from it.

    Otherwise a window's size does not follow its person's: small people need the resolution too.
    """
    if settings.crowd is None or sum(t.status == Status.VISIBLE for t in tracks) < settings.crowd:
        return set()
    sizes = {track.number: get_box_areas(np.stack(track.boxes[-RECENT:])).max() for track in tracks}
    limit = settings.prominent * np.median(list(sizes.values()))
    return {number for number, size in sizes.items() if size < limit}


def may_have_turned(last: LastLook | None, visible: Sequence[Track]) -> bool:
    """Whether the last look missed someone prominent, as it does when they are upside down."""
    largest = max((get_box_areas(track.boxes[-1]) for track in visible), default=0)
    missed = (track for track in visible if last and track.confirmed < last.frame)
    return any(get_box_areas(track.boxes[-1]) > largest / 2 for track in missed)
