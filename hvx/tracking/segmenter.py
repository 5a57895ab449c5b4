"""Ask the mask model for one key frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from hvx.boxes import Boxes, Rois, compute_rois, denormalize_boxes, find_mask_box, normalize_boxes
from hvx.models.protocols import MaskCandidates
from hvx.runtime.chunks import Chunk
from hvx.runtime.tasks import Request, Task, submit_request
from hvx.settings.pipeline import KeyFrameSettings
from hvx.tracking.keyframes import KeyFrame

_FEWEST_CELLS = 4
_NEIGHBOURS = np.ones((3, 3), bool)


@dataclass(frozen=True)
class Segmenter:
    """Its methods take a frame of the chunk, and points and boxes in that frame's pixels."""

    chunk: Chunk
    settings: KeyFrameSettings

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of a key frame's logits."""
        return self.settings.size[0] // 4, self.settings.size[1] // 4

    def window(self, box: Boxes) -> Rois:
        return compute_rois(box, self.settings.margin, self.settings.size, self.chunk.size)

    def prompt(
        self, frame: int, window: Rois, points: Boxes, labels: list[int], prior: Tensor | None
    ) -> Task[KeyFrame]:
        """Segment from (P, 2) points, with the help of a prior."""
        arguments = _prompt(window, points, labels, prior)
        return self._ask("segment_from_points", frame, window, *arguments)

    def click(
        self, frame: int, window: Rois, points: Boxes, labels: list[int], logits: Tensor | None
    ) -> Task[MaskCandidates]:
        """Give all that (P, 2) points may mean, as changes to `logits` if they are given."""
        arguments, batch_size = _prompt(window, points, labels, logits), self.chunk.batch_size
        request = Request("predict_candidates", self.chunk[frame], window, 1, arguments, batch_size)
        return submit_request(request)

    def track(
        self, frame: int, box: Boxes, memories: Sequence[Tensor], small: bool = False
    ) -> Task[KeyFrame]:
        """Find a person round a box by their memories: the prompted one, then the nearest."""
        count = self.settings.memories
        slots = torch.stack([*memories, *[memories[-1]] * count][:count])
        return self._ask("segment_from_memories", frame, self.window(box), slots, small=small)

    def adopt(self, frame: int, window: Rois, logits: Tensor) -> Task[KeyFrame]:
        """Make a key frame, with its memory, of a given mask."""
        return self._ask("encode_masks", frame, window, logits)

    def _ask(
        self, call: str, frame: int, window: Rois, *arguments: Tensor, small: bool = False
    ) -> Task[KeyFrame]:
        scale = self.settings.crowd_scale if small else 1
        request = Request(call, self.chunk[frame], window, scale, arguments, self.chunk.batch_size)
        logits, score, memory, signature = yield from submit_request(request)
        if (box := despeckle(logits.numpy(), self.settings.speck)) is not None:
            box = denormalize_boxes(box, window)
        return KeyFrame(frame, window, logits, box, float(score), signature.numpy(), memory, small)


def _prompt(
    window: Rois, points: Boxes, labels: list[int], mask: Tensor | None
) -> tuple[Tensor, ...]:
    shares = torch.from_numpy(normalize_boxes(np.tile(points, 2), window)[:, :2]).float()
    return shares, torch.tensor(labels), *([] if mask is None else [mask])


def despeckle(logits: np.ndarray, speck: float) -> Boxes | None:
    """Remove specks in place, and return the box of what is left, as shares of the window."""
    inside = logits > 0
    islands, _ = ndimage.label(inside, _NEIGHBOURS, np.intp)
    areas = np.bincount(islands.ravel())
    areas[0] = 0
    kept = (areas >= max(speck * areas.sum(), _FEWEST_CELLS)).take(islands)
    np.copyto(logits, -1, where=inside & ~kept)
    box = find_mask_box(kept)
    return None if box is None else np.array(box) / (kept.shape[::-1] * 2)
