"""A torch Dataset over a directory of results."""

import logging
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import batched, pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchvision import tv_tensors

from hvx.api import load
from hvx.data.reader import ClipReader
from hvx.data.results import DatasetResult, Root, find_results
from hvx.data.targets import make_target
from hvx.errors import HvxError
from hvx.ops.checks import check_at_least
from hvx.results.volumes import Volumes

Sample = tuple[tv_tensors.Video, dict[str, Any]]

# A clip has the source's resolution until it is transformed, so this bounds a worker's memory.
_MAX_CONCURRENT_CLIPS = 2

log = logging.getLogger(__name__)


class Clips(Dataset[Sample]):
    """Clips of every finished result under a directory. No clip crosses a cut.

    An item is `(video, target)`: a uint8 (T, 3, H, W) `tv_tensors.Video` and a dict.

    | key | value |
    |---|---|
    | `masks` | (T, H, W) `Mask`: a person's id, or 0. uint8 if every id fits, else int32 |
    | `ignore` | (T, H, W) bool `Mask`: pixels whose 0 in `masks` may be a person |
    | `boxes` | (M, 4) XYXY `BoundingBoxes`, one for each person on each frame |
    | `ids`, `times`, `confidence` | (M,): each box's id, index in the clip and confidence |
    | `frames` | (T,): the source's frame numbers |
    | `result` | the result directory |

    Args:
        root: a result directory or its `Volumes`, a directory with results at any depth, or a
            list of these. A `Volumes` means its whole result; use `select` to filter ids.
        length: T, the number of frames per clip.
        stride: frames from one clip's start to the next. By default clips do not overlap.
        step: take every n-th frame within a clip.
        min_confidence: the padded box of an instance with a lower confidence is ignored.
        select: maps a result's `Volumes` to the ids to use as targets. Other ids are ignored.
        sources: maps the source path that a result records to its current location.
        transforms: called with `(video, target)`, as torchvision's v2 transforms are.

    Attributes:
        left_out: maps the directory of each unfinished or unreadable result to the error message.
    """

    def __init__(
        self,
        root: Root | Iterable[Root],
        length: int = 16,
        *,
        stride: int | None = None,
        step: int = 1,
        min_confidence: float = 0.5,
        select: Callable[[Volumes], Iterable[int]] | None = None,
        sources: Callable[[Path], str | PathLike[str]] = Path,
        transforms: Callable[..., Sample] | None = None,
    ) -> None:
        stride = length * step if stride is None else stride
        check_at_least(1, length=length, step=step, stride=stride)
        if not 0 <= min_confidence <= 1:
            raise ValueError(f"min_confidence must be from 0 to 1, not {min_confidence}")
        self.min_confidence, self.transforms = min_confidence, transforms
        self.left_out: dict[Path, str] = {}
        self._offsets = range(0, (length - 1) * step + 1, step)
        self._shots: list[tuple[DatasetResult, range]] = []
        self._first_indices = [0]
        self._reader = ClipReader()

        roots = [root] if isinstance(root, str | PathLike | Volumes) else root
        if not (directories := list(find_results(roots))):
            raise HvxError(f"{root} contains no result; create one with `hvx input=... output=...`")
        for directory in directories:
            try:
                volumes = load(directory)
            except HvxError as error:
                self.left_out[directory] = str(error)
                log.warning("skipped a result: %s", error)
                continue
            source = Path(sources(Path(str(volumes.source)))).absolute()
            if not source.exists():
                raise HvxError(f"{directory}: source {source} not found; remap it with sources=")
            with closing(volumes):
                selected_ids = frozenset(map(int, select(volumes) if select else volumes.ids))
            result = DatasetResult(directory, volumes, source, selected_ids)
            for start, stop in pairwise([*volumes.shots, volumes.stop]):
                if starts := range(start, stop - self._offsets[-1], stride):
                    self._shots.append((result, starts))
                    self._first_indices.append(self._first_indices[-1] + len(starts))
        if len(self.left_out) == len(directories):
            raise HvxError(f"no result in {root} is usable: {self.left_out[directories[0]]}")
        if not self._shots:
            cause = f"no finished result in {root} has a shot of {self._offsets.stop} frames"
            raise HvxError(f"{cause}; lower length=")
        max_id = max(max(result.ids, default=0) for result, _ in self._shots)
        # int32 masks would be half of the bytes that a worker sends to the main process.
        self._dtype = "uint8" if max_id <= 255 else "int32"

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getitem__(self, index: int) -> Sample:
        return self._load_samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        # `ShuffledRuns` continues each clip of a batch in the worker's next batch.
        self._reader.max_decoders = len(indices)
        return self._load_samples(indices)

    def _load_samples(self, indices: Sequence[int]) -> list[Sample]:
        """Decode clips in the background while this thread builds targets and runs transforms."""
        samples: list[Sample] = []
        for group in batched(indices, _MAX_CONCURRENT_CLIPS):
            clips = [self._locate_clip(index) for index in group]
            videos = [self._reader.read_clip(*clip) for clip in clips]
            samples += [self._build_sample(*c, v) for c, v in zip(clips, videos, strict=True)]
        return samples

    def _locate_clip(self, index: int) -> tuple[DatasetResult, range]:
        index = range(len(self))[operator.index(index)]
        shot = bisect_right(self._first_indices, index) - 1
        result, starts = self._shots[shot]
        start = starts[index - self._first_indices[shot]]
        return result, range(start, start + self._offsets.stop, self._offsets.step)

    def _build_sample(self, result: DatasetResult, frames: range, pixels: Future[Tensor]) -> Sample:
        # Close the store, because a corpus can have more results than the file descriptor limit.
        with closing(result.volumes) as volumes:
            target = make_target(volumes, frames, result.ids, self.min_confidence, self._dtype)
        target |= {"frames": torch.tensor(frames), "result": str(result.directory)}
        video = tv_tensors.Video(pixels.result())
        return self.transforms(video, target) if self.transforms else (video, target)


def collate(samples: Sequence[Sample]) -> Sample:
    """Batch clips of one size, as a DataLoader's `collate_fn`.

    The video, `masks`, `ignore` and `frames` gain a batch dimension. The target's other values
    differ in length from clip to clip, so each becomes a list.
    """
    videos, targets = zip(*samples, strict=True)
    if len(sizes := {tuple(video.shape[-2:]) for video in videos}) > 1:
        raise ValueError(f"samples must have one size, not {sorted(sizes)}; resize in transforms=")
    batch: dict[str, Any] = {key: [target[key] for target in targets] for key in targets[0]}
    # In a worker, `default_collate` stacks directly into shared memory.
    batch |= {key: tv_tensors.Mask(default_collate(batch[key])) for key in ("masks", "ignore")}
    batch["frames"] = torch.stack(batch["frames"])
    return tv_tensors.Video(default_collate(list(videos))), batch
