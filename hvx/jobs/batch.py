"""Extract several clips in memory concurrently, so that their inference is batched."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from hvx.config import Config
from hvx.errors import HvxError, translate_memory_errors
from hvx.jobs.clip import Clip
from hvx.jobs.worker import Worker
from hvx.results.volumes import Volumes
from hvx.runtime.capacity import choose_clip_concurrency
from hvx.runtime.tasks import Task, advance_tasks

# One request from each of this many clips fills a CPU batch.
_CPU_CONCURRENCY = 4


def extract_clips(
    sources: Any, open_clip: Callable[[Any], Clip], worker: Worker, config: Config
) -> list[Volumes]:
    """Return the result of each of `sources`. At most `config.together` are open at a time."""
    _validate_sources(sources, open_clip)
    pipeline = worker.get_pipeline(config.settings)
    is_cuda = pipeline.device.type == "cuda"
    default_concurrency = choose_clip_concurrency(pipeline.device) if is_cuda else _CPU_CONCURRENCY
    concurrency = config.together or default_concurrency

    def extract_clip(index: int, clip: Clip) -> Task[Volumes]:
        with _prefix_errors(index):
            return (yield from worker.create_extraction_task(clip))

    def create_tasks() -> Iterator[tuple[int, Task[Volumes]]]:
        for index, source in enumerate(sources):
            with _prefix_errors(index):
                task = extract_clip(index, open_clip(source))
            yield index, task

    tasks, pending, results = create_tasks(), dict[int, Task[Volumes]](), dict[int, Volumes]()
    try:
        while True:
            pending.update(islice(tasks, concurrency - len(pending)))
            if not pending:
                return [results[index] for index in range(len(results))]
            pipeline.batcher.run_requests(advance_tasks(pending, results))
    finally:
        for task in pending.values():
            task.close()


def _validate_sources(sources: Any, open_clip: Callable[[Any], Clip]) -> None:
    """Raise before any inference for each error that can be found without consuming an iterator."""
    expected = "clips must be (B, T, 3, H, W), (B, T, H, W, 3) or a list of clips"
    if isinstance(sources, Tensor | np.ndarray) and sources.dtype != object:
        if sources.ndim != 5:
            raise HvxError(f"{expected}, not {tuple(sources.shape)}; for one clip, pass [clip]")
    elif isinstance(sources, str | PathLike) or not isinstance(sources, Iterable):
        raise HvxError(f"{expected}, not {type(sources).__name__}; for one clip, pass [clip]")
    for index, source in enumerate(sources if isinstance(sources, Sequence) else ()):
        if isinstance(source, Tensor | np.ndarray | Sequence | PathLike):
            with _prefix_errors(index):
                open_clip(source)


@contextmanager
def _prefix_errors(index: int) -> Iterator[None]:
    try:
        with translate_memory_errors("track the video"):
            yield
    except HvxError as error:
        error.args = (f"clip {index}: {error}",)
        raise
