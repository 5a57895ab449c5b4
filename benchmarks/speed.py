"""Time the presets, SAM 2.1 and MediaPipe in one run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, geometric_mean, median

from benchmarks.accuracy import SCORERS, ClipResult
from benchmarks.accuracy_report import load_records
from benchmarks.data import PRIMARY_METRICS, Clip, load_sequence, read_frame_rate, select_clips
from benchmarks.mediapipe_peer import MediaPipePeer
from benchmarks.options import Options
from benchmarks.peers import MEDIAPIPE, SAM
from benchmarks.report import format_table
from benchmarks.runs import get_warm_pipeline, run_pipeline
from benchmarks.sam2_peer import Sam2Peer
from hvx.errors import HvxError
from hvx.results.volumes import Volumes

_TIMED_SETS = ("action", "close-ups", "street")
_ROUND_COUNT = 7
_RACE_CLIPS = "parkour,cavignal,close-1"


@dataclass(frozen=True)
class Timing:
    """One system on one clip. SAM 2.1 is timed on a few frames only, so it has no `result`."""

    ms_per_frame: float
    person_frames: int
    keyframes: int
    result: ClipResult | None = None


def measure_speed(options: Options) -> Iterator[str]:
    clips = select_clips(options.clips or "action", options.validation)
    if invalid := [clip.name for clip in clips if clip.set not in _TIMED_SETS]:
        raise HvxError(f"clips={invalid[0]} is not timed; valid sets: {', '.join(_TIMED_SETS)}")
    sam, mediapipe = Sam2Peer(options.device), MediaPipePeer(options.cache / "mediapipe")
    for set_name, set_clips in groupby(clips, lambda clip: clip.set):
        timings: dict[str, dict[str, Timing]] = defaultdict(dict)
        for clip in set_clips:
            for system, timing in _time_systems(options, clip, sam, mediapipe):
                print(f"{clip.name}, {system}: {timing.ms_per_frame:.1f} ms", flush=True)
                timings[system][clip.name] = timing
        yield f"## Speed: {set_name}\n\nThe clip columns are in ms/frame."
        yield _format_timings(options, set_name, timings)


def _time_systems(
    options: Options, clip: Clip, sam: Sam2Peer, mediapipe: MediaPipePeer
) -> Iterator[tuple[str, Timing]]:
    """Time all systems back to back, so that drift in machine load barely affects the ratios."""
    frames = load_sequence(options.data, clip.name)[0]
    fps = read_frame_rate(options.data, clip.name)
    for preset in options.presets.split(","):
        run_pipeline(pipeline := get_warm_pipeline(preset, options.device), frames[:9], fps)
        run = run_pipeline(pipeline, frames, fps)
        result = ClipResult(clip, run.volumes, options.data)
        yield preset, Timing(run.ms_per_frame, run.person_frames, run.keyframes, result)
    labels, seconds = mediapipe.segment_frames(frames)
    count = int(labels.flatten(1).any(1).sum())
    result = ClipResult(clip, Volumes.from_labels(labels), options.data)
    yield MEDIAPIPE, Timing(1000 * seconds, count, count, result)
    start, boxes = sam.detect_initial_boxes(frames)
    count = len(boxes) * (len(frames) - start)
    yield SAM, Timing(1000 * sam.time_tracking(frames[start:], boxes), count, count)


def _format_timings(options: Options, set_name: str, timings: dict[str, dict[str, Timing]]) -> str:
    """Format `timings[system][clip]`. SAM 2.1's accuracy comes from results.json."""
    metric, clip_names = PRIMARY_METRICS[set_name], timings[SAM].keys()
    record = load_records(options.out).get(SAM)
    sam_scores = record["sets"].get(set_name, {}) if record else {}
    sam_ms = geometric_mean(timing.ms_per_frame for timing in timings[SAM].values())
    rows = []
    for system, by_clip in timings.items():
        score: float | str = "–"
        if results := [timing.result for timing in by_clip.values() if timing.result]:
            score = SCORERS[set_name](results)[metric]
        elif clip_names <= sam_scores.keys():
            score = fmean(sam_scores[name][metric] for name in clip_names)
        clip_ms = [timing.ms_per_frame for timing in by_clip.values()]
        person_frames = sum(timing.person_frames for timing in by_clip.values())
        keyframes = sum(timing.keyframes for timing in by_clip.values())
        mean_ms = geometric_mean(clip_ms)
        speed = f"{mean_ms:.0f}", f"{sam_ms / mean_ms:.1f}×"
        counts = person_frames, f"{keyframes / max(person_frames, 1):.0%}"
        rows.append((system, score, *speed, *counts, *(f"{ms:.1f}" for ms in clip_ms)))
    header = ["system", metric, "ms/frame", "speedup", "person-frames", "keyframes"]
    return format_table([*header, *clip_names], rows)


def compare_with_mediapipe(options: Options) -> Iterator[str]:
    """Alternate the two systems, because a shared machine drifts by more than their difference."""
    pipeline = get_warm_pipeline(options.preset, options.device)
    peer, rows = MediaPipePeer(options.cache / "mediapipe"), []
    for clip in select_clips(options.clips or _RACE_CLIPS, options.validation):
        frames = load_sequence(options.data, clip.name)[0]
        run_pipeline(pipeline, frames[:2])
        rounds = [
            (run_pipeline(pipeline, frames).ms_per_frame, 1000 * peer.segment_frames(frames)[1])
            for _ in range(_ROUND_COUNT)
        ]
        medians = (f"{median(column):.1f}" for column in zip(*rounds, strict=True))
        ratios = [hvx_ms / peer_ms for hvx_ms, peer_ms in rounds]
        ratio_range = f"{min(ratios):.2f}–{max(ratios):.2f}"
        rows.append((clip.name, *medians, f"{median(ratios):.2f}", ratio_range))
    yield f"## Speed: {options.preset} against MediaPipe"
    yield f"Median ms/frame over {_ROUND_COUNT} alternating rounds."
    yield format_table(["clip", options.preset, MEDIAPIPE, "ratio", "range"], rows)
