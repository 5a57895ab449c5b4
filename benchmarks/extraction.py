"""Run hvx on the benchmark's clips through the public API, and store the results for scoring."""

import shutil
from pathlib import Path

import av

import hvx
from benchmarks.data import EXCERPTS, SHUFFLED_SOURCES, find_source, select_clips, shuffle_shots
from benchmarks.options import Options
from hvx.video.loading import open_source


def extract_clips(options: Options) -> None:
    extractor = hvx.Extractor(
        options.preset, options.settings.split(), device=options.device, progress=True
    )
    for clip in select_clips(options.clips, options.validation):
        path, overrides = prepare_input(options, clip.name)
        output = options.results_directory
        volumes = extractor(path, output=output, overwrite=True, **overrides)  # type: ignore[arg-type]
        print(f"{clip.name}: {len(volumes)} frames, {len(volumes.ids)} ids", flush=True)


def prepare_input(options: Options, name: str) -> tuple[Path, dict[str, float]]:
    """Return a clip's source path and its `start` and `end` overrides.

    A result is named after its source, so a derived clip is written to a separate file.
    """
    if name not in SHUFFLED_SOURCES and name not in EXCERPTS:
        return find_source(options.data, name), {}
    directory = options.cache.resolve() / "clips"
    directory.mkdir(parents=True, exist_ok=True)
    if name in EXCERPTS:
        source_name, start, end = EXCERPTS[name]
        path = shutil.copyfile(find_source(options.data, source_name), directory / f"{name}.mp4")
        return path, {"start": start, "end": end}
    if not (path := directory / f"{name}.mov").exists():
        _write_shuffled_clip(find_source(options.data, SHUFFLED_SOURCES[name]), path)
    return path, {}


def _write_shuffled_clip(source_path: Path, path: Path) -> None:
    source, temporary_path = open_source(source_path), path.with_suffix(".tmp.mov")
    frames = [frame.pixels.permute(1, 2, 0).numpy() for frame in source.read()]
    with av.open(str(temporary_path), "w") as container:
        stream = container.add_stream("libx264rgb", source.rate, {"qp": "0", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = source.width, source.height, "rgb24"
        for number in shuffle_shots(len(frames)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frames[number], "rgb24")))
        container.mux(stream.encode())
    temporary_path.replace(path)
