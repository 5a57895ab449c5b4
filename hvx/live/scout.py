"""The slow half of live video: the tracker and the ids, on whichever frames they are shown."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from hvx.runtime.chunks import Chunk
from hvx.runtime.tasks import Request, Task
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import Settings
from hvx.tracking.base import TrackerState
from hvx.tracking.confidence import key_confidence
from hvx.tracking.live import LiveTracker
from hvx.tracking.reid import Gallery, identify
from hvx.tracking.track import Status, Track

# Someone moves fast if this many frames change them enough to call for a key frame.
_QUICK_FRAMES = 2


def quick(settings: Settings) -> Settings:
    """Halve the windows, unless they are too small for a crowd's to be smaller.

    A CPU in real time does so for a crowd or for fast movement: a coarse mask that is two frames
    old is far nearer to the person than a fine one that is eight.
    """
    if settings.keyframes.crowd is None:
        return settings
    nobody_stands_out = replace(settings.keyframes, crowd=1, prominent=1e9, crowd_scale=0.5)
    return replace(settings, keyframes=nobody_stands_out)


class Moment(NamedTuple):
    """A chunk whose own frame is its last, and the first frame of that frame's shot."""

    chunk: Chunk
    thumbnails: Thumbnails
    shot: int


@dataclass(frozen=True)
class Known:
    """A visible person. `picture` is the frame of their track's last key frame."""

    id: int
    track: Track
    picture: Tensor
    confidence: float
    shot: int


@dataclass
class _Look:
    fork: LiveTracker
    before: list[Track]
    task: Task[None]
    detecting: Future[None] | None = None


class Scout:
    """Keeps the tracks and the ids.

    Attributes:
        detect: in real time, it starts on the detector's requests. Key frames go on meanwhile.
        known: by track. It is replaced whole, so another thread may read it at any time.
    """

    def __init__(self, settings: Settings, detects: bool) -> None:
        self.settings, self._quick, self._detects = settings, quick(settings), detects
        self.detect: Callable[[list[Request]], Future[None]] | None = None
        self.known: dict[int, Known] = {}
        self._state, self._gallery = TrackerState(), Gallery()
        self._look: _Look | None = None
        self._pictures: dict[int, Tensor] = {}

    def attend(self, moment: Moment) -> Task[None]:
        """Make the key frames and begin the look that are due on a frame, if any are."""
        frame, begins = moment.chunk.start, self._state.shot < moment.shot
        self._pictures[frame] = moment.chunk[frame]
        self._look = None if begins else self._look
        tracker = self._tracker(moment, begins)
        yield from self._go_on_looking(tracker, moment)
        tracker.may_look, tracks = self._look is None, tracker.tracks
        yield from tracker.step(range(frame, frame + 1), begins)
        if begins or any(new is not old for new, old in zip(tracker.tracks, tracks, strict=True)):
            self._publish(tracker, moment)
        if tracker.look_is_due:
            fork = self._tracker(moment, begins)
            self._look = _Look(fork, fork.tracks, fork.look())
            yield from self._go_on_looking(tracker, moment)
        needed = {track.keys[-1].frame for track in self._state.tracks if track.followed}
        needed |= {self._look.fork.chunk.start} if self._look else set()
        self._pictures = {n: picture for n, picture in self._pictures.items() if n in needed}

    def _tracker(self, moment: Moment, begins: bool) -> LiveTracker:
        frame, settings = moment.chunk.start, self.settings
        chunk = replace(moment.chunk, frames=[moment.chunk[frame]], buffer_start=frame)
        if self.detect and begins:
            # Looking sideways too would double the wait for a shot's first masks.
            settings = replace(settings, detector=replace(settings.detector, turns=False))
        elif self.detect and chunk[frame].is_cpu and self._is_quick(moment):
            settings = self._quick
        tracker = LiveTracker(self._state, chunk, settings, None, self._detects, moment.thumbnails)
        tracker.hurried = self.detect is not None
        return tracker

    def _is_quick(self, moment: Moment) -> bool:
        (chunk, thumbnails, _), own = moment, self.settings.keyframes
        since = max(chunk.start - _QUICK_FRAMES, chunk.buffer_start)
        boxes = [track.boxes[-1] for track in self._state.tracks if track.followed]
        crowded = own.crowd is not None and len(boxes) >= own.crowd
        changes = (thumbnails.measure_change(since, chunk.start, box) for box in boxes)
        return crowded or any(change > own.change for change in changes)

    def _go_on_looking(self, tracker: LiveTracker, moment: Moment) -> Task[None]:
        """Take the look as far as it goes without waiting for the detector's thread."""
        if not (look := self._look) or (look.detecting and not look.detecting.done()):
            return
        if look.detecting:
            look.detecting.result()
        for requests in look.task:
            if self.detect and requests[0].method == "detect":
                look.detecting = self.detect(requests)
                return
            yield requests
        self._look = None
        tracker.absorb(look.fork, look.before)
        self._publish(tracker, moment)

    def _publish(self, tracker: LiveTracker, moment: Moment) -> None:
        visible = [track for track in tracker.tracks if track.status == Status.VISIBLE]
        pixels = {track.number: math.ceil(track.keys[-1].area) for track in visible}
        tracks, chunk = tracker.tracks, tracker.chunk
        named = identify(self._gallery, tracks, pixels, [moment.shot], chunk, self.settings)
        tracker.end(*named.replaced)
        self._state, self._gallery = tracker.carried(), named.gallery
        ids = {number: person.id for person in named.gallery.people for number in person.tracks}
        known = {}
        for track in (track for track in self._state.tracks if track.status == Status.VISIBLE):
            key = track.keys[-1]
            picture, confidence = self._pictures[key.frame], key_confidence(track, key)
            known[track.number] = Known(ids[track.number], track, picture, confidence, moment.shot)
        self.known = known
