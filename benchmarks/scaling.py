"""Time and memory against resolution, person count and length."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from benchmarks.cold import time_command
from benchmarks.data import load_sequence
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.runs import PipelineRun, get_warm_pipeline, run_pipeline
from benchmarks.synthetic import write_video
from hvx.exports import write_export
from hvx.video.loading import open_source

_FRAME_COUNT = 25


def _resize_frames(frames: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(frames, (height, width), mode="bilinear", antialias=True)


def measure_scaling(options: Options) -> Iterator[str]:
    frames = load_sequence(options.data, "parkour", _FRAME_COUNT)[0]
    yield from _measure_frame_cost(options, frames)
    yield from _measure_length(options)


def _measure_frame_cost(options: Options, frames: Tensor) -> Iterator[str]:
    empty = load_sequence(options.data, "blackswan")[0]
    # Eight tiles of the clip's center at half resolution.
    crowd = _resize_frames(frames, 240, 428)[..., 150:364].repeat(1, 1, 2, 4)
    cases = {
        "1080p": (_resize_frames(frames, 1080, 1920), "2"),
        "4K": (_resize_frames(frames, 2160, 3840), "4"),
        "eight people (tiled)": (crowd, "5"),
        "empty, moving camera": (empty, "0.5"),
        "empty, static camera": (empty[:1].expand(200, -1, -1, -1), "0.25"),
    }
    columns = {}
    for preset in options.presets.split(","):
        pipeline = get_warm_pipeline(preset, options.device)
        for clip in (frames, crowd):
            run_pipeline(pipeline, clip[:2])
        baseline = run_pipeline(pipeline, frames)
        ratios = [
            run_pipeline(pipeline, clip).ms_per_frame / baseline.ms_per_frame
            for clip, _ in cases.values()
        ]
        ratios.append(_time_overlay(baseline, frames) / baseline.seconds)
        columns[preset] = [f"{baseline.ms_per_frame:.1f}", *(f"{ratio:.2f}" for ratio in ratios)]
    yield (
        "## Scaling with resolution and people\n\nTime relative to the baseline: parkour's first "
        f"{_FRAME_COUNT} frames, one person at 480p."
    )
    titles = ["baseline ms/frame", *cases, "overlay export"]
    targets = ["", *(target for _, target in cases.values()), "0.25"]
    rows = zip(titles, *columns.values(), targets, strict=True)
    yield format_table(["case", *columns, "target"], rows)


def _time_overlay(result: PipelineRun, frames: Tensor) -> float:
    with tempfile.TemporaryDirectory() as directory:
        source = open_source(write_video(Path(directory, "clip.mp4"), frames))
        start = time.perf_counter()
        write_export("overlay", result.volumes, Path(directory), source)
        return time.perf_counter() - start


def _measure_length(options: Options) -> Iterator[str]:
    yield (
        "## Scaling with length\n\nThe `hvx` command with the overlay, on cavignal looped at 480p. "
        "The target ratios are 11× for time and 1.2× for memory."
    )
    # Loop forward and backward, so that a longer clip has the same content and no cut.
    frames = load_sequence(options.data, "cavignal")[0]
    order, rows = [*range(108, 258), *range(257, 107, -1)], []
    with tempfile.TemporaryDirectory() as directory:
        videos = [
            write_video(
                Path(directory, f"{count}.mp4"),
                (_resize_frames(frames[order[n % 300]][None], 480, 704)[0] for n in range(count)),
            )
            for count in (150, 1500)
        ]
        for preset in options.presets.split(","):
            (short_seconds, short_gib), (long_seconds, long_gib) = (
                time_command(video, f"preset={preset}", f"device={options.device}")
                for video in videos
            )
            times = (
                f"{short_seconds:.1f}",
                f"{long_seconds:.1f}",
                f"{long_seconds / short_seconds:.1f}×",
            )
            peaks = f"{short_gib:.2f}", f"{long_gib:.2f}", f"{long_gib / short_gib:.2f}×"
            rows.append((preset, *times, *peaks))
    yield format_table(
        ["preset", "s, 150 frames", "1,500", "ratio", "peak GiB, 150", "1,500", "ratio"], rows
    )
