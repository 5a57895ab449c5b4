"""The order of propagation from a volume's keyframes to its other frames."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

type DeviceLike = torch.device | str


class Schedule(NamedTuple):
    """Indices into a volume of T frames, which may concatenate several runs of frames."""

    keyframes: Tensor  # (K,) frame indices
    steps: list[Tensor]  # for each step, the (2, n) source and target frames
    nearest_keyframe: Tensor  # (T,) indices into `keyframes` of each frame's origin
    keyframe_distances: Tensor  # (K, K) in frames; infinite across runs
    has_neighbor: Tensor  # (T, 2), whether the previous and the next frame are in the same run
    meeting_frames: Tensor  # (M,) the frames after which a forward and a backward propagation meet


def make_schedule(
    length: int, keys: Sequence[int], starts: Sequence[int] = (0,), device: DeviceLike = "cpu"
) -> Schedule:
    """Plan a propagation in which all gaps, both directions and all runs advance together.

    `keys` are the keyframes among `length` frames, and `starts` the first frame of each run. Every
    run needs a keyframe.

    Example:
        >>> [step.tolist() for step in make_schedule(6, [0, 5]).steps]
        [[[0, 5], [1, 4]], [[1, 4], [2, 3]]]
    """
    keys = list(keys)
    if not keys or keys != sorted(set(keys)) or keys[0] < 0 or keys[-1] >= length:
        raise ValueError(f"keys must be increasing indices from 0 to {length - 1}, not {keys}")
    run_ids = _get_run_ids(length, starts)
    nearest = [index for index, _ in find_adjacent_keyframes(length, keys, starts)]
    steps: dict[int, list[tuple[int, int]]] = {}
    for t, index in enumerate(nearest):
        if offset := t - keys[index]:
            steps.setdefault(abs(offset), []).append((t - 1 if offset > 0 else t + 1, t))

    upload = partial(upload_values, device=device)
    same_run = [run_ids[t] == run_ids[t + 1] for t in range(length - 1)]
    keyframes, runs = upload(keys), upload([run_ids[k] for k in keys])
    distances = (keyframes - keyframes[:, None]).abs().float()
    meeting_frames = [t for t in range(length - 1) if same_run[t] and nearest[t] != nearest[t + 1]]
    distances = distances.masked_fill(runs != runs[:, None], torch.inf)
    step_frames = [upload(steps[n]).T for n in range(1, len(steps) + 1)]
    has_neighbor, meetings = upload([[0, *same_run], [*same_run, 0]]).T, upload(meeting_frames)
    return Schedule(keyframes, step_frames, upload(nearest), distances, has_neighbor, meetings)


def find_adjacent_keyframes(
    length: int, keys: Sequence[int], starts: Sequence[int]
) -> list[tuple[int, int]]:
    """Return indices into `keys` of each frame's two enclosing keyframes, the nearer first.

    A frame whose run has a keyframe on one side only gets that index twice.
    """
    # A linear scan, because torch.compile cannot trace bisect.
    run_ids, pairs, next_index = _get_run_ids(length, starts), [], 0
    for t in range(length):
        if next_index < len(keys) and keys[next_index] <= t:
            next_index += 1
        adjacent = [k for k in (next_index - 1, next_index) if 0 <= k < len(keys)]
        if not (adjacent := [k for k in adjacent if run_ids[keys[k]] == run_ids[t]]):
            raise ValueError(f"keys has no frame in the run that contains frame {t}")
        first, last = adjacent[0], adjacent[-1]
        pairs.append((first, last) if t - keys[first] <= keys[last] - t else (last, first))
    return pairs


def _get_run_ids(length: int, starts: Sequence[int]) -> list[int]:
    """Return each frame's run index."""
    ends = [*starts[1:], length]
    return [n for n, start in enumerate(starts) for _ in range(start, ends[n])]


def upload_values(values: list, device: DeviceLike, dtype: torch.dtype = torch.long) -> Tensor:
    """Upload `values` asynchronously: a blocking copy would wait for all queued GPU work."""
    is_cuda = torch.device(device).type == "cuda"
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=is_cuda)
