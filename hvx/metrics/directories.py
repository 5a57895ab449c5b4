"""Score a result, or any tool's label images, against directories of ground-truth labels."""

import math
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from hvx.errors import HvxError
from hvx.metrics import compare, score_regions, score_tracks
from hvx.results.store import STORE_FILENAME, Store
from hvx.results.volumes import Volumes, render_label_images
from hvx.video.mask_images import LabelDirectory

type Json = dict[str, Any]


def score_directories(pred: Path, truth: Path, union: bool = False, partial: bool = False) -> Json:
    """Score one sequence, or each subdirectory of `truth` against the same name in `pred`."""
    for directory in (pred, truth):
        if not directory.is_dir():
            raise HvxError(f"{directory} is not a directory; check the path")
    names = sorted(path.name for path in truth.glob("[!.]*") if path.is_dir())
    if not names or any(truth.glob("[!.]*.[pP][nN][gG]")):
        return _score_sequence(pred, LabelDirectory(truth), union, partial)
    if (pred / STORE_FILENAME).exists():
        raise HvxError(f"truth={truth} has several sequences; pass the one for pred={pred}")
    sequences = {n: score_directories(pred / n, truth / n, union, partial) for n in names}
    # A sequence with empty ground truth has no scores to average.
    scored = [scores for scores in sequences.values() if scores["people"]]
    columns = {key: [scores[key] for scores in scored] for key in (scored or [{}])[0]}
    means = {key: fmean(values) for key, values in columns.items() if isinstance(values[0], float)}
    return means | {"switches": sum(columns.get("switches", [])), "sequences": sequences}


def _score_sequence(pred: Path, truth: LabelDirectory, union: bool, partial: bool) -> Json:
    if (pred / STORE_FILENAME).exists():
        volumes = Volumes(Store(pred / STORE_FILENAME))
        numbers = _align_frames(set(range(volumes.start, volumes.stop)), truth, pred, partial)
        dtype = np.min_scalar_type(max(volumes.ids, default=0)).type
        predicted: Any = (render_label_images(volumes, [n], dtype)[0] for n in numbers)
    else:
        images = LabelDirectory(pred)
        numbers = _align_frames(set(images.frame_numbers), truth, pred, partial)
        predicted = (images[n] for n in numbers)
    frames = compare(predicted, (truth[n] for n in numbers.values()), union, truth.void_id)
    regions = score_regions(frames)
    people = [
        {"id": person_id, "match": s.match, "j": s.j.mean(), "f": s.f.mean(), "found": s.found}
        for person_id, s in regions.people.items()
    ]
    scores = {"frames": len(frames), **vars(regions), **asdict(score_tracks(frames))}
    del scores["people"]
    # JSON has no NaN.
    return {k: None if math.isnan(v) else v for k, v in scores.items()} | {"people": people}


def _align_frames(
    frames: set[int], truth: LabelDirectory, pred: Path, partial: bool
) -> dict[int, int]:
    """Map the predicted frame numbers in `frames` to the numbers of their ground-truth files."""
    labelled = truth.frame_numbers
    if labelled == list(range(1, len(frames) + 1)) and frames == set(range(len(labelled))):
        return dict(enumerate(labelled))  # the files are numbered from 1
    missing = [number for number in labelled if number not in frames]
    if len(missing) == len(labelled) or (missing and not partial):
        raise HvxError(
            f"{pred} lacks {len(missing)} of the {len(labelled)} labelled frames, "
            f"from {missing[0]}; number the truth files from 0, or score the rest with partial=true"
        )
    return {number: number for number in labelled if number in frames}
