"""Track, correct and export one clip, or one existing result."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from hvx.config import Config, load_config
from hvx.errors import HvxError, translate_memory_errors
from hvx.jobs import output_directory, recording
from hvx.jobs import result_directory as files
from hvx.jobs.clip import Clip, PixelReader, TimedChunk, VideoClip
from hvx.jobs.config_overrides import (
    describe_config_conflict,
    get_segmenter_settings,
    list_override_keys,
    restore_settings,
)
from hvx.jobs.evidence import collect_evidence
from hvx.jobs.exporting import SourceGetter, update_exports, withdraw_stale_redaction
from hvx.jobs.frame_saver import save_frames
from hvx.jobs.migration import migrate_result
from hvx.jobs.progress import Progress, open_status_line
from hvx.jobs.recording import RecordingClip
from hvx.jobs.short_clips import ShortClipQueue, is_short
from hvx.jobs.source import find_source
from hvx.jobs.summary import update_summary
from hvx.results.manifest import OutputManifest
from hvx.results.recorded_source import is_legacy_store, open_recorded_source, save_source_record
from hvx.results.records import CHECKPOINT_FORMAT, ChunkResult
from hvx.results.store import IN_MEMORY_PATH, STORE_FILENAME, Store
from hvx.results.volumes import Volumes
from hvx.settings.pipeline import Settings
from hvx.video.capture import LiveSource
from hvx.video.capture.recorder import GrowingVideoFile
from hvx.video.loading import parse_rate
from hvx.video.lost_frames import group_ranges
from hvx.video.source import DamagedFootage, prefetch_items

if TYPE_CHECKING:
    from torch import Tensor

    from hvx.corrections.mask_corrector import MaskCorrector
    from hvx.pipeline import Pipeline
    from hvx.runtime.tasks import Task

log = logging.getLogger(__name__)


class Worker:
    """Keeps the models loaded from one clip to the next.

    With `concurrency` above 1, that many short clips are tracked at once: pass each to
    `prefetch_clip` before `track_clip`, and `close` the worker afterwards.
    """

    def __init__(self, device: str, show_progress: bool = False, concurrency: int = 1) -> None:
        self._device, self._show_progress = device, show_progress
        self._cached_pipeline: tuple[Settings, Pipeline] | None = None
        self._pipeline_lock = Lock()
        self._short_clips = ShortClipQueue(concurrency) if concurrency > 1 else None

    def get_pipeline(self, settings: Settings) -> "Pipeline":
        with self._pipeline_lock, translate_memory_errors("load the models"):
            from hvx.pipeline import Pipeline

            if not self._cached_pipeline or self._cached_pipeline[0] != settings:
                self._cached_pipeline = settings, Pipeline(settings, self._device)
            return self._cached_pipeline[1]

    def create_corrector(self, store: Store, config: Config, read: PixelReader) -> "MaskCorrector":
        from hvx.corrections.mask_corrector import MaskCorrector

        pipeline = self.get_pipeline(get_segmenter_settings(store))
        return MaskCorrector(pipeline, read, config.corrections)

    def prefetch_clip(self, clip: VideoClip) -> None:
        """Start decoding a clip that has no result yet, from any thread."""
        clip.start_prefetch()
        if self._short_clips and is_short(clip, clip.get_frame_count()):
            self._short_clips.add_clip(clip, self.get_pipeline(clip.config.settings))

    def close(self) -> None:
        """Discard the clips that were prefetched but not tracked."""
        if self._short_clips:
            self._short_clips.close()

    def process_in_memory(self, clip: Clip) -> Volumes:
        header = clip.build_header(clip.compute_fingerprint())
        store = self._track_to_store(clip, None, lambda: Store.create(IN_MEMORY_PATH, header))
        self._apply_corrections(store, clip.config, clip.read_pixels)
        return _get_complete_volumes(store, "pass output= to keep the readable frames")

    def create_extraction_task(self, clip: Clip) -> "Task[Volumes]":
        """Like `process_in_memory` without corrections, but yield the inference requests."""
        pipeline = self.get_pipeline(clip.config.settings)
        store = Store.create(IN_MEMORY_PATH, clip.build_header(clip.compute_fingerprint()))
        with closing(clip.run_pipeline(pipeline.stream_steps)) as steps:
            for step in steps:
                if isinstance(step, list):
                    yield step
                else:
                    self._append_chunk(store, clip, *step)
        clip.finish_store(store)
        return _get_complete_volumes(store, "extract it alone with output= to keep its frames")

    def track_clip(self, clip: VideoClip, directory: Path) -> Callable[[], Volumes]:
        """Track `clip`, and return the function that corrects and exports it, from any thread.

        `directory` stays locked until that function has run.
        """
        source, config = clip.source, clip.config
        output_directory.validate_directory(source.path, directory)
        with ExitStack() as stack:
            stack.enter_context(files.lock_directory(directory))
            if not (store := output_directory.open_reusable_store(clip, directory)):
                output_directory.validate_new_result(clip)
                clip.start_prefetch()

            def create_store() -> Store:
                header = clip.build_header(clip.compute_fingerprint())
                output_directory.clear_directory(directory)
                return Store.create(directory / STORE_FILENAME, header)

            if not store or not store.metadata.finished:
                store = self._track_to_store(clip, store, create_store, directory)
            else:
                log.info("%s: already tracked", directory)
            finished_store = stack.enter_context(closing(store))
            save_source_record(finished_store, clip.get_source_location())
            if is_legacy_store(finished_store):
                source = open_recorded_source(finished_store, source.path)
            deferred_cleanup = stack.pop_all()

        def finalize_result() -> Volumes:
            with deferred_cleanup:
                return self._finalize_result(directory, finished_store, config, lambda: source)

        return finalize_result

    def save_and_process(self, clip: Clip) -> Volumes:
        """Save in-memory frames as a video in a new result directory, and process that video."""
        path = save_frames(clip)
        config = replace(clip.config, input=str(path), fps=None)
        return self.track_clip(VideoClip(path, config), path.parent)()

    def record_and_process(self, source: LiveSource, config: Config) -> Volumes:
        """Record a camera or a stream into a new result, and track the recording as it grows."""
        config = replace(config, input=source.label)
        with recording.record_source(source, config) as (directory, recorder):
            clip = RecordingClip(GrowingVideoFile(recorder), config)
            header = clip.build_header(clip.compute_fingerprint())
            with closing(Store.create(directory / STORE_FILENAME, header)) as initial_store:
                with initial_store.open_transaction():
                    _save_provenance(initial_store, clip)
                    initial_store.metadata.recording = True
                with closing(self._track_recording(clip, initial_store, directory)) as store:
                    get_source = partial(find_source, store, None)
                    return self._finalize_result(directory, store, config, get_source)

    def _track_recording(self, clip: RecordingClip, store: Store, directory: Path) -> Store:
        """Return `store`, or the store that replaces it if the frame size has increased."""
        self._track_to_store(clip, store, lambda: store, directory)
        restarted = recording.restart_if_resized(clip, store)
        return self._track_recording(*restarted, directory) if restarted else store

    def process_result(self, directory: Path, config: Config) -> Volumes:
        """Correct or export an existing result, with the settings that produced it."""
        with files.lock_directory(directory), ExitStack() as stack:
            store = stack.enter_context(closing(Store(directory / STORE_FILENAME)))
            if not store.metadata.finished and not store.metadata.recording:
                raise HvxError(f"{directory} is unfinished; run its original command again")
            conflict = describe_config_conflict(store, config, is_full_command=False)
            changes_fps = config.fps and float(parse_rate(config.fps)) != store.header.fps
            if conflict or changes_fps or config.start or config.end or config.detections:
                advice = output_directory.describe_overwrite(store)
                raise files.ResultConflictError(
                    f"{directory} is a result, so its settings are fixed; to change them, pass the "
                    f"video as input=, and choose another output= or {advice}"
                )
            if not store.metadata.finished:
                clip = recording.open_unfinished_recording(store, config)
                store = stack.enter_context(closing(self._track_recording(clip, store, directory)))
            get_source = cache(lambda: find_source(store, config.source))
            if config.source:
                get_source()
            return self._finalize_result(directory, store, config, get_source)

    def _track_to_store(
        self,
        clip: Clip,
        store: Store | None,
        create_store: Callable[[], Store],
        directory: Path | None = None,
    ) -> Store:
        """`create_store` runs after the first chunk: a run that cannot start replaces nothing."""
        stored_count = store.stop - clip.start if store else 0
        if store and stored_count:
            log.info("%s: resuming at frame %d", directory, store.stop)
        total = clip.get_frame_count() if self._show_progress else None
        name, commit_time = directory.name if directory else "frames", time.perf_counter()
        with (
            closing(Progress(name, stored_count, total, self._show_progress)) as progress,
            closing(self._stream_chunks(clip, store)) as chunks,
        ):
            for chunk, timestamps in chunks:
                store = store or create_store()
                metadata = store.metadata
                with store.open_transaction():
                    self._append_chunk(store, clip, chunk, timestamps)
                    start_time, commit_time = commit_time, time.perf_counter()
                    metadata.wall_seconds = (metadata.wall_seconds or 0) + commit_time - start_time
                total = clip.get_frame_count() if self._show_progress else None
                progress.add_frames(len(timestamps), total)
        assert store
        clip.finish_store(store)
        return store

    def _append_chunk(
        self, store: Store, clip: Clip, chunk: ChunkResult, timestamps: list[float]
    ) -> None:
        if store.stop == clip.start:
            _save_provenance(store, clip)
        store.append_chunk(chunk, timestamps)
        store.metadata.runtime = self.get_pipeline(clip.config.settings).describe_runtime()
        lost_frames = (number for number in clip.lost_timestamps if number < chunk.stop)
        store.metadata.lost_frames = group_ranges(lost_frames)

    def _stream_chunks(self, clip: Clip, store: Store | None) -> Generator[TimedChunk]:
        pipeline, queue = self.get_pipeline(clip.config.settings), self._short_clips
        with translate_memory_errors("track the video"):
            from hvx.runtime.hardware import choose_device

            if queue and (chunks := queue.pop_chunks(clip, pipeline)) and not store:
                yield from chunks
            elif choose_device(self._device).type == "cuda" and clip.get_frame_count():
                # Keep the GPU busy while a chunk is stored. A caller's iterator, which has no
                # frame count, must stay on the caller's thread.
                yield from prefetch_items(clip.run_pipeline(pipeline.stream_results, store), 1)
            else:
                yield from clip.run_pipeline(pipeline.stream_results, store)

    def _apply_corrections(self, store: Store, config: Config, read: PixelReader) -> None:
        if config.revision is not None and config.revision != store.revision:
            store.checkout_revision(config.revision)
        if config.prompts or store.metadata.pending_propagations:
            from hvx.corrections import apply_corrections, propagate_pending_corrections

            with (
                translate_memory_errors("apply the corrections"),
                open_status_line(self._show_progress) as report_status,
            ):
                create_corrector = partial(self.create_corrector, store, config, read)
                # A review server may have been stopped; no export may contain a partial edit.
                propagate_pending_corrections(store, create_corrector, report_status)
                apply_corrections(store, config.prompts or [], create_corrector, report_status)

    def _finalize_result(
        self, directory: Path, store: Store, config: Config, get_source: SourceGetter
    ) -> Volumes:
        def read_pixels(start: int) -> Iterator["Tensor"]:
            return (frame.pixels for frame in get_source().read(start, store.stop))

        def get_evidence_pipeline() -> "Pipeline":
            # A result of clicks alone has no detector, but redaction needs one.
            settings = restore_settings(store)
            detector = settings.detector if settings.detector.model else load_config().detector
            return self.get_pipeline(replace(settings, detector=detector))

        def ensure_evidence() -> None:
            collect_evidence(store, get_evidence_pipeline, read_pixels, self._show_progress)

        migrate_result(directory, store, config)
        try:
            with store.open_transaction():
                previous_revision = store.revision
                self._apply_corrections(store, config, read_pixels)
                # Ids are final only after the corrections, which an invalid id rolls back.
                Volumes(store).select([*(config.people or ()), *(config.keep or ())])
                if store.revision != previous_revision:
                    # If the run is killed, no summary may list the old exports as current.
                    OutputManifest(directory / files.SUMMARY).remove_files()
                    withdraw_stale_redaction(directory, store)
                    log.info("%s: now at revision %d", directory, store.revision)
            update_exports(directory, store, config, get_source, ensure_evidence)
        except HvxError:
            # The masks are complete even if a correction or an export has failed.
            with suppress(HvxError):
                update_summary(directory, store)
            raise
        update_summary(directory, store)
        files.get_failure_manifest(directory).remove_files()
        return _get_complete_volumes(store, f"the readable frames are in {directory}")


def _get_complete_volumes(store: Store, damage_advice: str) -> Volumes:
    if damage := store.metadata.damage:
        raise DamagedFootage(f"{damage} ({damage_advice})")
    return Volumes(store)


def _save_provenance(store: Store, clip: Clip) -> None:
    """Store the config, the build and the source of the run that starts a result."""
    values = asdict(replace(clip.config, prompts=None))
    del values["explicit_keys"]
    store.metadata.config = values
    store.metadata.override_keys = list_override_keys(clip.config)
    store.metadata.versions = files.get_versions()
    store.metadata.checkpoint_format = CHECKPOINT_FORMAT
    save_source_record(store, clip.get_source_location())
