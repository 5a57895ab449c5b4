"""Latency, accuracy and detection delay of `Extractor.live` with a simulated camera."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from statistics import fmean, median

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

import hvx
from benchmarks.data import load_sequence
from benchmarks.options import Options
from benchmarks.report import format_table
from hvx.metrics import score

type Image = NDArray[np.uint8]

_FPS, _SIZE, _LATENCY_BUDGET = 30, (720, 1280), 0.05
# Clips with one person, truncated to keep the run short.
_CLIPS, _FRAME_COUNT = "close-1,close-6,cavignal,rollerblade,bmx-trees,parkour", 80
# The first frame is repeated this many times, so that the pipeline is running when scoring starts.
_WARMUP_FRAMES = 45
# The length of each appearance of a new person, and of the absence before it, in frames.
_VISIBLE_FRAMES, _ABSENT_FRAMES = 45, (40, 47, 54)


class Camera:
    """Yields frames on a fixed clock without dropping any, so a slow frame delays later ones."""

    def __init__(self, frames: Iterable[Image]) -> None:
        self._frames, self.capture_time = frames, 0.0

    def __iter__(self) -> Iterator[Image]:
        start = time.perf_counter()
        for index, frame in enumerate(self._frames):
            self.capture_time = start + index / _FPS
            time.sleep(max(self.capture_time - time.perf_counter(), 0))
            yield frame


def run_live(
    extractor: hvx.Extractor, frames: Iterable[Image]
) -> Iterator[tuple[hvx.Volumes, float]]:
    """Yield each result, and the seconds from its frame's capture until its labels were read."""
    camera = Camera(frames)
    for result in extractor.live(camera, fps=_FPS):
        result.labels()
        yield result, time.perf_counter() - camera.capture_time


def measure_live(options: Options) -> Iterator[str]:
    extractor = hvx.Extractor(options.preset, options.settings.split(), device=options.device)
    rows, clip_scores = [], []
    for name in (options.clips or _CLIPS).split(","):
        frames, truth = _load_clip(options, name)
        outputs = run_live(extractor, [frames[0]] * _WARMUP_FRAMES + frames)
        results, delays = zip(*outputs, strict=True)
        fps = len(delays) / ((len(delays) - 1) / _FPS + max(delays[-1], 1 / _FPS))
        latencies = np.array(delays[_WARMUP_FRAMES:])
        quantiles = [f"{1000 * value:.0f}" for value in np.quantile(latencies, [0.5, 0.95])]
        within_budget = f"{(latencies <= _LATENCY_BUDGET).mean():.0%}"
        offline, recorded = [extractor(frames, fps=_FPS)], extractor.live(frames, fps=_FPS)
        scores = [_compute_jf(run, truth) for run in (offline, recorded, results[_WARMUP_FRAMES:])]
        clip_scores.append(scores)
        rows.append([name, f"{fps:.1f}", *quantiles, within_budget, *scores])
    rows.append(["mean", "", "", "", "", *map(fmean, zip(*clip_scores, strict=True))])
    yield (
        f"## Live\n\n`{options.preset}` on {_FRAME_COUNT} frames per clip, at 720p and {_FPS} fps. "
        "The last three columns are J&F. *Recorded* waits for inference. *Real-time* is scored "
        f"after {_WARMUP_FRAMES / _FPS:g} s on the first frame."
    )
    header = ["clip", "fps", "p50 ms", "p95 ms", "≤50 ms", "offline", "recorded", "real-time"]
    yield format_table(header, rows)
    yield (
        f"Delay until a pasted person is detected with IoU over 0.5, in {len(_ABSENT_FRAMES)} "
        f"trials. inf means over {_VISIBLE_FRAMES / _FPS:g} s."
    )
    rows = []
    for camera in ("static", "moving"):
        seconds = _measure_detection_delays(extractor, options, camera == "moving")
        rows.append([camera, f"{median(seconds):.2f}", f"{max(seconds):.2f}"])
    yield format_table(["camera", "median s", "maximum s"], rows)


def _load_clip(options: Options, name: str) -> tuple[list[Image], Image]:
    """Return (H, W, 3) frames at 720p, and the ground truth at its original size."""
    frames, truth = load_sequence(options.data, name, _FRAME_COUNT)
    resized = F.interpolate(frames, _SIZE, mode="bilinear").permute(0, 2, 3, 1).contiguous()
    return list(resized.numpy()), truth.numpy()


def _resize_labels(labels: NDArray, shape: Sequence[int]) -> NDArray:
    rows, columns = (
        (np.arange(0.5, new) * old / new).astype(int)
        for new, old in zip(shape, labels.shape, strict=True)
    )
    return labels[rows][:, columns]


def _compute_jf(results: Iterable[hvx.Volumes], truth: Image) -> float:
    labels = (
        result.labels(n, n + 1)[0].numpy()
        for result in results
        for n in range(result.start, result.stop)
    )
    return score((_resize_labels(frame, truth.shape[1:]) for frame in labels), truth).jf


def _measure_detection_delays(
    extractor: hvx.Extractor, options: Options, is_moving: bool
) -> list[float]:
    empty, (people, truth) = _load_clip(options, "blackswan")[0], _load_clip(options, "parkour")
    backgrounds = cycle(empty + empty[::-1] if is_moving else empty[:1])
    mask = _resize_labels(truth[0], _SIZE) > 0
    frames, starts = list[Image](), []
    for absent_count in _ABSENT_FRAMES:
        frames += islice(backgrounds, absent_count)
        starts.append(len(frames))
        for background in islice(backgrounds, _VISIBLE_FRAMES):
            frames.append(np.where(mask[..., None], people[0], background))
    outputs = list(run_live(extractor, frames))

    def detects_person(result: hvx.Volumes) -> bool:
        masks = (result.masks(person_id)[0].numpy() for person_id in result.ids)
        return any((candidate & mask).sum() > 0.5 * (candidate | mask).sum() for candidate in masks)

    appearances = (enumerate(outputs[start : start + _VISIBLE_FRAMES]) for start in starts)
    return [
        next(
            (n / _FPS + delay for n, (result, delay) in appearance if detects_person(result)),
            np.inf,
        )
        for appearance in appearances
    ]
