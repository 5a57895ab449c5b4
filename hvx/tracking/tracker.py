"""Stages 1 and 2 with a mask model: find people now and then, and give them key frames.

The tracker owns the tracks. The other modules here take values and return decisions.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from hvx.runtime.chunks import Chunk
from hvx.runtime.crops import upload_tensor
from hvx.runtime.tasks import Task, gather_tasks
from hvx.runtime.thumbnails import Thumbnails
from hvx.tracking import association, scenery, scheduler
from hvx.tracking.backtrack import Past, backtrack, retrace
from hvx.tracking.base import BaseTracker, Read
from hvx.tracking.detection import Detection, Look, boxes_of
from hvx.tracking.follow import follow
from hvx.tracking.intervals import Interval, open_intervals
from hvx.tracking.prompts import Prompt, improves, is_wanted
from hvx.tracking.segmenter import Segmenter
from hvx.tracking.track import Status, Track


@dataclass(eq=False)
class Tracker(BaseTracker):
    _thumbnails: Thumbnails

    def __post_init__(self) -> None:
        super().__post_init__()
        self._segmenter = Segmenter(self.chunk, self.settings.keyframes)
        # The earliest frames that new people have been traced through.
        self._earliest, self._new_since = self.chunk, self._state.next_track

    def _step(self, frames: range, closes: bool) -> Task[list[Interval]]:
        own, given = self.settings.keyframes, self.given.frames(frames) if self.given else []
        for frame in frames:
            final, since = frame == frames[-1], frame - self.chunk.run_start
            tick = final or since % own.stride == 0 or frame == self._state.shot
            if self.given:
                looks = frame in given and (tick or frame - 1 not in given)
            else:
                looks = tick and self.detects and self._look_is_due(frame, final and closes)
            # New people are told from known ones by where those are now.
            change = own.change / (2 if looks and not self.given else 1)
            ahead = min(frame + own.stride, frames[-1])
            # People get their key frames together where they can, to share a batch.
            due = [
                track
                for track in self._with(Status.VISIBLE, Status.HIDDEN)
                if tick or looks or since % (track.stride or own.stride) == 0
                if final or scheduler.key_frame_is_due(track, ahead, change, self._thumbnails, own)
            ]
            if due:
                yield from self._advance(due, frame)
            if looks:
                yield from self._look(frame)
        if closes:
            self.end(*self._tracks)
        real = self._with(Status.VISIBLE, Status.HIDDEN, Status.ENDED)
        return [interval for track in real for interval in open_intervals(track)]

    def step_back(self, reread: Read) -> Task[tuple[list[Interval], Chunk] | None]:
        """The last of the frames has been filled already. They are decoded a few at a time."""
        limit = max(self._state.shot, self.chunk.buffer_start - self.settings.tracking.reach)
        seam = self._earliest.buffer_start
        real = self._with(Status.VISIBLE, Status.HIDDEN, Status.ENDED)
        new = (track for track in real if track.number >= self._new_since and track.given < 0)
        tracks = [track for track in new if track.frames[0] == seam]
        if seam <= limit or not tracks:
            return None
        first = max(seam - self.chunk.start + self.chunk.buffer_start, limit)
        last, decoded = self._earliest[seam], islice(reread(first), seam - first)
        frames = [*(upload_tensor(frame, last.device) for frame in decoded), last]
        chunk = replace(self.chunk, frames=frames, buffer_start=first, start=first, stop=seam + 1)
        self._earliest = chunk
        yield from self._backtrack(tracks, chunk)
        traced = (self._tracks[track.number] for track in tracks)
        parts = [replace(t, keys=[k for k in t.keys if k.frame <= seam], done=-1) for t in traced]
        return [interval for part in parts for interval in open_intervals(part)], chunk

    # Following

    def _advance(self, due: list[Track], frame: int) -> Task[None]:
        own, followed = self.settings.keyframes, self._with(Status.VISIBLE, Status.HIDDEN)
        small = scheduler.small_windows(followed, own)
        tasks = (follow(self._segmenter, track, frame, track.number in small) for track in due)
        found = yield from gather_tasks(tasks)
        resting = [track for track in followed if all(track is not other for other in due)]
        keys = association.settle(list(zip(due, found, strict=True)), resting, self.settings)
        for track in due:
            key, stride = keys[track.number], scheduler.next_stride(track, keys[track.number], own)
            self._keep(replace(track.advanced(key, own.memories), stride=stride))
            visible, chunk = self._with(Status.VISIBLE), self.chunk
            if key.box is None and association.is_gone(track, visible, frame, chunk, self.settings):
                # Someone who has vanished must have been more than one weak detection.
                real = track.support >= self.settings.tracking.confirm / 2
                self._keep(self._tracks[track.number].ended(real))
        if last := self._state.look:
            shrunk = self.settings.tracking.shrunk
            lost = any(keys[track.number].area < shrunk * track.keys[-1].area for track in due)
            spent, unsettled = last.spent + len(due), last.unsettled or lost
            self._state.look = replace(last, spent=spent, unsettled=unsettled)

    # Looking

    def _look_is_due(self, frame: int, final: bool) -> bool:
        last, visible = self._state.look, self._with(Status.VISIBLE)
        return last is None or scheduler.look_is_due(
            last, frame, final, visible, self._thumbnails, self.chunk.fps, self.settings
        )

    def _look(self, frame: int) -> Task[None]:
        settings, last = self.settings, self._state.look
        look = Look(self.chunk, frame, settings.detector)
        max_interval_frames = settings.detector.max_interval * self.chunk.fps
        scheduled = not last or frame - last.turned >= max_interval_frames
        if self.given:
            found = self.given.on(frame, self.chunk.size)
        else:
            may_have_turned = scheduler.may_have_turned(last, self._with(Status.VISIBLE))
            turned = (scheduled and settings.detector.turns) or may_have_turned
            found = yield from look.whole(turned, last.detail if last else 0)
            self._note(frame, found)
            rows = [[frame, 0, 0, 0, 0, 0], *([frame, *one.box, one.score] for one in found)]
            self._state.looks = np.r_[self._state.looks, rows]
        stills = self._state.stills
        matches = self._weigh(scenery.without(found, stills, self.chunk, frame, settings), frame)
        started, mended = yield from self._prompt(matches, frame)
        retraces = (retrace(self._segmenter, track, settings) for track in mended)
        for track in (yield from gather_tasks(retraces)):
            self._keep(track)
        if not self.given:
            self._drop_scenery(started, matches, frame)
        yield from self._backtrack(started, self.chunk)

        visible = self._with(Status.VISIBLE)
        doubtful = (t.confirmed < frame or t.support < settings.tracking.confirm for t in visible)
        unsettled = bool(started or self._with(Status.TENTATIVE)) or any(doubtful)
        turned_frame = last.turned if last and not scheduled else frame
        thumbnail, boxes = self._thumbnails[frame].copy(), [track.boxes[-1] for track in visible]
        record = scheduler.LastLook(frame, thumbnail, boxes, turned_frame, unsettled)
        self._state.look = replace(record, detail=look.detail_for(found))

    def _drop_scenery(
        self, started: list[Track], matches: dict[int, Detection], frame: int
    ) -> None:
        state, chunk, settings = self._state, self.chunk, self.settings
        stills = state.stills + [scenery.Still.of(t.number, t.keys[-1], chunk) for t in started]
        last, followed = state.look, self._with(Status.VISIBLE, Status.HIDDEN)
        changed = (
            self._thumbnails.count_unexplained_pixels(last.thumbnail, frame, []) if last else 0
        )
        alive = changed >= settings.detector.stir
        state.stills, false = scenery.judge(
            stills, followed, matches, chunk, frame, alive, settings
        )
        for track in (track for track in followed if track.number in false):
            self._keep(track.ended(real=False))

    def _weigh(self, found: list[Detection], frame: int) -> dict[int, Detection]:
        """Add a look's evidence to the tracks, new ones too, and return each one's detection."""
        tracks = self._with(Status.VISIBLE, Status.TENTATIVE)
        matches = association.associate(tracks, found, self.settings)
        seen = [track for track in tracks if track.followed and track.number in matches]
        for one in [one for one in found if one not in matches.values()]:
            if association.is_new(one, seen, self.chunk.size, self.settings):
                tracks.append(self._new(one.given))
                matches[tracks[-1].number] = one
        for track in tracks:
            # The user's boxes may be sparse, so their silence proves nothing.
            if (own := matches.get(track.number)) or not self.given:
                track = association.weigh(track, own, frame, self.chunk.size, self.settings)
                self._keep(track.retracted() if track.status == Status.ENDED else track)
        return matches

    def _prompt(self, matches: dict[int, Detection], frame: int) -> Task[list[list[Track]]]:
        """Prompt for those who are now sure, and those whose mask fits badly; return both."""
        settings, prompts = self.settings, dict[int, Prompt]()
        own, visible = settings.tracking, self._with(Status.VISIBLE)
        seen = {track.number for track in visible} & matches.keys()
        sure = [one for one in matches.values() if one.score >= settings.detector.certain]
        for track in visible + self._with(Status.TENTATIVE):
            if track.confirmed == frame and (found := matches.get(track.number)):
                neighbours = boxes_of([one for one in sure if one is not found])
                prompt = Prompt.of(found, self._segmenter, neighbours)
                if is_wanted(track, found, prompt, self.chunk.size, settings):
                    prompts[track.number] = prompt
        keys = yield from gather_tasks(p.segment(self._segmenter, frame) for p in prompts.values())

        begun = dict[int, bool]()
        for (number, prompt), key in zip(prompts.items(), keys, strict=True):
            track, visible = self._tracks[number], self._with(Status.VISIBLE)
            found, size = matches[number], self.chunk.size
            if track.followed and not improves(track, found, prompt, key, size, settings):
                continue
            claim = association.claim(key, track, visible, seen, self.settings)
            if claim is None or (not self.given and prompt.misfit(key) > own.unfit):
                self._keep(track if track.followed else track.ended())
                continue
            owner = self._tracks[claim.owner]
            if owner is not track:
                owner = owner.weighed(frame, track.evidence, own.most)
                self._keep(track.ended())
            self._keep(owner.begun(association.compared(key, found)))
            for part in (self._tracks[number] for number in claim.parts):
                self._keep(part.ended(part.support >= own.confirm))
            seen.add(owner.number)
            begun[owner.number] = begun.get(owner.number, owner.followed)
        visible = self._with(Status.VISIBLE)
        return [[t for t in visible if begun.get(t.number) is known] for known in (False, True)]

    def _backtrack(self, tracks: list[Track], chunk: Chunk) -> Task[None]:
        segmenter, state = Segmenter(chunk, self.settings.keyframes), self._state
        real = self._with(Status.VISIBLE, Status.HIDDEN, Status.ENDED)
        past = Past(max(state.shot, chunk.buffer_start), real, state.looks, state.places)
        small = scheduler.small_windows([t for t in real if t.followed], self.settings.keyframes)
        traces = (backtrack(segmenter, t, past, t.number in small, self.settings) for t in tracks)
        for track in (yield from gather_tasks(traces)):
            self._keep(track)
