"""Error reduction from three simulated clicks, on a seeded sample of low-IoU masks."""

import random
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import find_source, list_mask_files, read_masks, select_clips
from benchmarks.options import Options
from benchmarks.report import format_table
from benchmarks.simulated_clicks import MAX_IOU, Case, choose_next_click, find_cases, match_people
from hvx.config import load_config
from hvx.corrections import commit_edit, read_validated_prompts
from hvx.corrections.mask_corrector import MaskCorrector
from hvx.corrections.revision_builder import Correction
from hvx.errors import HvxError
from hvx.jobs.worker import Worker
from hvx.results.database import IN_MEMORY_PATH, open_connection
from hvx.results.store import STORE_FILENAME, Store
from hvx.results.volumes import Volumes, render_label_images
from hvx.video.loading import open_source

CLICK_COUNT, SEED = 3, 2028
# Cases per preset and set, and the number of those that are propagated.
SAMPLE_SIZE, PROPAGATED_COUNT = 15, 5
# Frames on each side that count toward the neighbors' error, and toward regressions.
NEIGHBOR_RADIUS, PROPAGATION_RADIUS = 8, 10
REGRESSION_IOU_LOSS = 0.02


@dataclass
class Outcome:
    """IoU pairs are (before, after). `losses` has the largest IoU loss of each changed frame."""

    case: Case
    clicked_ious: tuple[float, float]
    neighbor_ious: list[tuple[float, float]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def measure_clicks(options: Options) -> Iterator[str]:
    worker, groups = Worker(options.device), {}
    for preset in ("fast", "balanced"):
        directory = replace(options, preset=preset, results=None).results_directory
        for set_name in ("action", "street"):
            results = {
                clip.name: Volumes(Store(path))
                for clip in select_clips(set_name, options.validation)
                if (path := directory / clip.name / STORE_FILENAME).exists()
            }
            if not results:
                raise HvxError(f"{directory} has no {set_name} clip; use `run preset={preset}`")
            cases = [c for name in results for c in find_cases(results[name], options.data, name)]
            sample = random.Random(SEED).sample(cases, min(SAMPLE_SIZE, len(cases)))
            groups[f"{preset}, {set_name}"] = [
                _evaluate_case(case, results[case.clip], worker, options.data, i < PROPAGATED_COUNT)
                for i, case in enumerate(sample)
            ]
    groups["all"] = [outcome for group in groups.values() for outcome in group]
    yield (
        f"## Corrections\n\n{CLICK_COUNT} simulated clicks on each of {SAMPLE_SIZE} random masks "
        f"with IoU under {MAX_IOU}, per preset and set. Error is 1 − IoU. {PROPAGATED_COUNT} of "
        f"each sample are propagated. A changed frame regresses if any person loses over "
        f"{REGRESSION_IOU_LOSS} IoU."
    )
    header = ["sample", "IoU before", "after", "error removed", f"within {NEIGHBOR_RADIUS} frames"]
    rows = [(name, *_summarize_outcomes(outcomes)) for name, outcomes in groups.items()]
    yield format_table([*header, "regressed frames"], rows)


def _summarize_outcomes(outcomes: list[Outcome]) -> list[object]:
    clicked = [outcome.clicked_ious for outcome in outcomes]
    neighbors = [pair for outcome in outcomes for pair in outcome.neighbor_ious]
    losses = [loss for outcome in outcomes if outcome.neighbor_ious for loss in outcome.losses]
    means = np.mean(clicked, 0).tolist() if clicked else ["", ""]
    regressions = f"{sum(loss > REGRESSION_IOU_LOSS for loss in losses)}/{len(losses)}"
    return [*means, format_error_reduction(clicked), format_error_reduction(neighbors), regressions]


def format_error_reduction(ious: list[tuple[float, float]]) -> str:
    before, after = (1 - np.array(ious).reshape(-1, 2)).sum(0)
    return f"{1 - after / before:.0%}" if before else ""


def _copy_to_memory(store: Store) -> Store:
    with closing(open_connection(str(store.path))) as connection:
        connection.backup(copy := open_connection(IN_MEMORY_PATH))
    return Store(IN_MEMORY_PATH, copy)


def _evaluate_case(
    case: Case, original: Volumes, worker: Worker, root: Path, propagate: bool
) -> Outcome:
    store, source = _copy_to_memory(original.store), open_source(find_source(root, case.clip))
    corrector = worker.create_corrector(
        store, load_config(), lambda start: (frame.pixels for frame in source.read(start))
    )
    files = list_mask_files(root, case.clip)
    _apply_clicks(case, store, corrector, next(read_masks([files[case.frame]])))
    radius = PROPAGATION_RADIUS if propagate else 0
    if propagate and (pending := store.metadata.pending_propagations):
        with closing(corrector.propagate_correction(store, Correction(**pending[0]))) as steps:
            for frame in steps:
                if abs(frame - case.frame) > radius:
                    break

    frames = [n for n in range(original.start, original.stop) if abs(n - case.frame) <= radius]
    corrected, outcome = Volumes(store), Outcome(case, (case.iou, case.iou))
    for frame, truth in zip(frames, read_masks([files[n] for n in frames]), strict=True):
        labels = [render_label_images(volumes, [frame])[0] for volumes in (original, corrected)]
        before, after = (match_people(image, truth) for image in labels)
        if case.truth_id in before:
            ious = before[case.truth_id][1], after[case.truth_id][1]
            if frame == case.frame:
                outcome.clicked_ious = ious
            elif abs(frame - case.frame) <= NEIGHBOR_RADIUS:
                outcome.neighbor_ious.append(ious)
        if propagate and (labels[0] != labels[1]).any():
            losses = [before[truth_id][1] - after[truth_id][1] for truth_id in before]
            outcome.losses.append(max(losses, default=0))
    return outcome


def _apply_clicks(case: Case, store: Store, corrector: MaskCorrector, truth: np.ndarray) -> None:
    """Preview `CLICK_COUNT` clicks and commit them, as the review server does."""
    volumes, person_id = Volumes(store), case.person_id or store.get_next_person_id()
    mask, marks = render_label_images(volumes, [case.frame])[0] == person_id, list[dict[str, Any]]()
    for _ in range(CLICK_COUNT):
        if click := choose_next_click(mask, truth, case.truth_id):
            candidate = [*marks, {"frame": case.frame, "id": person_id, **click}]
            # A click for which the model returns no mask still counts toward `CLICK_COUNT`.
            with suppress(HvxError):
                entries = read_validated_prompts(candidate, store).entries
                mask, marks = corrector.apply_marks(volumes, entries).mask, candidate
    if marks:
        with suppress(HvxError):
            commit_edit(store, read_validated_prompts(marks, store).entries, lambda: corrector)
