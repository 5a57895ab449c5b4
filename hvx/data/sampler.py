"""Shuffle clips in an order that keeps video decoding mostly sequential."""

from collections.abc import Iterator, Sized

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from hvx.ops.checks import check_at_least


class ShuffledRuns(Sampler[int]):
    """Shuffle runs of consecutive clips. Replaces `shuffle=True` and `DistributedSampler`.

    A random clip must be decoded from the preceding I-frame, often ten clips earlier. Here each
    batch slot of each worker reads random runs sequentially, with a dedicated decoder. An epoch
    yields every clip once. A few clips may repeat, so that all ranks get the same count.

    Args:
        clips: the `Clips`.
        batch_size, num_workers: the DataLoader's. Other values only reduce the throughput.
        run: the number of clips per run. 1 is a plain shuffle.
        seed: the same on every rank.
        num_replicas, rank: by default those of `torch.distributed`, or a single process.

    Example:
        >>> sorted(ShuffledRuns(range(6), batch_size=2, num_workers=0))
        [0, 1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        clips: Sized,
        batch_size: int,
        num_workers: int,
        *,
        run: int = 32,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if is_distributed else 1
        if rank is None:
            rank = dist.get_rank() if is_distributed else 0
        check_at_least(1, batch_size=batch_size, run=run, num_replicas=num_replicas)
        check_at_least(0, num_workers=num_workers, seed=seed)
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be from 0 to {num_replicas - 1}, not {rank}")
        self._clip_count, self._slot_count = len(clips), batch_size * max(num_workers, 1)
        self._run_length, self._seed, self._epoch = run, seed, 0
        self._replicas, self._rank = num_replicas, rank

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration, to resume. Each iteration increments the epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-self._clip_count // self._replicas)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self._seed, self._epoch])
        self._epoch += 1
        rotated = np.roll(np.arange(self._clip_count), rng.integers(self._clip_count))
        runs = np.split(rotated, range(self._run_length, self._clip_count, self._run_length))
        order = np.concatenate([runs[n] for n in rng.permutation(len(runs))])
        shard = np.resize(order, (self._replicas, len(self)))[self._rank]
        # A DataLoader assigns batches to workers round-robin, so a slot stays with one worker.
        slots = np.array_split(shard, self._slot_count)
        for position in range(len(shard)):
            yield int(slots[position % self._slot_count][position // self._slot_count])
