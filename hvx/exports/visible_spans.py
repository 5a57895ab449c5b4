"""Each person's boxes over time, for the exports that need them before rendering."""

from array import array
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hvx.results.volumes import Instance, Volumes


@dataclass(frozen=True)
class VisibleSpan:
    """Consecutive frames of one shot. `low` and `high` (exclusive) are (N, 2) box corners x, y."""

    frames: range
    low: NDArray[np.intc]
    high: NDArray[np.intc]


def get_instance_box(person: Instance) -> tuple[int, int, int, int]:
    rows, columns = person.slices
    return columns.start, rows.start, columns.stop, rows.stop


def find_visible_spans(volumes: Volumes) -> dict[int, list[VisibleSpan]]:
    """Return the spans in frame order, by person id. They take 20 bytes per mask."""
    buffers: dict[int, array] = defaultdict(lambda: array("i"))
    for frame in range(volumes.start, volumes.stop):
        for person in volumes.instances(frame):
            buffers[person.id].extend((frame, *get_instance_box(person)))
    spans = defaultdict(list)
    for person_id, buffer in sorted(buffers.items()):
        table = np.frombuffer(buffer, np.intc).reshape(-1, 5)
        is_break = (np.diff(table[:, 0]) > 1) | np.isin(table[1:, 0], volumes.shots)
        for rows in np.split(table, np.flatnonzero(is_break) + 1):
            frames = range(rows[0, 0], rows[-1, 0] + 1)
            spans[person_id].append(VisibleSpan(frames, rows[:, 1:3], rows[:, 3:]))
    return dict(spans)
