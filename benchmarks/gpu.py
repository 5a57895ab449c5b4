"""Accuracy, speed and memory on a GPU, with the real weights."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import av
import torch
import torch.nn.functional as F
from torch import Tensor

import hvx
from benchmarks.accuracy import SCORERS, ClipResult
from benchmarks.accuracy_report import load_records
from benchmarks.cold import time_command
from benchmarks.data import PRIMARY_METRICS, load_sequence, read_frame_rate, select_clips
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.runs import FPS, get_warm_pipeline, make_pipeline, run_pipeline
from benchmarks.sam2_peer import Sam2Peer
from benchmarks.stages import pack_volume, time_stages
from hvx.ops import mask_boxes
from hvx.runtime.graphs import clear_graphs
from hvx.runtime.hardware import choose_device

_DEVICE = "cuda"
_REPEAT_COUNT = 3
_PERSON_FRAME_COUNT = 4096
_MEMORY_RUN_MINUTES = 10
_EXPORTS = ("overlay", "hide", "matte", "davis")


def measure_gpu(options: Options) -> Iterator[str]:
    choose_device(_DEVICE)
    yield from _measure_accuracy(options)
    yield from _measure_presets(options)
    yield from _measure_command(options)
    yield from _measure_stages(options)
    yield from _measure_memory(options)
    # Last, because kernel launches stay slow once the profiler has been attached.
    yield from _count_launches(options)


def _load_tiled_clip(
    options: Options, tiles_per_side: int = 1, size: tuple[int, int] = (480, 856)
) -> tuple[Tensor, Tensor]:
    """Return parkour, tiled into frames of `size`, and the (N, 4) boxes on its first frame."""
    frames, truth = load_sequence(options.data, "parkour")
    height, width = (length // tiles_per_side for length in size)
    tile = F.interpolate(frames, (height, width), mode="bilinear", antialias=True)
    box = mask_boxes(F.interpolate(truth[None, :1], (height, width), mode="nearest-exact")[0] > 0)
    indices = torch.arange(tiles_per_side)
    corners = torch.cartesian_prod(indices * width, indices * height)
    return tile.repeat(1, 1, tiles_per_side, tiles_per_side), box + corners.repeat(1, 2)


def _measure_accuracy(options: Options) -> Iterator[str]:
    pipeline, rows = get_warm_pipeline("balanced", _DEVICE), []
    cpu_report = load_records(options.out)["balanced"]["sets"]
    for set_name in ("action", "close-ups", "street"):
        results, is_repeatable = [], True
        for clip in select_clips(set_name, validation=True):
            if clip.name in cpu_report[set_name]:
                frames = load_sequence(options.data, clip.name)[0]
                fps = read_frame_rate(options.data, clip.name)
                first, second = (run_pipeline(pipeline, frames, fps) for _ in range(2))
                is_repeatable &= first.labels.equal(second.labels)
                results.append(ClipResult(clip, first.volumes, options.data))
        metric = PRIMARY_METRICS[set_name]
        scores = SCORERS[set_name](results)[metric], cpu_report[set_name]["both"][metric]
        rows.append((set_name, metric, *scores, "yes" if is_repeatable else "no"))
    yield "## GPU accuracy\n\n`balanced`, on the tuning and validation clips together."
    yield format_table(["set", "metric", "GPU", "CPU, int8", "two GPU runs are identical"], rows)


def _measure_presets(options: Options) -> Iterator[str]:
    peer, rows = Sam2Peer(_DEVICE), []
    for tiles_per_side in (1, 2, 4):
        frames, boxes = _load_tiled_clip(options, tiles_per_side)
        peer_seconds = min(peer.time_tracking(frames, boxes) for _ in range(2))
        for preset in options.presets.split(",") if tiles_per_side == 1 else ["balanced"]:
            run_pipeline(pipeline := get_warm_pipeline(preset, _DEVICE), frames)
            runs = (run_pipeline(pipeline, frames) for _ in range(_REPEAT_COUNT))
            seconds = median(run.ms_per_frame for run in runs) / 1000
            rates = f"{1 / seconds:.0f}", f"{1 / peer_seconds:.1f}"
            utilization = f"{torch.cuda.utilization()}%"
            ratio = f"{peer_seconds / seconds:.1f}×"
            rows.append((f"`{preset}`", len(boxes), *rates, ratio, utilization))
    yield (
        "## GPU speed\n\nparkour at 480p, from decoded frames on the host to full-size labels "
        "there. More people are tiles of the same clip. The targets for `balanced` are 1,000 "
        "fps with one person, and 10× SAM 2.1."
    )
    yield format_table(["preset", "people", "fps", "SAM 2.1", "ratio", "GPU busy"], rows)


def _measure_command(options: Options) -> Iterator[str]:
    frames = _load_tiled_clip(options, size=(1080, 1920))[0].permute(0, 2, 3, 1).contiguous()
    with tempfile.TemporaryDirectory() as directory:
        with av.open(path := Path(directory, "minute.mp4"), "w") as container:
            stream = container.add_stream("libx264", FPS, {"preset": "veryfast"})
            stream.width, stream.height = 1920, 1080
            for index in range(60 * FPS):
                frame = av.VideoFrame.from_ndarray(frames[index % len(frames)].numpy(), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        timings = {"`hvx`, with the overlay": time_command(path, f"device={_DEVICE}")[0]}
        hvx.extract(path, device=_DEVICE, output=directory, end=10)
        for export in _EXPORTS:
            start = time.perf_counter()
            hvx.extract(Path(directory, "minute"), device=_DEVICE, export=export)
            timings[f"`export={export}` from a result"] = 6 * (time.perf_counter() - start)
    yield (
        "## GPU command and exports\n\nparkour, looped: a minute for the command, whose target is "
        "10× real time, and ten seconds for each export."
    )
    yield format_table(
        ["task", "× real time"], [(name, f"{60 / s:.1f}") for name, s in timings.items()]
    )


def _measure_stages(options: Options) -> Iterator[str]:
    frames, truth = load_sequence(options.data, "parkour")
    pipeline = make_pipeline("paper", _DEVICE)
    volume = pack_volume(pipeline, frames, truth > 0, _PERSON_FRAME_COUNT)
    yield (
        f"## GPU stages 3 and 4\n\n{1 / time_stages(pipeline, volume):,.0f} "
        f"person-frames/s, on {len(volume.crops)} crops of 128×96 at once. The target is 20,000."
    )


def _measure_memory(options: Options) -> Iterator[str]:
    frames, count = _load_tiled_clip(options, size=(1080, 1920))[0], _MEMORY_RUN_MINUTES * 60 * FPS
    clear_graphs()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in get_warm_pipeline("balanced", _DEVICE).stream_results(
        lambda first: (frames[t % len(frames)] for t in range(first, count)), first=0, fps=FPS
    ):
        pass
    yield (
        f"## GPU memory\n\n{_MEMORY_RUN_MINUTES} minutes of 1080p (parkour, looped) reserved at "
        f"most {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB, against a target of 8, at "
        f"{count / (time.perf_counter() - start):.0f} fps."
    )


def _count_launches(options: Options) -> Iterator[str]:
    pipeline, frames = get_warm_pipeline("balanced", _DEVICE), _load_tiled_clip(options)[0]
    stage_seconds = [run_pipeline(pipeline, frames).stage_seconds for _ in range(2)][-1]
    with torch.profiler.profile() as profile:
        run_pipeline(pipeline, frames)
    launches: Counter[str] = Counter()
    syncs: Counter[str] = Counter()
    for event in profile.events():
        stage = event
        while stage is not None and not stage.name.startswith("hvx."):
            stage = stage.cpu_parent
        if stage is not None:
            launches[stage.name[4:]] += "Launch" in event.name
            syncs[stage.name[4:]] += event.name.endswith("Synchronize")
    yield (
        f"## GPU kernel launches and synchronizations\n\n`balanced` on {len(frames)} frames of "
        "parkour. A CUDA graph is one launch."
    )
    rows = [(n, f"{1000 * s:.0f}", launches[n], syncs[n]) for n, s in stage_seconds.items()]
    yield format_table(["stage", "ms", "kernel launches", "host synchronizations"], rows)
