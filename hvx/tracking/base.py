"""What every tracker does: own the tracks, and carry them from one chunk to the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from hvx.boxes import Boxes
from hvx.results.records import Candidate
from hvx.runtime.chunks import HISTORY_FRAMES, Chunk
from hvx.runtime.tasks import Task
from hvx.settings.pipeline import Settings
from hvx.tracking import scheduler
from hvx.tracking.backtrack import with_places
from hvx.tracking.detection import Detection, GivenBoxes
from hvx.tracking.intervals import Interval
from hvx.tracking.scenery import Still
from hvx.tracking.track import Status, Track

Read = Callable[[int], Iterator[Tensor]]


@dataclass
class TrackerState:
    """What a tracker carries from one chunk to the next.

    Attributes:
        shot: the first frame of the current shot.
        stills: the tracks that have not moved since they were found, and the scenery.
        looks: rows of frame, box and score: what the detector saw. Each look has one of zeros.
        places: rows of frame, track and box, which reach further back than key frames are kept.
    """

    tracks: list[Track] = field(default_factory=list)
    next_track: int = 1
    shot: int = -1
    look: scheduler.LastLook | None = None
    stills: list[Still] = field(default_factory=list)
    looks: Boxes = field(default_factory=lambda: np.zeros((0, 6)))
    places: Boxes = field(default_factory=lambda: np.zeros((0, 6)))


@dataclass(eq=False)
class BaseTracker:
    """Keeps the tracks of one chunk. A subclass says how they are found.

    Attributes:
        given: the user's boxes, in place of the detector's.
        seen: every likely person that the detector has reported.
    """

    _state: TrackerState
    chunk: Chunk
    settings: Settings
    given: GivenBoxes | None
    detects: bool

    def __post_init__(self) -> None:
        self.seen: list[Candidate] = []
        self._state = replace(self._state)
        self._tracks = {track.number: track for track in self._state.tracks}

    @property
    def tracks(self) -> list[Track]:
        return list(self._tracks.values())

    def step(self, frames: range, begins: bool) -> Task[list[Interval]]:
        """Return what is to be filled on one shot's frames of the chunk. It `begins` with them."""
        if begins:
            self._state.shot, self._state.look, self._state.stills = frames.start, None, []
            self.end(*(track.number for track in self.tracks))
        closes = frames.stop < self.chunk.stop or self.chunk.is_last
        intervals = yield from self._step(frames, closes)
        for interval in intervals:
            self._keep(replace(self._tracks[interval.track.number], done=interval.frames[-1]))
        return intervals

    def step_back(self, reread: Read) -> Task[tuple[list[Interval], Chunk] | None]:
        """Return what is to be filled on frames before the chunk's, and those, while any are."""
        yield from ()
        return None

    def end(self, *numbers: int) -> None:
        """Stop following some tracks."""
        for track in (track for track in self.tracks if track.number in numbers):
            if track.followed or track.status == Status.TENTATIVE:
                self._keep(track.ended())

    def carried(self) -> TrackerState:
        """Return the state, with only what the next chunk can still reach."""
        since = self.chunk.stop - HISTORY_FRAMES
        tracks = [track for track in self.tracks if track.status != Status.WITHDRAWN]
        false = [track.number for track in self._with(Status.WITHDRAWN)]
        places = self._state.places[~np.isin(self._state.places[:, 1], false)]
        places = with_places(places, tracks, since - self.settings.tracking.reach)
        kept = [t.since(since) for t in tracks if t.status != Status.ENDED or t.frames[-1] >= since]
        looks = self._state.looks[self._state.looks[:, 0] >= since - self.settings.tracking.reach]
        return replace(self._state, tracks=kept, looks=looks, places=places)

    def _step(self, frames: range, closes: bool) -> Task[list[Interval]]:
        raise NotImplementedError

    def _with(self, *statuses: Status) -> list[Track]:
        return [track for track in self._tracks.values() if track.status in statuses]

    def _keep(self, track: Track) -> None:
        self._tracks[track.number] = track

    def _new(self, given: int) -> Track:
        self._state.next_track += 1
        return Track(self._state.next_track - 1, given=given)

    def _note(self, frame: int, found: list[Detection]) -> None:
        likely = (one for one in found if one.score >= self.settings.detector.likely)
        self.seen += [one.candidate(frame) for one in likely]
