"""Face leaks, coverage and speed of `export=hide`, beside deface."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

import hvx
from benchmarks.cold import time_command
from benchmarks.data import find_source, list_mask_files, read_masks, select_clips
from benchmarks.deface_peer import DefacePeer, draw_coverage
from benchmarks.options import Options
from benchmarks.report import format_table
from hvx.boxes import compute_ious, find_mask_box
from hvx.exports.redaction import create_mask_generator
from hvx.metrics import VOID
from hvx.results.volumes import Volumes, render_label_images
from hvx.video.loading import open_source

_LABEL_SCORE, _MIN_FACE_COVERAGE, _LARGE_FACE_PIXELS = 0.5, 0.8, 24
# A pixel is covered at full opacity, and painted from a tenth of it.
_COVERED_ALPHA, _PAINTED_ALPHA = 255, 26
# Each column's numerator and denominator.
_RATIOS = {
    "faces leaked": ("leaks", "faces"),
    "heads under half covered": ("missed_heads", "heads"),
    "person pixels covered": ("covered", "people"),
    "other pixels painted": ("painted", "background"),
    "kept pixels painted": ("kept_painted", "kept"),
}


def measure_coverage(options: Options) -> Iterator[str]:
    peer, totals = DefacePeer(options.cache), dict[tuple[str, str, str], Counter[str]]()
    for clip in select_clips(options.clips or "street,action", options.validation):
        directory, source = (
            options.results_directory / clip.name,
            find_source(options.data, clip.name),
        )
        volumes = hvx.extract(directory, export="hide", device=options.device)
        truth = np.stack(list(read_masks(list_mask_files(options.data, clip.name))))
        faces = peer.detect_faces(source)
        alphas = (draw_coverage(rows, truth.shape[1:]) * 255 for rows in faces)
        runs = [(("deface", "nobody"), count_coverage(alphas, truth, faces, 0))]
        for label, keep in [(0, []), *choose_kept_people(volumes, truth)]:
            for region in ("body", "head"):
                masks = create_mask_generator(volumes, open_source(source), keep, None, region)
                counts = count_coverage((mask.alpha for mask in masks), truth, faces, label)
                runs.append(((f"`{region}`", "one" if label else "nobody"), counts))
        for key, counts in runs:
            totals.setdefault((clip.set, *key), Counter()).update(counts)
    yield (
        f"## Hiding\n\n`export=hide` on `{options.preset}` results, with nobody kept and with each "
        "of a clip's three largest people. *Repeated* counts leaks of faces from 24 px tall that "
        "follow a leak on the previous frame. The action set's spectators count as other pixels."
    )
    rows = [
        (*key, n["repeated"], *(f"{n[a] / n[b]:.2%}" if n[b] else "–" for a, b in _RATIOS.values()))
        for key, n in totals.items()
    ]
    yield format_table(["set", "system", "kept", "repeated", *_RATIOS], rows)


def choose_kept_people(volumes: Volumes, truth: NDArray) -> Iterator[tuple[int, list[int]]]:
    """Yield the three largest true labels, each with the ids that lie mostly on it."""
    overlaps = np.zeros((max(volumes.ids, default=0) + 1, 256), int)
    for frame, labels in enumerate(truth, volumes.start):
        pairs = 256 * render_label_images(volumes, [frame])[0] + labels
        overlaps += np.bincount(pairs.ravel(), minlength=overlaps.size).reshape(-1, 256)
    areas = overlaps.sum(0)[:VOID] * (np.arange(VOID) > 0)
    for label in np.argsort(-areas)[:3].tolist():
        if areas[label] and (ids := [n for n in volumes.ids if overlaps[n].argmax() == label]):
            yield label, ids


def count_coverage(
    alphas: Iterable[NDArray], truth: NDArray, faces: Sequence[NDArray], kept_label: int
) -> Counter[str]:
    counts, previous_leaks = Counter[str](), np.zeros((0, 4))
    for alpha, labels, rows in zip(alphas, truth, faces, strict=True):
        is_covered, is_painted = alpha >= _COVERED_ALPHA, alpha >= _PAINTED_ALPHA
        is_kept = (labels == kept_label) & (kept_label > 0)
        is_hidden = (labels > 0) & (labels != VOID) & ~is_kept
        counts.update(people=is_hidden.sum(), covered=is_covered[is_hidden].sum())
        counts.update(background=(labels == 0).sum(), painted=is_painted[labels == 0].sum())
        counts.update(kept=is_kept.sum(), kept_painted=is_painted[is_kept].sum())
        for label in set(np.unique(labels).tolist()) - {0, VOID, kept_label}:
            # The head is the top eighth of the person's mask.
            left, top, right, bottom = find_mask_box(mask := labels == label) or (0,) * 4
            head = np.s_[top : top + max((bottom - top) // 8, 1), left:right]
            counts.update(heads=1, missed_heads=int(is_covered[head][mask[head]].mean() < 0.5))
        leaks = []
        for box in rows[rows[:, 4] >= _LABEL_SCORE, :4]:
            left, top, right, bottom = box.round().clip(0).astype(int).tolist()
            face = np.s_[top:bottom, left:right]
            if is_kept[face].size and is_kept[face].mean() < 0.5:
                is_leak = is_covered[face].mean() < _MIN_FACE_COVERAGE
                counts.update(faces=1, leaks=int(is_leak))
                leaks += [box] * bool(is_leak and bottom - top >= _LARGE_FACE_PIXELS)
        large_leaks = np.reshape(leaks, (-1, 4))
        counts.update(repeated=int((compute_ious(large_leaks, previous_leaks) > 0.3).any(1).sum()))
        previous_leaks = large_leaks
    return counts


def measure_speed(options: Options) -> Iterator[str]:
    peer, rows = DefacePeer(options.cache), []
    images = [
        f.pixels.permute(1, 2, 0).numpy()
        for f in open_source(find_source(options.data, "parkour")).read()
    ]
    for width, height in (854, 480), (1920, 1080):
        with tempfile.TemporaryDirectory() as directory:
            with av.open(path := Path(directory, "clip.mp4"), "w") as container:
                stream = container.add_stream("libx264", 25, {"preset": "veryfast"})
                stream.width, stream.height = width, height
                for image in images:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                container.mux(stream.encode())
            hvx.extract(path, options.preset, output=directory, device=options.device)
            # Prepare the face detector on a copy, which leaves the result without detections.
            hvx.extract(shutil.copytree(path.with_suffix(""), f"{directory}/copy"), export="hide")
            result, keys = path.with_suffix(""), ("hide=blur", "keep=1")
            first, later = (time_command(result, "export=hide", key)[0] for key in keys)
            deface = peer.time_command(path)
        ratios = (f"{deface / seconds:.1f}×" for seconds in (first, later))
        rows.append((f"{height}p", *(f"{s:.1f}" for s in (deface, first, later)), *ratios))
    yield (
        "## Hiding speed\n\nSeconds for each whole command on parkour's 100 frames. hvx starts "
        "from a finished result; its first export detects faces and people, and a later one keeps "
        "a person."
    )
    yield format_table(["size", "deface", "first", "later", "first speedup", "later speedup"], rows)
