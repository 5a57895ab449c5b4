"""Record a camera or a stream into a new result directory, and track the growing recording."""

import logging
import shlex
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import fields, replace
from itertools import count
from math import inf
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

from hvx.config import Config
from hvx.errors import HvxError, get_first_line
from hvx.jobs import result_directory as files
from hvx.jobs.clip import Clip, prefetch_frames
from hvx.jobs.config_overrides import restore_settings
from hvx.jobs.migration import is_from_current_build
from hvx.results.recorded_source import SourceRecord, describe_source, save_source_record
from hvx.results.store import STORE_FILENAME, Store
from hvx.video.capture import CERTIFICATE_FAILURE, UNSUPPORTED_INPUT, LiveSource
from hvx.video.capture.recorder import Gap, GrowingVideoFile, Recorder, RecordingOutcome
from hvx.video.loading import open_source, parse_rate, parse_time
from hvx.video.source import Frame, VideoSource

log = logging.getLogger(__name__)


class RecordingClip(Clip):
    """A recording in its result directory. Its fingerprint is known only after it has ended."""

    def __init__(self, source: VideoSource, config: Config, fps: float | None = None) -> None:
        super().__init__(config)
        self.source = source
        self.width, self.height, self.fps = source.width, source.height, fps or source.fps
        self._recorder = source.recorder if isinstance(source, GrowingVideoFile) else None

    def compute_fingerprint(self) -> str:
        return f"still recording {self.source.path.name}"

    def get_source_location(self) -> SourceRecord:
        return {"source": str(self.source.path.absolute())}

    def get_frame_count(self) -> int | None:
        return (self._recorder or self.source).frame_count

    def read_frames(self, start: int) -> Generator[Frame]:
        return prefetch_frames(self.source, start, None)

    def finish_store(self, store: Store) -> None:
        if self._recorder:
            self._recorder.wait_for_exit()
            _store_losses(store, self._recorder)
        self.damage = self.damage or store.metadata.recording_damage
        video = _open_recording(self.source.path, store)
        identity = store.header.identity | {"source": video.get_fingerprint()}
        if video.read_options:
            identity["reading"] = video.read_options
        with store.open_transaction():
            store.replace_header(replace(store.header, fps=video.fps, identity=identity))
            save_source_record(store, describe_source(video))
            super().finish_store(store)


def open_unfinished_recording(store: Store, config: Config) -> RecordingClip:
    """Return the recording whose tracking was interrupted, with its original settings."""
    path = Path(store.source or "")
    if not is_from_current_build(store):
        raise HvxError(f"another version of hvx started this result; pass {path} as input=")
    settings = restore_settings(store)
    config = replace(config, **{key.name: getattr(settings, key.name) for key in fields(settings)})
    return RecordingClip(_open_recording(path, store), config, store.header.fps)


def restart_if_resized(clip: RecordingClip, store: Store) -> tuple[RecordingClip, Store] | None:
    """Replace `store` with an empty one if the recording has frames larger than its masks."""
    if "size" not in store.header.identity.get("reading", {}):
        return None
    video, path = open_source(clip.source.path), Path(store.path)
    if (size := (video.width, video.height)) == (clip.width, clip.height):
        return None
    log.info("%s: tracking again at the largest size, %d×%d", path.parent, *size)
    provenance = store.metadata.export_provenance()
    store.close()
    clip = RecordingClip(video, clip.config)
    store = Store.create(path, clip.build_header(clip.compute_fingerprint()), provenance)
    save_source_record(store, clip.get_source_location())
    return clip, store


def _open_recording(path: Path, store: Store) -> VideoSource:
    """Open a recording that has ended, at the frame size of the masks in `store`."""
    video, size = open_source(path), [store.header.width, store.header.height]
    if [video.width, video.height] == size:
        return video
    return open_source(path, read_options={"size": size})


@contextmanager
def record_source(source: LiveSource, config: Config) -> Iterator[tuple[Path, Recorder]]:
    """Yield a new, locked result directory, and the recorder that is writing to it.

    The first Ctrl-C stops only the recorder. An error in the caller's block does not stop it.
    """
    source = _apply_config(source, config)
    if (max_seconds := None if config.end is None else parse_time(config.end)) == 0:
        raise HvxError(f"end={config.end} leaves nothing to record; pass a duration, such as 1:30")

    def log_outcome(outcome: RecordingOutcome) -> None:
        if outcome.frame_count:
            is_expected = recorder.is_stopped or outcome.seconds > (max_seconds or inf) - 0.01
            cause = "" if is_expected else f"{source.label} {outcome.failure or 'has ended'}; "
            template = "%s: %srecorded %d frames, %.1f s; finishing the masks (Ctrl-C defers them)"
            level = logging.WARNING if cause else logging.INFO
            log.log(level, template, directory, cause, outcome.frame_count, outcome.seconds)

    def log_gap(gap: Gap) -> None:
        loss = "its timestamps restart" if gap.duration is None else f"{gap.duration:.1f} s missing"
        template = "%s: %s has a gap at %.1f s, before frame %d: %s"
        log.warning(template, directory, source.label, gap.seconds, gap.frame, loss)

    def is_unfinished() -> bool:
        return files.is_result(directory) and not (directory / files.SUMMARY).exists()

    directory = _create_unique_directory(Path(config.output), source.directory_prefix)
    path = directory / f"{directory.name}.mkv"
    resume_advice = f"{shlex.join(['hvx', f'input={directory}'])} finishes the result"
    try:
        with files.lock_directory(directory):
            recorder = Recorder(source, path, max_seconds, log_outcome, log_gap)
            try:
                with _handle_stop_signals(recorder):
                    recorder.wait_for_exit(recorder.has_first_gop)
                    if not recorder.frame_count:
                        raise _build_no_frames_error(source, recorder)
                    if not recorder.finished.is_set():
                        log.info("%s: recording %s; Ctrl-C ends it", directory, source.label)
                    with _keep_recording_on_error(recorder, directory):
                        yield directory, recorder
            finally:
                recorder.request_stop()
                recorder.wait_for_exit()
                if is_unfinished():
                    # For the run that finishes the masks. A full disk must not hide the error.
                    with suppress(HvxError), closing(Store(directory / STORE_FILENAME)) as store:
                        _store_losses(store, recorder)
    except KeyboardInterrupt as error:
        state = f"the recording is {path}" if path.exists() else "nothing was recorded"
        raise KeyboardInterrupt(resume_advice if files.is_result(directory) else state) from error
    except HvxError as error:
        if not is_unfinished():
            raise
        # The same command would start another recording.
        cause = str(error).removesuffix(", then run the same command again")
        raise HvxError(f"{cause} (the recording is kept, and {resume_advice})") from error
    finally:
        if not path.exists():
            with suppress(OSError):
                (directory / files.LOCK).unlink(missing_ok=True)
                directory.rmdir()
    if failure := recorder.outcome.failure:
        raise HvxError(
            f"{source.label} {failure}; the {recorder.outcome.seconds:.1f} s before that are a "
            f"complete result, in {directory}"
        )


def _store_losses(store: Store, recorder: Recorder) -> None:
    """Store the gaps of a recording that has ended, and the cause if it is truncated."""
    outcome = recorder.outcome
    damage = f"{recorder.label} {outcome.failure}; the recording stops at {outcome.seconds:.1f} s"
    with store.open_transaction():
        store.metadata.recording_gaps = [gap._asdict() for gap in recorder.gaps]
        store.metadata.recording_damage = damage if outcome.is_truncated else None


def _apply_config(source: LiveSource, config: Config) -> LiveSource:
    """Reject the keys that need a file, and set the camera's frame rate to `config.fps`."""
    for key in ("start", "prompts", "detections", "revision", "source", "shard"):
        if getattr(config, key):
            raise HvxError(f"{key}= is not for a camera or a stream; record it first")
    if config.fps is None:
        return source
    if not source.format:
        raise HvxError("a stream keeps its own frame rate; leave out fps=")
    return replace(source, options=source.options | {"framerate": str(parse_rate(config.fps))})


def _create_unique_directory(output_directory: Path, prefix: str) -> Path:
    """The name is unique even among runs that start in the same second."""
    name = f"{prefix}-{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    with files.use_directory(output_directory):
        for number in count(1):
            with suppress(FileExistsError):
                (path := output_directory / (f"{name}-{number}" if number > 1 else name)).mkdir()
                break
    return path


def _build_no_frames_error(source: LiveSource, recorder: Recorder) -> BaseException:
    if recorder.is_stopped:
        return KeyboardInterrupt()
    cause = recorder.outcome.failure or "ended before its first frame"
    remedy = "check the address, any password, and that it is sending"
    if source.format:
        remedy = "check its name, its permissions, and that no other program is using it"
    elif CERTIFICATE_FAILURE in cause:
        remedy = (
            "to trust a self-signed certificate, set SSL_CERT_FILE to its PEM file, "
            "and use the host name that it was issued for"
        )
    elif UNSUPPORTED_INPUT in cause:
        remedy = "use the source's HLS or RTSP address, or relay it as docs/live.md shows"
    return HvxError(f"{source.label} {cause}; {remedy}")


@contextmanager
def _handle_stop_signals(recorder: Recorder) -> Iterator[None]:
    """While `recorder` is running, SIGINT and SIGTERM stop only the recorder."""
    stop_time = -inf

    def handle_signal(signal_number: int, _: object) -> None:
        nonlocal stop_time
        if not recorder.is_stopped and not recorder.finished.is_set():
            stop_time = time.monotonic()
            recorder.request_stop()
        # `timeout` and other wrappers deliver one signal twice.
        elif time.monotonic() - stop_time > 0.25:
            signal.signal(signal_number, old_handlers[signal_number])
            signal.raise_signal(signal_number)

    signals = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    old_handlers: dict[int, Any] = {n: signal.signal(n, handle_signal) for n in signals}
    try:
        yield
    finally:
        for signal_number, handler in old_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def _keep_recording_on_error(recorder: Recorder, directory: Path) -> Iterator[None]:
    """Defer an error until the recording ends: masks can be computed later, frames cannot."""
    try:
        yield
    except Exception as error:
        if not recorder.finished.is_set():
            log.error("%s: still recording, but not tracking: %s", directory, get_first_line(error))
            recorder.wait_for_exit()
        raise
