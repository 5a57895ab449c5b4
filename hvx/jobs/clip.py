"""The input of one pipeline run: frames and their config."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Set
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

from hvx.config import Config, flatten_keys
from hvx.errors import HvxError
from hvx.results.correction_entries import read_prompts
from hvx.results.recorded_source import SourceRecord, describe_source
from hvx.results.records import ChunkResult
from hvx.results.store import Header, Store
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source, parse_time
from hvx.video.lost_frames import describe_lost_frames
from hvx.video.source import DamagedFootage, Frame, VideoSource, prefetch_items

if TYPE_CHECKING:
    from torch import Tensor

# Takes a frame number, and yields the pixels of each frame from there on.
type PixelReader = Callable[[int], Iterator[Tensor]]
# A chunk, and the timestamps of the frames that it adds.
type TimedChunk = tuple[ChunkResult, list[float]]

# The pipeline consumes a chunk at a time, so decoding overlaps with it only if it prefetches one.
_MAX_PREFETCH_FRAMES, _MAX_PREFETCH_BYTES = 48, 128 << 20


class Clip(ABC):
    """Frames to process, and the config to process them with.

    Attributes:
        start, stop: frame numbers of the source; `stop` is None for its end.
        damage: after the last frame, which frames were lost and why decoding ended early.
        lost_timestamps: the time of each lost frame processed so far, by frame number.
        is_seekable: whether earlier frames can be read again.
        read_options: the options that determine which frames the source yields.
        lost_frames: the numbers of the frames that have so far been read as black placeholders.
    """

    width: int
    height: int
    fps: float
    start = 0
    stop: int | None = None
    damage: str | None = None
    is_seekable = True
    lost_frames: Set[int] = frozenset()

    def __init__(self, config: Config) -> None:
        self.config = config
        self.detections: Tensor | None = None
        self.read_options: dict[str, Any] = {}
        self.lost_timestamps: dict[int, float] = {}
        if config.prompts:
            # Report an invalid file now, not at the end of a long run.
            read_prompts(config.prompts)

    def load_detections(self, source_frame_count: int | None) -> None:
        """Read `config.detections`. `width` and `height` must be set first."""
        if self.config.detections:
            # This imports torch, which a finished result does not need.
            from hvx.jobs.detections_file import read_detections

            size = self.width, self.height
            self.detections = read_detections(self.config.detections, size, source_frame_count)

    @abstractmethod
    def read_frames(self, start: int) -> Generator[Frame]:
        """Yield the frames from `start` to the end of the clip."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash of the source."""

    @abstractmethod
    def get_frame_count(self) -> int | None:
        """Return the expected number of frames, or None if it is unknown."""

    def get_source_location(self) -> SourceRecord:
        return {}

    def finish_store(self, store: Store) -> None:
        """Mark `store` as finished, after its last chunk has been appended."""
        max_id = 0 if self.detections is None else int(self.detections[:, 1].numpy().max(initial=0))
        with store.open_transaction():
            store.compact_person_ids(max_id)
            store.mark_finished(self.damage)

    def read_pixels(self, start: int) -> Iterator["Tensor"]:
        return (frame.pixels for frame in self.read_frames(start))

    def build_header(self, source_fingerprint: str) -> Header:
        settings = asdict(self.config.settings)
        # A setting that names a file, such as a template bank, is identified by the file's content.
        paths = {key: Path(text) for key, text in flatten_keys(settings) if isinstance(text, str)}
        files = {key: path.read_bytes() for key, path in paths.items() if path.is_file()}
        identity = {
            "source": source_fingerprint,
            "start": self.start,
            "end": self.stop,
            "detections": None if self.detections is None else hash_tensor(self.detections),
            "settings": settings,
            "files": {key: hashlib.sha256(data).hexdigest()[:16] for key, data in files.items()},
        }
        if self.read_options:
            identity["reading"] = self.read_options
        return Header(self.width, self.height, self.fps, self.start, identity)

    def run_pipeline(
        self, stream: Callable[..., Iterator[Any]], store: Store | None = None, reread: bool = True
    ) -> Generator[Any]:
        """Yield a `TimedChunk` for each chunk after those in `store`.

        Args:
            stream: `Pipeline.stream_results`, or `Pipeline.stream_steps`, whose lists of inference
                requests are yielded between the chunks.
            reread: if False, a chunk adds masks to no frame before the previous chunk.
        """
        stop = store.stop if store else self.start
        timestamps: dict[int, float] = {}
        read_errors: list[Exception] = []
        self.lost_timestamps, self.damage = {}, None
        if store and (ranges := store.metadata.lost_frames):
            times, first = Volumes(store).times(), store.header.start
            self.lost_timestamps = {n: times[n - first] for span in ranges for n in range(*span)}

        def read_until_error(start: int) -> Iterator["Tensor"]:
            try:
                for frame in readers.enter_context(closing(self.read_frames(start))):
                    timestamps[frame.number] = frame.seconds
                    yield frame.pixels
            except DamagedFootage as error:
                self.damage = str(error)
            except Exception as error:
                read_errors.append(error)

        with ExitStack() as readers:
            for chunk in stream(
                read_until_error,
                first=self.start,
                fps=self.fps,
                checkpoint=store.get_checkpoint() if store else None,
                detections=self.detections,
                reread=self.read_pixels if reread and self.is_seekable else None,
            ):
                # A chunk truncated by a transient error would make the resumed result differ.
                if read_errors:
                    break
                if not isinstance(chunk, ChunkResult):
                    yield chunk
                    continue
                added = {number: timestamps.pop(number) for number in range(stop, chunk.stop)}
                if self.lost_frames:
                    added_lost = {n: added[n] for n in added if n in self.lost_frames}
                    # A new dict, because another thread may be storing the previous chunk.
                    self.lost_timestamps = self.lost_timestamps | added_lost
                    patches = [p for p in chunk.patches if p.frame not in self.lost_frames]
                    chunk = replace(chunk, patches=patches)
                yield chunk, list(added.values())
                stop = chunk.stop
        if read_errors:
            raise read_errors[0]
        if stop == self.start:
            raise HvxError(self.damage or "there are no frames to read; check start= and end=")
        if self.lost_timestamps:
            path = self.get_source_location().get("source")
            description = f"{path} is damaged; {describe_lost_frames(self.lost_timestamps)}"
            self.damage = "; ".join(filter(None, [description, self.damage]))


class VideoClip(Clip):
    """A video, an image or an image directory, from `config.start` to `config.end`."""

    def __init__(self, path: Path, config: Config) -> None:
        super().__init__(config)
        self.source = source = open_source(path, config.fps, on_damage="fill")
        self.width, self.height, self.fps = source.width, source.height, source.fps
        self.read_options, self.lost_frames = source.read_options, source.lost_frames
        self._location = describe_source(source)
        self.load_detections(source.frame_count)
        self._prefetched_frames: Generator[Frame] | None = None
        self._hash_thread: Thread | None = None
        if config.start is not None:
            self.start = source.frame_at(parse_time(config.start))
        if config.end is not None:
            self.stop = source.frame_at(parse_time(config.end))
        is_past_end = self.start and self.start == source.frame_count
        if is_past_end or (self.stop is not None and self.stop <= self.start):
            span = f"start={config.start or 0} " + (f"to end={config.end}" if config.end else "on")
            raise HvxError(f"{path} has no frames from {span}; choose a range inside it")

    def compute_fingerprint(self) -> str:
        if self._hash_thread:
            self._hash_thread.join()
        return self.source.get_fingerprint()

    def get_source_location(self) -> SourceRecord:
        return self._location

    def get_frame_count(self) -> int | None:
        stop = self.stop or self.source.frame_count
        return stop and stop - self.start

    def read_frames(self, start: int) -> Generator[Frame]:
        frames, self._prefetched_frames = self._prefetched_frames, None
        if frames and start == self.start:
            return frames
        return prefetch_frames(self.source, start, self.stop)

    def start_prefetch(self) -> None:
        """Hash and decode the source on threads, while models load or another clip is tracked."""
        if self._hash_thread:
            return

        def cache_fingerprint() -> None:
            # `compute_fingerprint` raises the error again, on the caller's thread.
            with suppress(HvxError):
                self.source.get_fingerprint()

        self._hash_thread = Thread(target=cache_fingerprint, daemon=True)
        self._hash_thread.start()
        frames = self.read_frames(self.start)
        if first_frame := next(frames, None):
            self._prefetched_frames = (frame for frame in chain([first_frame], frames))


def prefetch_frames(source: VideoSource, start: int, stop: int | None) -> Generator[Frame]:
    depth = min(_MAX_PREFETCH_FRAMES, _MAX_PREFETCH_BYTES // (3 * source.width * source.height))
    return prefetch_items(source.read(start, stop), max(depth, 1))


def hash_tensor(tensor: "Tensor") -> str:
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()
