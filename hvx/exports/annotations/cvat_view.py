"""Map a result's masks to the frames that CVAT displays for the same source.

CVAT sorts images lexicographically. It rotates a video's coded frames, but does not stretch, crop
or mirror them.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import find_objects

from hvx.exports.annotations.source_info import get_source_layout
from hvx.results.volumes import Instance, Volumes

log = logging.getLogger(__name__)


class CvatView:
    """Iterates over (CVAT's frame index, filename, instances), in CVAT's order."""

    def __init__(self, volumes: Volumes) -> None:
        self.volumes, layout = volumes, get_source_layout(volumes)
        self.frame_count = max(layout["count"], volumes.stop)
        self._names, self._coded = layout.get("names"), layout.get("coded")
        if {"track", "animated", "size"} & set(volumes.store.header.identity.get("reading", {})):
            log.warning("CVAT decodes %s differently; upload export=frames instead", volumes.source)
            self._coded = None
        self.height, self.width = shape = volumes.height, volumes.width
        if self._coded:
            labels = np.zeros(shape, np.int32)
            self.height, self.width = _transform_labels(labels, self._coded).shape

    def __iter__(self) -> Iterator[tuple[int, str, list[Instance]]]:
        names, frames = self._names, range(self.frame_count)
        order = sorted(range(len(names)), key=names.__getitem__) if names else frames
        for index, frame in enumerate(order):
            if self.volumes.start <= frame < self.volumes.stop:
                name = names[frame] if names else f"frame_{frame:06d}.png"
                yield index, name, self._get_instances(frame)

    def _get_instances(self, frame: int) -> list[Instance]:
        people = self.volumes.instances(frame)
        if not (self._coded and people):
            return people
        labels = np.zeros((self.volumes.height, self.volumes.width), np.int32)
        for label, person in enumerate(people, 1):
            labels[person.slices][person.mask] = label
        labels = _transform_labels(labels, self._coded)
        return [
            replace(people[n - 1], top=box[0].start, left=box[1].start, mask=labels[box] == n)
            for n, box in enumerate(find_objects(labels), 1)
            if box
        ]


def _transform_labels(labels: NDArray[np.int32], coded: dict) -> NDArray[np.int32]:
    """Invert the display transform in the source's `coded` layout, and apply only its rotation."""
    (width, height), (top, bottom, left, right) = coded["size"], coded["crop"]
    is_transposed, flip_x, flip_y = coded["orientation"]
    labels = labels[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    image = Image.fromarray(labels.T if is_transposed else labels)
    image = image.resize((width - left - right, height - top - bottom), Image.Resampling.NEAREST)
    coded_labels = np.pad(np.asarray(image), [(top, bottom), (left, right)])
    return np.rot90(coded_labels, round(coded["rotation"] / 90))
