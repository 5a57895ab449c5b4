"""The stored encoding of patches, and the resolution of their overlaps."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvx.results.records import Patch


class StoredPatch(NamedTuple):
    """A patch with its person id. Its pixels are decompressed on demand."""

    person: int
    track: int
    frame: int
    left: int
    top: int
    width: int
    height: int
    confidence: float
    key: int
    packed_mask: bytes
    packed_scores: bytes

    def decode_mask(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(zlib.decompress(self.packed_mask), np.uint8).reshape(self.height, -1)
        return np.unpackbits(bits, axis=1, count=self.width).view(bool)

    def decode_scores(self) -> NDArray[np.uint8]:
        scores = np.zeros((self.height, self.width), np.uint8)
        scores[self.decode_mask()] = np.frombuffer(zlib.decompress(self.packed_scores), np.uint8)
        return scores


class UncompressedPatch:
    """A patch with its person id that is not in a store. It is read like a `StoredPatch`."""

    def __init__(self, person: int, patch: Patch) -> None:
        self.person, self.left, self.top = int(person), int(patch.left), int(patch.top)
        self.height, self.width = patch.scores.shape
        self.confidence, self.key, self._scores = float(patch.confidence), patch.key, patch.scores

    def decode_mask(self) -> NDArray[np.bool_]:
        return self._scores > 0

    def decode_scores(self) -> NDArray[np.uint8]:
        return self._scores


type AssignedPatch = StoredPatch | UncompressedPatch


def encode_patch(patch: Patch) -> tuple[Any, ...]:
    """Return a row of the `patches` table: the fields of `StoredPatch` after `person`."""
    # The scores are stored separately, because they are read only where masks overlap.
    mask = patch.scores > 0
    height, width = mask.shape
    return (
        *map(int, (patch.track, patch.frame, patch.left, patch.top, width, height)),
        float(patch.confidence),
        bool(patch.key),
        zlib.compress(np.packbits(mask, axis=1).tobytes(), 1),
        zlib.compress(patch.scores[mask].tobytes(), 1),
    )


def resolve_overlaps(patches: Sequence[AssignedPatch]) -> list[NDArray[np.bool_]]:
    """Return each patch's mask without the pixels at which another patch has a higher score."""
    masks = [patch.decode_mask() for patch in patches]
    scores: dict[int, NDArray[np.uint8]] = {}
    for i, j in _find_overlapping_pairs(patches):
        a, b = patches[i], patches[j]
        left, right = max(a.left, b.left), min(a.left + a.width, b.left + b.width)
        top, bottom = max(a.top, b.top), min(a.top + a.height, b.top + b.height)
        in_a = np.s_[top - a.top : bottom - a.top, left - a.left : right - a.left]
        in_b = np.s_[top - b.top : bottom - b.top, left - b.left : right - b.left]
        if (overlap := masks[i][in_a] & masks[j][in_b]).any():
            scores.update({k: patches[k].decode_scores() for k in (i, j) if k not in scores})
            a_wins = scores[i][in_a] >= scores[j][in_b]
            masks[i][in_a] &= ~overlap | a_wins
            masks[j][in_b] &= ~(overlap & a_wins)
    return masks


def _find_overlapping_pairs(patches: Sequence[AssignedPatch]) -> Iterator[tuple[int, int]]:
    """Yield indices of intersecting boxes. The first wins ties: it is more confident, or older."""
    order = sorted(enumerate(patches), key=lambda item: -item[1].confidence)
    boxes = [(i, p.left, p.top, p.left + p.width, p.top + p.height) for i, p in order]
    for (i, left, top, right, bottom), (j, x0, y0, x1, y1) in combinations(boxes, 2):
        if x0 < right and left < x1 and y0 < bottom and top < y1:
            yield i, j
