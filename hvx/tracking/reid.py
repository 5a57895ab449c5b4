"""Re-identification: give tracks ids, an old one where a person clearly returns.

People are compared by their best views, and never by their faces. A wrong merge is worse than a
new id, so a match must beat every other way of pairing them, and the likeness of people who
are known to be different.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from hvx.boxes import Boxes, get_box_centers, get_box_sizes
from hvx.runtime.chunks import Chunk
from hvx.settings.pipeline import Settings
from hvx.tracking.track import Status, Track

_REMEMBERED = 256
# The latest people, whose likeness to each other shows what chance can do.
_STRANGERS = 48

type Likeness = Callable[[Person, Person], float]


@dataclass(frozen=True)
class Sighting:
    """Where a person was first or last seen, and the first frame of that shot."""

    frame: int
    box: Boxes
    shot: int


@dataclass(frozen=True, eq=False)
class Person:
    """An identity, kept so that a later track can be recognised as the same person.

    Attributes:
        id: 0 until they are given one.
        tracks: the numbers of their tracks.
        views, qualities: (N, D) unit signatures, and how good a view each is.
        reach: the longest side of their recent boxes. An entry or an exit may show only a sliver.
        speed: of their centre when last seen, in pixels a frame.
        given: whether the id is the user's.
        pixels: covered over all frames, which is their prominence.
    """

    id: int
    tracks: list[int]
    entry: Sighting
    exit: Sighting
    views: NDArray[np.float16]
    qualities: Boxes
    reach: float = 0
    speed: Boxes = field(default_factory=lambda: np.zeros(2))
    given: bool = False
    pixels: float = 0


@dataclass(frozen=True)
class Gallery:
    people: list[Person] = field(default_factory=list)
    next_id: int = 1


class Identified(NamedTuple):
    """`ids` has the tracks whose id is new, 0 for none. `replaced` go on as other tracks."""

    gallery: Gallery
    ids: dict[int, int]
    replaced: list[int]


def identify(
    gallery: Gallery,
    tracks: Sequence[Track],
    pixels: Mapping[int, int],
    shots: Sequence[int],
    chunk: Chunk,
    settings: Settings,
) -> Identified:
    """Add a chunk's tracks, with the `pixels` that each covered. `shots` has the one before too."""
    before = {number: person.id for person in gallery.people for number in person.tracks}
    false = {track.number for track in tracks if track.status == Status.WITHDRAWN}
    people = [replace(p, tracks=[n for n in p.tracks if n not in false]) for p in gallery.people]
    people = [person for person in people if person.tracks]
    shown = [track for track in tracks if pixels.get(track.number) and track.number not in false]
    for track in sorted(shown, key=lambda track: track.frames[0]):
        new = _person(track, pixels[track.number], shots, settings)
        owners = (p for p in people if track.number in p.tracks or (p.given and p.id == new.id))
        old = next(owners, None)
        people = _merged(people, old, new, settings) if old else [*people, new]

    replaced: list[int] = []
    likeness = cache(_likeness)
    while pairs := _recognise(people, likeness, chunk, settings):
        old, new = pairs[0]
        people, replaced = _merged(people, old, new, settings), replaced + old.tracks

    fresh = [person for person in people if not person.id]
    numbered = {person: replace(person, id=id) for id, person in enumerate(fresh, gallery.next_id)}
    people = [numbered.get(person, person) for person in people]
    active = {track.number for track in tracks}
    people, dropped = _forget(people, active, settings.follow.top, chunk.is_last)
    after = {number: person.id for person in people for number in person.tracks}
    ids = {number: id for number, id in after.items() if before.get(number) != id}
    ids |= dict.fromkeys([*dropped, *(false & {*before, *pixels})], 0)
    return Identified(Gallery(people, gallery.next_id + len(fresh)), ids, replaced)


def _person(track: Track, pixels: int, shots: Sequence[int], settings: Settings) -> Person:
    """Return a person of whom only this part of a track is known."""
    keys, shot = track.shown or track.keys, max(n for n in shots if n <= track.frames[-1])
    views = np.stack([key.signature / (np.linalg.norm(key.signature) + 1e-9) for key in keys])
    qualities = np.array([key.confidence * key.area**0.5 for key in keys])
    back = max(len(track.frames) - 5, 0)
    moved = get_box_centers(track.boxes[-1]) - get_box_centers(track.boxes[back])
    entry, exit = (Sighting(track.frames[n], track.boxes[n], shot) for n in (0, -1))
    views, qualities = _best_views(views, qualities, settings)
    reach = float(get_box_sizes(np.stack(track.boxes)).max())
    speed = moved / max(track.frames[-1] - track.frames[back], 1)
    person = Person(max(track.given, 0), [track.number], entry, exit, views, qualities)
    return replace(person, reach=reach, speed=speed, given=track.given > 0, pixels=pixels)


def _best_views(
    views: NDArray, qualities: Boxes, settings: Settings
) -> tuple[NDArray[np.float16], Boxes]:
    """Keep the best of the good views, then each that is least like those already kept."""
    good = qualities >= settings.reid.good_view * qualities.max()
    views, qualities = views[good].astype(np.float32), qualities[good]
    alike, kept = views @ views.T, [int(qualities.argmax())]
    while len(kept) < min(settings.reid.views, len(views)):
        nearest = alike[kept].max(0)
        nearest[kept] = np.inf
        kept.append(int(nearest.argmin()))
    return views[kept].astype(np.float16), qualities[kept]


def _merged(people: list[Person], old: Person, new: Person, settings: Settings) -> list[Person]:
    views = np.r_[old.views, new.views]
    views, qualities = _best_views(views, np.r_[old.qualities, new.qualities], settings)
    later = new if new.exit.frame >= old.exit.frame else old
    tracks, pixels = list(dict.fromkeys(old.tracks + new.tracks)), old.pixels + new.pixels
    both = replace(later, id=old.id or new.id, tracks=tracks, entry=old.entry, pixels=pixels)
    both = replace(both, views=views, qualities=qualities)
    return [both if person is old else person for person in people if person is not new]


def _recognise(
    people: list[Person], likeness: Likeness, chunk: Chunk, settings: Settings
) -> list[tuple[Person, Person]]:
    """Return the clear pairs of someone who left and someone who came later, the surest first."""
    own, free = settings.reid, [person for person in people if not person.given]
    # An entrance shows little, so for a while a new person may still turn out to be an old one.
    recent = [p for p in free if chunk.start - p.entry.frame < own.unsettled * chunk.fps]
    if not recent or len(free) < 2:
        return []
    # The more people there are, and the more alike, the likelier a chance match.
    lately = sorted(people, key=lambda person: person.exit.frame)[-_STRANGERS:]
    apart = [likeness(a, b) for a, b in combinations(lately, 2) if _together(a, b, settings)]
    needed = max(settings.same_person, np.quantile(apart or [0], own.strangers) + own.clear)
    # Time and place single a person out less, too, where there are many.
    weight = (1 - min(needed, 1)) / max(1 - settings.same_person, 1e-6)
    gains = np.zeros((len(free), len(recent)))
    for (i, old), (j, new) in product(enumerate(free), enumerate(recent)):
        if old.entry.frame < new.entry.frame and not _together(old, new, settings):
            score = likeness(old, new) + weight * _continuity(old, new, chunk.fps, settings)
            gains[i, j] = max(score - needed, _handover(old, new, likeness, settings), 0)

    def best(table: Boxes) -> tuple[float, list[tuple[int, int]]]:
        pairs = [p for p in zip(*linear_sum_assignment(table, True), strict=True) if table[p]]
        return sum(table[pair] for pair in pairs), pairs

    total, pairs = best(gains)
    leads = {}
    for pair in pairs:
        without = gains.copy()
        without[pair] = 0
        # With no rival, the lead is the whole gain.
        if (lead := total - best(without)[0]) >= min(own.clear, gains[pair]) - 1e-9:
            leads[pair] = lead
    return [(free[i], recent[j]) for i, j in sorted(leads, key=leads.__getitem__, reverse=True)]


def _likeness(first: Person, second: Person) -> float:
    """Return the mean of the two best matches between their views."""
    return float(np.sort(first.views.astype("f") @ second.views.astype("f").T, None)[-2:].mean())


def _together(first: Person, second: Person, settings: Settings) -> bool:
    """Whether two are in view apart at the same time, or one comes and goes within the other."""
    old, new = sorted((first, second), key=lambda person: person.entry.frame)
    if old.exit.frame < new.entry.frame:
        return False
    # A dying track may linger beside the one that takes over its person.
    brief = old.exit.frame < min(new.entry.frame + settings.reid.handover, new.exit.frame)
    return not (brief and _miss(old, new) < 1.5)


def _miss(old: Person, new: Person) -> float:
    """Return how many body sizes one appears from where the other stopped or was heading."""
    away = max(new.entry.frame - old.exit.frame, 0)
    places = get_box_centers(old.exit.box) + old.speed * away * np.array([[0], [0.5], [1]])
    distance = np.linalg.norm(places - get_box_centers(new.entry.box), axis=-1).min()
    return float(distance / max(old.reach, new.reach))


def _handover(old: Person, new: Person, likeness: Likeness, settings: Settings) -> float:
    """Return the gain if one track begins just where and when another ends, or else 0."""
    own, away = settings.reid, new.entry.frame - old.exit.frame
    if old.exit.shot != new.entry.shot or away > own.handover or _miss(old, new) > own.beside:
        return 0
    return likeness(old, new) - settings.same_person


def _continuity(old: Person, new: Person, fps: float, settings: Settings) -> float:
    """Return the likeness that time and place are worth."""
    own, away = settings.reid, max(new.entry.frame - old.exit.frame, 0)
    late = own.late * min(away / fps / own.long, 1)
    if old.exit.shot != new.entry.shot or away > own.soon * fps:
        return -late
    return own.near * float(np.clip(2 - _miss(old, new), 0, 1)) * (1 - away / fps / own.soon) - late


def _forget(
    people: list[Person], active: set[int], top: int | None, last: bool
) -> tuple[list[Person], list[int]]:
    """Bound the gallery. Return it, and the tracks of those who miss `follow.top`."""

    def rank(person: Person) -> tuple[bool, float]:
        stays = not (top and last) and not active.isdisjoint(person.tracks)
        return stays, person.pixels if top else person.exit.frame

    room = top if top and last else max(_REMEMBERED, top or 0, len(active))
    if len(people) <= room:
        return people, []
    ranked = sorted(people, key=rank, reverse=True)
    return ranked[:room], [number for person in ranked[room:] for number in person.tracks if top]
