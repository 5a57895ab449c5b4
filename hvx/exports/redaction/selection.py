"""Follow the people in `keep` from the revision in which they were chosen to the current one."""

from collections import defaultdict
from collections.abc import Collection

from hvx.results.store import Span
from hvx.results.volumes import Volumes

# For each kept id, the frame ranges on which it is hidden all the same.
type KeptPeople = dict[int, list[range]]


def follow_kept_people(volumes: Volumes, keep: Collection[int], revision: int) -> KeptPeople:
    """Return the current ids of the people who had the ids `keep` in `revision`.

    A mask stays visible if it was chosen, or was drawn later for a chosen person. Masks that were
    merged in, split off or dropped are hidden.
    """
    store = volumes.store
    Volumes(store, revision).select(keep)
    old_spans, new_spans = store.get_spans(revision), store.get_spans(volumes.revision)
    chosen = [span for span in old_spans if span.person in keep]
    kept: KeptPeople = {}
    for person in keep:
        first_frames: dict[int, int] = {}
        for old in (span for span in chosen if span.person == person):
            for new in new_spans:
                if frames := _find_shared_frames(volumes, old, new):
                    earliest = first_frames.get(new.person, frames.start)
                    first_frames[new.person] = min(frames.start, earliest)
        if first_frames:
            # After a merge the masks have a new id. After a split, the earlier part is the person.
            kept[min(first_frames, key=lambda key: (key != person, first_frames[key]))] = []
    chosen_by_track = defaultdict(list)
    for span in chosen:
        chosen_by_track[span.track].append(span)
    first_new_track = store.get_max_track_id(revision) + 1
    for span in new_spans:
        if span.person in kept and span.track < first_new_track:
            start = span.start
            for old in sorted(chosen_by_track[span.track], key=lambda old: old.start):
                kept[span.person].append(store.clip_to_track(span.track, start, old.start))
                start = max(start, old.stop)
            kept[span.person].append(store.clip_to_track(span.track, start, span.stop))
    return {key: list(filter(None, ranges)) for key, ranges in kept.items()}


def _find_shared_frames(volumes: Volumes, first: Span, second: Span) -> range:
    if first.track != second.track:
        return range(0)
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    return volumes.store.clip_to_track(first.track, start, stop)
