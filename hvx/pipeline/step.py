"""The whole method, as a step from a chunk and a state to a result and the next state."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from hvx.pipeline.checkpoint import State
from hvx.pipeline.gaps import fill_gaps
from hvx.pipeline.shots import detect_shots
from hvx.results.records import Candidate, ChunkResult, Patch
from hvx.runtime.stage_timer import StageTimer
from hvx.runtime.tasks import Task
from hvx.runtime.thumbnails import Thumbnails
from hvx.tracking.base import BaseTracker, Read
from hvx.tracking.candidates import left_out
from hvx.tracking.reid import identify


def process_chunk(
    tracker: BaseTracker,
    thumbnails: Thumbnails,
    state: State,
    reread: Read | None,
    timer: StageTimer,
) -> Task[tuple[ChunkResult, State]]:
    """Run the paper's four stages on `tracker.chunk`."""
    chunk, settings, patches = tracker.chunk, tracker.settings, list[Patch]()
    with timer("shots"):
        shots = detect_shots(chunk, thumbnails, state.tracker.shot, settings.shots)
    for frames in chunk.split_at_shots(shots):
        # Stages 1 and 2: detect people, and segment them on keyframes.
        intervals = yield from timer.time_keyframes(tracker.step(frames, frames[0] in shots))
        # Stages 3 and 4: propagate level sets between keyframes, and smooth them over time.
        patches += yield from fill_gaps(intervals, chunk, tracker.tracks, settings, timer)
        # Run the stages on the frames before the chunk, for people who were detected late.
        while reread and (past := (yield from timer.time_keyframes(tracker.step_back(reread)))):
            traced = yield from fill_gaps(*past, tracker.tracks, settings, timer)
            patches += [patch for patch in traced if patch.frame < past[1].stop - 1]
    with timer("identities"):
        areas, starts = Counter[int](), [state.tracker.shot, *shots]
        for patch in patches:
            areas[patch.track] += int(np.count_nonzero(patch.scores))
        gallery, ids, replaced = identify(
            state.gallery, tracker.tracks, areas, starts, chunk, settings
        )
        tracker.end(*replaced)
    patches = [_unassign_if_uncertain(patch, tracker) for patch in patches]
    ids = ids | {patch.track: 0 for patch in patches if patch.track < 0}
    candidates = _find_untracked_people(tracker, patches, ids)
    result = ChunkResult(chunk.stop, patches, ids, shots, timer.pop_seconds(), b"", candidates)
    return result, State(chunk.stop, tracker.carried(), gallery)


def _unassign_if_uncertain(patch: Patch, tracker: BaseTracker) -> Patch:
    """Assign a low-confidence mask to no person, since it is more often wrong than right.

    It is still stored, under the negated track number, so that redaction can cover it.
    """
    settings, (width, height) = tracker.settings, tracker.chunk.size
    if tracker.given or patch.confidence >= settings.tracking.doubtful:
        return patch
    is_small = np.count_nonzero(patch.scores) < (settings.detector.small / 2) ** 2 * width * height
    # Dropping a large person is the worse error, so its threshold is halved.
    is_uncertain = is_small or patch.confidence < settings.tracking.doubtful / 2
    return replace(patch, track=-patch.track) if is_uncertain else patch


def _find_untracked_people(
    tracker: BaseTracker, patches: list[Patch], ids: dict[int, int]
) -> list[Candidate] | None:
    if tracker.given or not tracker.detects:
        return None
    boxes = defaultdict(list)
    for patch in (patch for patch in patches if ids.get(patch.track) != 0):
        height, width = patch.scores.shape
        boxes[patch.frame].append([patch.left, patch.top, patch.left + width, patch.top + height])
    return left_out(tracker.seen, boxes, tracker.settings.detector.match)
