"""Process one shard of the videos in `input=`, with the models loaded once.

While one video is tracked, the next is decoded and the previous is exported.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hvx.config import Config, load_config
from hvx.errors import HvxError, get_first_line, translate_memory_errors
from hvx.jobs.clip import VideoClip
from hvx.jobs.inputs import Video, find_videos
from hvx.jobs.result_directory import ResultConflictError, get_failure_manifest
from hvx.jobs.shards import find_videos_cached, select_shard
from hvx.jobs.summary import summarize_untracked
from hvx.jobs.worker import Worker
from hvx.results.volumes import Volumes
from hvx.video.capture import LiveSource

type PendingClip = tuple[Video, Future[VideoClip | None]]

log = logging.getLogger(__name__)


def process_shard(config: Config, launch_directory: Path | None = None) -> None:
    """Process every video of the shard, and then raise `HvxError` if any is incomplete."""
    assert config.input
    if launch_directory:
        corpus = find_videos_cached(config.input, Path(config.output), launch_directory)
    else:
        corpus = find_videos(config.input, Path(config.output))
    _validate_config(config, corpus)
    videos = select_shard(corpus, config.shard, config.shards)
    if videos and len(corpus) == 1 and Path(corpus[0].path) == Path(config.input):
        # If `input=` names a single video, its error propagates and no failure.txt is written.
        start_time, worker = time.perf_counter(), Worker(config.device, show_progress=True)
        _finalize_video(videos[0], _track_video(videos[0], None, config, worker), start_time)
    elif failures := _process_videos(sorted(videos, key=_get_last_attempt_time), config):
        others = f" and {len(failures) - 1} more; see python -m hvx.status" * (len(failures) > 1)
        raise HvxError(f"{len(failures)} of {len(videos)} videos failed: {failures[0]}{others}")


def process_live_source(source: LiveSource, config: Config) -> None:
    start_time = time.perf_counter()
    volumes = Worker(config.device, show_progress=True).record_and_process(source, config)
    assert volumes.folder
    _log_completion(Path(config.output, volumes.folder.name), volumes, start_time)


def _validate_config(config: Config, videos: Sequence[Video]) -> None:
    for key in ("prompts", "source"):
        if getattr(config, key) and len(videos) > 1:
            raise HvxError(f"{key}= is for one video, but {config.input} has {len(videos)}")
    if config.detections and not Path(config.detections).is_dir() and len(videos) > 1:
        raise HvxError("a detections= file is for one video; pass a directory of <name>.txt files")
    results = [Path(video.path) for video in videos if video.is_result]
    if config.source and not results:
        raise HvxError("source= is for a result whose video has moved; pass the result as input=")
    if results and config.output != load_config().output:
        output_directory = Path(config.output).resolve()
        if not all(result.resolve().is_relative_to(output_directory) for result in results):
            raise HvxError("exports are written to the result directory; leave out output=")


def _get_last_attempt_time(video: Video) -> float:
    """The sort key, so that a video which kills the process runs last and blocks no other."""
    directory = Path(video.result_directory)
    return directory.stat().st_mtime if directory.exists() else 0


def _process_videos(videos: Sequence[Video], config: Config) -> list[str]:
    """Return the path and the cause of each video that failed."""
    failures = []
    pending_exports: list[tuple[Video, Future[None]]] = []

    @contextmanager
    def catch_failure(video: Video) -> Iterator[None]:
        try:
            with translate_memory_errors("process the video"):
                yield
        except Exception as error:
            failures.append(f"{video.path} ({_report_failure(error, video)})")

    def wait_for_exports() -> None:
        for video, future in pending_exports:
            with catch_failure(video):
                future.result()
        pending_exports.clear()

    concurrency = _choose_concurrency(videos, config)
    with (
        closing(Worker(config.device, show_progress=True, concurrency=concurrency)) as worker,
        closing(_prefetch_clips(videos, config, worker, concurrency)) as pending_clips,
    ):
        # Not a `with` block: an interrupted run must not wait for an export to finish.
        exporter = ThreadPoolExecutor(1)
        for number, (video, clip_future) in enumerate(pending_clips, 1):
            log.info("[%d/%d] %s", number, len(videos), video.path)
            with catch_failure(video):
                start_time, clip = time.perf_counter(), clip_future.result()
                os.utime(video.result_directory)
                finalize = _track_video(video, clip, config, worker)
                wait_for_exports()
                future = exporter.submit(_finalize_video, video, finalize, start_time)
                pending_exports.append((video, future))
        wait_for_exports()
        exporter.shutdown()
    return failures


def _choose_concurrency(videos: Sequence[Video], config: Config) -> int:
    if all(map(_get_last_attempt_time, videos)):
        return 1
    from hvx.runtime.capacity import choose_clip_concurrency
    from hvx.runtime.hardware import choose_device

    device = choose_device(config.device)
    return config.together or choose_clip_concurrency(device)


def _prefetch_clips(
    videos: Sequence[Video], config: Config, worker: Worker, depth: int
) -> Generator[PendingClip]:
    """Yield each video with its clip, or None if it is not new. The next `depth` are decoding."""

    def prefetch_clip(video: Video) -> VideoClip | None:
        if Path(video.result_directory).exists():
            return None
        Path(video.result_directory).mkdir(parents=True, exist_ok=True)
        worker.prefetch_clip(clip := _open_clip(video, config))
        return clip

    executor = ThreadPoolExecutor(1)
    queue: deque[PendingClip] = deque()
    try:
        for video in videos:
            queue.append((video, executor.submit(prefetch_clip, video)))
            if len(queue) > depth:
                yield queue.popleft()
        while queue:
            yield queue.popleft()
    finally:
        executor.shutdown(cancel_futures=True)


def _open_clip(video: Video, config: Config) -> VideoClip:
    if config.detections and Path(config.detections).is_dir():
        name = Path(video.result_directory).relative_to(config.output)
        config = replace(config, detections=str(Path(config.detections, f"{name}.txt")))
    return VideoClip(Path(video.path), config)


def _track_video(
    video: Video, clip: VideoClip | None, config: Config, worker: Worker
) -> Callable[[], Volumes]:
    """Track `video` if necessary, and return the function that writes its exports."""
    if video.is_result:
        return partial(worker.process_result, Path(video.result_directory), config)
    return worker.track_clip(clip or _open_clip(video, config), Path(video.result_directory))


def _finalize_video(video: Video, finalize: Callable[[], Volumes], start_time: float) -> None:
    _log_completion(Path(video.result_directory), finalize(), start_time)


def _log_completion(directory: Path, volumes: Volumes, start_time: float) -> None:
    statistics = len(volumes.ids), len(volumes), time.perf_counter() - start_time
    with closing(volumes):
        warning = (summarize_untracked(volumes.store) or {}).get("warning")
    template = "%s: done; people: %d, frames: %d, %.1f s%s"
    log.info(template, directory, *statistics, f"; {warning}" if warning else "")


def _report_failure(error: Exception, video: Video) -> str:
    """Log the cause, write it to failure.txt for `hvx.status`, and return it."""
    is_expected = isinstance(error, HvxError | OSError)
    cause = ("" if is_expected else f"{type(error).__name__}: ") + get_first_line(error)
    log.error("%s: failed: %s", video.path, cause, exc_info=not is_expected)
    if not isinstance(error, ResultConflictError):
        with suppress(OSError, HvxError):
            get_failure_manifest(Path(video.result_directory)).write_text(cause + "\n")
    return cause
