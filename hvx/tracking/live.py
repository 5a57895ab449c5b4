"""The tracker's timetable when no later frame can be seen, and a look may outlast key frames."""

from collections.abc import Sequence
from dataclasses import replace

from hvx.runtime.tasks import Task
from hvx.tracking import scheduler
from hvx.tracking.intervals import Interval
from hvx.tracking.track import Status, Track
from hvx.tracking.tracker import Tracker


class LiveTracker(Tracker):
    """Its chunk is one frame, so nobody is traced back. Its thumbnails reach further.

    `step` only makes key frames. A `fork` does the `look`, and is absorbed once that is over.

    Attributes:
        may_look: whether the last look is over.
        hurried: whether frames go on while the networks run. There is then no time to save.
        look_is_due: set by `step`.
    """

    may_look, hurried, look_is_due = True, False, False

    def _step(self, frames: range, closes: bool) -> Task[list[Interval]]:
        own, frame = self.settings.keyframes, frames[-1]
        looks = self.detects and self.may_look and self._look_is_due(frame, self.hurried)
        change = own.change / (2 if looks else 1)
        due = [
            track
            for track in self._with(Status.VISIBLE, Status.HIDDEN)
            if looks or self.hurried or frame - track.keys[-1].frame >= (track.stride or own.stride)
            if scheduler.key_frame_is_due(track, frame, change, self._thumbnails, own)
        ]
        if due:
            yield from self._advance(due, frame)
        self.look_is_due = looks
        return []

    def look(self) -> Task[None]:
        # Earlier frames have had their masks, so a better prompt cannot mend them.
        for track in self._with(Status.VISIBLE, Status.HIDDEN):
            self._keep(replace(track, done=self.chunk.start - 1))
        return self._look(self.chunk.start)

    def absorb(self, fork: "LiveTracker", before: Sequence[Track]) -> None:
        """Add what a fork's look made of the tracks `before` it, to where they have since got."""
        frame, old = fork.chunk.start, {track.number: track for track in before}
        for seen in fork.tracks:
            was, now = old.get(seen.number), self._tracks.get(seen.number)
            if not was or not was.followed or not seen.followed:
                self._keep(seen)
            elif now and now.followed:
                later = [key for key in now.keys if key.frame > frame]
                prompted = seen.memories[0] is not was.memories[0]
                memories = seen.memories if prompted else now.memories
                moved = replace(seen, status=now.status, frames=now.frames, boxes=now.boxes)
                moved = replace(moved, keys=seen.keys + later, memories=memories, stride=now.stride)
                self._keep(moved if later else seen)
        self._state = replace(fork._state, places=self._state.places)
