"""Alpha error, flicker and speed of `ops.matte`, against pymatting."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import pymatting
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from torch import Tensor

import hvx
from benchmarks.composites import COMPOSITES, FRAME_COUNT, HEIGHT, LAYER_SPLITS, WIDTH
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.synthetic import write_video
from hvx import ops
from hvx.exports import EXPORTS, write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

# pymatting is slow, so it runs only on these frames.
PEER_FRAMES = [3, 11]
# Pixels on each side of the mask's boundary that pymatting's trimap marks as unknown.
TRIMAP_RADII = (4, 8, 12)
# Height, width and frame count.
EXPORT_SIZES = {"480p": (480, 854, 16), "1080p": (1080, 1920, 16), "4K": (2160, 3840, 6)}


class MatteClip(NamedTuple):
    """A decoded composite, hvx's masks of its foreground layer, and the true alpha."""

    name: str
    split: str
    is_moving: bool
    frames: Tensor
    masks: Tensor
    truth: NDArray


def measure_accuracy(options: Options) -> Iterator[str]:
    clip_rows, splits = [], dict[str, list[dict[str, float]]]()
    for clip in _load_clips(options):
        scores = _score_clip(clip)
        clip_rows.append((clip.name, scores["IoU"], scores["error"], scores.get("flicker", "–")))
        splits.setdefault(clip.split, []).append(scores)
    if len(splits) > 1:
        splits["both"] = [scores for split in splits.values() for scores in split]
    columns = [_summarize_scores(split) for split in splits.values()]
    yield (
        f"## Matte\n\nLayers composited into {FRAME_COUNT} frames of {WIDTH}×{HEIGHT} H.264, with "
        f"masks from `{options.preset}`. pymatting's closed-form solver runs on "
        f"{len(PEER_FRAMES)} sampled frames per clip, with its best trimap radius."
    )
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    yield format_table(["metric", *splits], rows)
    yield format_table(["clip", "mask IoU", "alpha error", "flicker"], clip_rows)


def measure_speed(options: Options) -> Iterator[str]:
    clips = list(_load_clips(options))
    # A warm-up call, in which pymatting compiles its kernels.
    _time_solvers(clips[0])
    timings = [_time_solvers(clip) for clip in clips]
    ms = {key: geometric_mean(timing[key] for timing in timings) for key in timings[0]}
    yield (
        f"## Matte speed\n\n`ops.matte` takes {ms['hvx']:.1f} ms/frame for alpha and foreground "
        f"(geometric mean of {len(clips)} clips). pymatting's foreground adds "
        f"{ms['foreground']:.0f} ms to its alpha."
    )
    rows = []
    for radius in map(str, TRIMAP_RADII):
        speedups = ms[radius] / ms["hvx"], (ms[radius] + ms["foreground"]) / ms["hvx"]
        rows.append((radius, f"{ms[radius]:.0f}", *(f"{speedup:.1f}×" for speedup in speedups)))
    yield format_table(["trimap radius", "pymatting alpha ms", "speedup", "with foreground"], rows)
    yield "## Export speed\n\nms/frame on a resized matte clip, including decoding and encoding."
    yield _time_exports(clips[1])


def _load_clips(options: Options) -> Iterator[MatteClip]:
    """The composite videos and hvx's results are cached under `options.cache`."""
    directory = (options.cache / "matte").resolve()
    directory.mkdir(parents=True, exist_ok=True)
    extractor = hvx.Extractor(options.preset, options.settings.split(), device=options.device)
    for composite in COMPOSITES:
        if (split := LAYER_SPLITS[composite.layer]) == "validation" and not options.validation:
            continue
        if not (path := directory / f"{composite.name}.mp4").exists():
            composite.write_video(options.data, temporary_path := directory / "tmp.mp4")
            temporary_path.replace(path)
        truth = composite.render_layers(options.data)[..., 3]
        volumes = extractor(path, output=options.results or directory / options.preset)
        frames = torch.stack([frame.pixels for frame in open_source(path).read()]).contiguous()
        # Exclude the people in the background video, as `people=` would.
        labels = volumes.labels()
        ids = [person_id for person_id in volumes.ids if truth[labels == person_id].mean() > 0.5]
        masks = torch.isin(labels, torch.tensor(ids))
        yield MatteClip(composite.name, split, composite.is_moving, frames, masks, truth)


def _score_clip(clip: MatteClip) -> dict[str, float]:
    *_, frames, masks, truth = clip
    band = np.stack([distance_transform_edt(alpha % 1 == 0) <= 8 for alpha in truth])
    true_masks, alpha = torch.from_numpy(truth > 0.5), _compute_alpha(masks, frames / 255)

    def compute_error(estimate: NDArray, index: slice | list[int] = slice(None)) -> float:
        return float(abs(estimate - truth[index])[band[index]].mean())

    scores = {
        "IoU": float((masks & true_masks).sum() / (masks | true_masks).sum()),
        "error": compute_error(alpha),
        "true mask error": compute_error(_compute_alpha(true_masks, frames / 255)),
        "sampled error": compute_error(alpha[PEER_FRAMES], PEER_FRAMES),
    }
    if not clip.is_moving:
        scores["flicker"] = float(abs(np.diff(alpha[:, band[0]], axis=0)).mean(1).max())
    for radius in TRIMAP_RADII:
        inputs = [_make_peer_inputs(frames[t], masks[t], radius) for t in PEER_FRAMES]
        peer_alpha = np.stack([pymatting.estimate_alpha_cf(*pair) for pair in inputs])
        scores[str(radius)] = compute_error(peer_alpha, PEER_FRAMES)
    return scores


def _summarize_scores(clips: list[dict[str, float]]) -> dict[str, str]:
    values = {key: [c[key] for c in clips if key in c] for clip in clips for key in clip}
    means = {key: fmean(column) for key, column in values.items()}
    radius = min(map(str, TRIMAP_RADII), key=means.__getitem__)
    return {
        "mask IoU": f"{means['IoU']:.3f}",
        "alpha error": f"{means['error']:.4f}",
        "with true masks": f"{means['true mask error']:.4f}",
        "on sampled frames": f"{means['sampled error']:.4f}",
        "pymatting, sampled frames": f"{means[radius]:.4f}",
        "trimap radius": radius,
        "mean flicker": f"{means['flicker']:.4f}",
        "maximum flicker": f"{max(values['flicker']):.4f}",
    }


def _time_solvers(clip: MatteClip) -> dict[str, float]:
    ms = {"hvx": _time_call(partial(_compute_alpha, clip.masks, clip.frames / 255), FRAME_COUNT)[1]}
    index = PEER_FRAMES[0]
    for radius in TRIMAP_RADII:
        image, trimap = _make_peer_inputs(clip.frames[index], clip.masks[index], radius)
        alpha, ms[str(radius)] = _time_call(partial(pymatting.estimate_alpha_cf, image, trimap), 1)
    ms["foreground"] = _time_call(partial(pymatting.estimate_foreground_ml, image, alpha), 1)[1]
    return ms


def _make_peer_inputs(frame: Tensor, mask: Tensor, radius: int) -> tuple[NDArray, NDArray]:
    """Return the image and the trimap in pymatting's format."""
    phi = ops.signed_distance(mask).numpy()
    image = frame.permute(1, 2, 0).contiguous().numpy() / 255
    return image, np.where(abs(phi) > radius, phi > 0, 0.5)


@torch.inference_mode()
def _compute_alpha(masks: Tensor, frames: Tensor) -> NDArray:
    return ops.matte(masks, frames)[0].numpy()


def _time_call[T](function: Callable[[], T], frame_count: int) -> tuple[T, float]:
    """Return the result of `function` and its milliseconds per frame."""
    start = time.perf_counter()
    return function(), 1000 * (time.perf_counter() - start) / frame_count


def _time_exports(clip: MatteClip) -> str:
    columns = []
    # The first size is a warm-up that imports each export, and is not reported.
    for height, width, count in [(64, 96, 2), *EXPORT_SIZES.values()]:
        resize = partial(F.interpolate, size=(height, width), mode="bilinear")
        frames = resize(clip.frames[:count]).contiguous()
        masks = resize(255 * clip.masks[:count, None].byte())[:, 0] > 127
        with tempfile.TemporaryDirectory() as directory:
            source = open_source(write_video(Path(directory, "clip.mp4"), frames.numpy()))
            volumes, output = Volumes.from_labels(masks), Path(directory, "out")
            calls: dict[str, Callable[[], object]] = {
                "ops.matte": partial(_compute_alpha, masks, frames / 255),
                **{name: partial(write_export, name, volumes, output, source) for name in EXPORTS},
            }
            composite = partial(write_export, "composite", volumes, output, source)
            calls["composite background=white"] = partial(composite, background="white")
            calls["composite background=<video>"] = partial(composite, background=str(source.path))
            calls["composite choke=2 feather=4"] = partial(composite, choke=2, feather=4)
            columns.append({name: _time_call(call, count)[1] for name, call in calls.items()})
    rows = [(f"`{name}`", *(f"{c[name]:.0f}" for c in columns[1:])) for name in columns[0]]
    return format_table(["export", *EXPORT_SIZES], rows)
