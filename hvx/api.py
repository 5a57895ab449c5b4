"""The Python API: `extract`, `load` and the reusable `Extractor`."""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from operator import length_hint
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvx.errors import HvxError
from hvx.results.store import STORE_FILENAME, Store
from hvx.results.volumes import Volumes
from hvx.video.capture import parse_live_source, reject_live_source

if TYPE_CHECKING:
    from hvx.config import Config, Overrides
    from hvx.jobs.clip import Clip
    from hvx.video.in_memory_frames import ImageLike

    type Source = str | PathLike[str] | ImageLike | Iterable[ImageLike]
    type SourceBatch = ImageLike | Iterable[Source]

_OFFLINE_ONLY_KEYS = ("start", "end", "prompts", "detections", "export")
_PER_CALL_KEYS = (*_OFFLINE_ONLY_KEYS, "fps", "revision", "people", "overwrite", "source")

# Without a handler, Python would print warnings in a program that has not configured logging.
logging.getLogger("hvx").addHandler(logging.NullHandler())


def load(path: str | PathLike[str], *, partial: bool = False) -> Volumes:
    """Open a result. Frames are read on demand.

    Args:
        path: the result directory, `<output>/<name>`.
        partial: also open a result that is unfinished, or whose source is damaged.
    """
    reject_live_source(fspath(path))
    path = Path(path).expanduser()
    store_path = path if path.name == STORE_FILENAME else path / STORE_FILENAME
    if not store_path.is_file():
        raise HvxError(f"{path} is not a result; pass the directory that contains {STORE_FILENAME}")
    with closing(Store(store_path)) as store:
        volumes = Volumes(store)
        if not volumes.complete and not partial:
            cause = store.metadata.damage or "its run has not finished"
            raise HvxError(
                f"{path} stops at frame {volumes.stop} ({cause}); "
                "hvx.load(path, partial=True) reads the frames before it"
            )
    return volumes


def extract(source: "Source", /, preset: str = "balanced", **keys: Any) -> Volumes:
    """Segment every person in a video. See `Extractor` for the arguments, and to reuse models."""
    call_keys = {key: keys.pop(key) for key in ("output", *_list_per_call_keys()) if key in keys}
    return Extractor(preset, **keys)(source, **call_keys)


class Extractor:
    """Segments every person in any number of videos, and loads its models once.

    A source is a path (a video, an image, an image directory or a result), or RGB frames: a single
    frame, an array, a tensor, a list or any other iterable. A frame is a PIL image, or an array or
    a tensor of shape (H, W, 3) or (3, H, W), in uint8 or in floats from 0 to 1. OpenCV's frames
    are BGR, so pass `frame[..., ::-1]`.

    Args:
        preset: `fast`, `balanced`, `best` or `paper`.
        overrides: config keys as a dict, such as `{"keyframes.stride": 8}`, or `key=value` strings.
        progress: show a progress bar on a terminal.
        keys: the command's keys, such as `device="cuda"`. Unlike the command, it writes no export
            by default.
    """

    def __init__(
        self,
        preset: str = "balanced",
        overrides: "Overrides" = (),
        *,
        progress: bool = False,
        **keys: Any,
    ) -> None:
        from hvx.config import load_config
        from hvx.config.arguments import parse_overrides
        from hvx.jobs.worker import Worker

        values = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
        keys = {"export": None, **values, **keys}
        _reject_urls(keys)
        self.config = load_config(preset, keys)
        self._default_output = self.config.output if "output" in keys else None
        self._worker = Worker(self.config.device, progress)

    def __call__(
        self, source: "Source", /, *, output: str | PathLike[str] | None = None, **keys: Any
    ) -> Volumes:
        """Process an entire source.

        Args:
            output: write a resumable result to `<output>/<name>/`, as the command does. By default
                the result stays in memory and nothing is written.
            keys: for this call only: `start`, `end`, `prompts`, `detections`, `export`, `people`,
                `overwrite`, `revision`, `source` and the export options. `prompts` is a file or
                its list of entries. `fps` is the rate of frames or images, 25 by default.
        """
        from hvx.jobs.clip import VideoClip
        from hvx.jobs.output_names import choose_result_directory
        from hvx.jobs.result_directory import is_result

        _reject_urls({"output": output})
        config, output = self._build_config(keys), output or self._default_output
        path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
        if path and is_result(path):
            return self._worker.process_result(path, config)
        if output is None:
            if config.export:
                raise HvxError("export= needs an output directory; pass output=")
            return self._worker.process_in_memory(_open_clip(source, config))
        config = replace(config, output=fspath(output))
        if not path:
            return self._worker.save_and_process(_open_clip(source, config))
        if isinstance(source, str) and (live_source := parse_live_source(source)):
            return self._worker.record_and_process(live_source, config)
        clip = VideoClip(path, replace(config, input=fspath(path)))
        finalize = self._worker.track_clip(clip, choose_result_directory(path, Path(config.output)))
        return finalize()

    def extract_batch(self, clips: "SourceBatch", *, fps: float | None = None) -> list[Volumes]:
        """Return one in-memory result for each clip, with their inference in shared batches.

        `together=` clips, a key of `Extractor`, are open at a time: by default 4 on a CPU, and up
        to 8 on a GPU. An error names the clip's index, and no result is returned.

        Args:
            clips: a (B, T, 3, H, W) or (B, T, H, W, 3) array or tensor, or any iterable of
                sources other than results. They may differ in length and size.
            fps: the rate of frames or images, 25 by default.
        """
        from hvx.jobs.batch import extract_clips

        config = self._build_config({} if fps is None else {"fps": fps})
        keys = [key for key in ("prompts", "detections", "export") if getattr(config, key)]
        if keys := keys + ["output"] * bool(self._default_output):
            raise HvxError(f"{keys[0]}= is for one clip; leave it out for extract_batch()")
        return extract_clips(clips, lambda clip: _open_clip(clip, config), self._worker, config)

    def stream(self, source: "Source", **keys: Any) -> Iterator[Volumes]:
        """Yield one `Volumes` for each chunk of frames, in constant memory.

        The output lags by one chunk, because a new person is backtracked into the previous chunk.
        Ids persist across chunks, but a merge of two ids applies only to the chunks after it.
        `keys` are `fps`, `start`, `end` and `detections`. `follow.top` is rejected.
        """
        from hvx.jobs.stream import stream_volumes

        config = self._build_config(keys)
        if config.prompts or config.export:
            raise HvxError("prompts= and export= need the whole result; call the extractor itself")
        if config.follow.top:
            raise HvxError("follow.top= needs the whole video; leave it out for stream()")
        clip = _open_clip(source, config)
        return stream_volumes(clip, self._worker.get_pipeline(config.settings))

    def live(
        self, source: "Source", *, fps: float | None = None, realtime: bool | None = None
    ) -> Generator[Volumes]:
        """Yield each frame's `Volumes` before the next frame is read.

        Processing is causal: a person has no masks before their first detection. Close the
        generator, or drop the last reference to it, to stop its threads.

        Args:
            fps: the frame rate, 25 by default. A video file uses its stored rate.
            realtime: True runs inference asynchronously, so that no frame waits for it. False
                blocks, which is more accurate and deterministic. The default is False for a file,
                an array or a list. Any other iterable is real time if reading a frame blocks; its
                first result is then empty, because measuring that takes one frame.
        """
        from hvx.live import live
        from hvx.video.in_memory_frames import InMemoryFrames
        from hvx.video.loading import parse_rate
        from hvx.video.source import Frame

        config = self._build_config({} if fps is None else {"fps": fps})
        settings = config.settings
        if settings.keyframes.model is None:
            raise HvxError("the paper's method needs later frames; use preset fast or balanced")
        offline_keys = [key for key in _OFFLINE_ONLY_KEYS if getattr(config, key)]
        if offline_keys := offline_keys + ["follow.top"] * bool(settings.follow.top):
            raise HvxError(f"{offline_keys[0]}= needs the whole video; leave it out for live()")
        if isinstance(source, str | PathLike):
            clip = _open_clip(source, config)
            rate, frames, is_finite = clip.fps, clip.read_frames(0), True
        else:
            images = InMemoryFrames(source)
            rate = float(parse_rate(25 if config.fps is None else config.fps))
            frames = (Frame(n, n / rate, pixels) for n, pixels in enumerate(images.read_frames()))
            is_finite = images.frame_count is not None or length_hint(source) > 0
        pipeline = self._worker.get_pipeline(settings)
        return live(pipeline, frames, rate, False if realtime is None and is_finite else realtime)

    def _build_config(self, keys: dict[str, Any]) -> "Config":
        if invalid_keys := keys.keys() - _list_per_call_keys():
            raise HvxError(f"{min(invalid_keys)} is not a per-call key; pass it to Extractor()")
        _reject_urls(keys)
        return replace(self.config, **keys)


def _reject_urls(keys: Mapping[str, Any]) -> None:
    """Reject a URL in a key that takes a path, before an error or a file name can expose it."""
    from hvx.config.arguments import PATH_KEYS

    for key in PATH_KEYS:
        if isinstance(value := keys.get(key), str | PathLike):
            reject_live_source(fspath(value), f" in {key}=")


def _list_per_call_keys() -> set[str]:
    from hvx.config import list_option_keys

    return {*_PER_CALL_KEYS, *list_option_keys()}


def _open_clip(source: "Source", config: "Config") -> "Clip":
    from hvx.jobs.clip import VideoClip
    from hvx.jobs.in_memory_clip import InMemoryClip

    if isinstance(source, str | PathLike):
        return VideoClip(Path(source).expanduser(), config)
    return InMemoryClip(source, config)
