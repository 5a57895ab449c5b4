"""The accuracy section of results.md. results.json stores every system's scores between runs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from benchmarks.accuracy import Metrics
from benchmarks.data import CLIPS, PRIMARY_METRICS, TUNING, VALIDATION
from benchmarks.report import format_table, write_sections

# Metrics by set name, then by clip name or split name.
type Report = dict[str, dict[str, Metrics]]

# The values of `Clip.validation` that each split includes.
SPLITS = {"tuning": {False}, "validation": {True}, "both": {False, True}}

_FILENAME = "results.json"
_PUBLISHED_METRICS = {
    "action": ("J&F", "F", "found", "people"),
    "close-ups": ("J", "lowest J", "ids"),
    "street": ("sMOTSA", "HOTA", "recall", "precision"),
    "cuts": ("id retention", "reappearances", "id merge rate", "matched ids"),
    "union": ("F", "precision", "recall"),
    "empty": ("ids",),
    "confidence": ("AUROC", "false positives", "masks"),
}
_PERSON_COUNTS = {"bedroom": "2", "torso": "1", "dark-crowd": "about 40", "one-by-one": "6"}


class Record(TypedDict):
    """One system's published scores, and the command and environment that produced them."""

    provenance: str
    sets: Report


def load_records(directory: Path) -> dict[str, Record]:
    path = directory / _FILENAME
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def publish_report(report: Report, system: str, provenance: str, directory: Path) -> None:
    """Replace the scores of `system` in results.json, and rewrite the accuracy section."""
    rounded = {
        set_name: {
            row: {name: round(value, 4) for name, value in metrics.items() if not math.isnan(value)}
            for row, metrics in rows.items()
        }
        for set_name, rows in report.items()
    }
    records = load_records(directory) | {system: Record(provenance=provenance, sets=rounded)}
    systems_by_provenance = defaultdict(list)
    for name, record in records.items():
        systems_by_provenance[record["provenance"]].append(name)
    lines = [f"- {', '.join(names)}: {text}." for text, names in systems_by_provenance.items()]
    reports = {name: record["sets"] for name, record in records.items()}
    write_sections(directory, _format_section(reports), "\n".join(lines))
    text = json.dumps(records, indent=1, ensure_ascii=False)
    (directory / _FILENAME).write_text(text + "\n", "utf-8")


def _format_section(reports: dict[str, Report]) -> Iterator[str]:
    """Rows of an incomplete split or clip have a suffix in their name, so they never appear."""

    def get_score(system: str, set_name: str, row: str, metric: str) -> float | str:
        return reports.get(system, {}).get(set_name, {}).get(row, {}).get(metric, "–")

    yield "## Accuracy"
    for set_name, metrics in _PUBLISHED_METRICS.items():
        if rows := [
            (system, split, *(get_score(system, set_name, split, metric) for metric in metrics))
            for system, report in reports.items()
            for split in SPLITS
            if split in report.get(set_name, {})
        ]:
            yield format_table([set_name, "clips", *metrics], rows)
    paper_clips = {"action": TUNING["action"], "union": TUNING["union"] + VALIDATION["union"]}
    scores = [get_score("paper", s, clip, "F") for s in paper_clips for clip in paper_clips[s]]
    if "–" not in scores:
        yield (
            f"`paper` has F = {fmean(map(float, scores)):.3f} over the action tuning clips and "
            "the union set. Its target is 0.74."
        )
    if systems := [system for system, report in reports.items() if "unlabelled" in report]:
        yield "Id counts on the unlabelled clips, against model-labelled person counts:"
        yield format_table(
            ["clip", "people", *systems],
            [
                (
                    name,
                    _PERSON_COUNTS[name.partition("-from-")[0]],
                    *(get_score(system, "unlabelled", name, "ids") for system in systems),
                )
                for name in TUNING["unlabelled"]
            ],
        )
    yield format_table(
        ["clip", "metric", *reports],
        [
            (
                clip.title,
                metric,
                *(get_score(system, clip.set, clip.name, metric) for system in reports),
            )
            for clip in CLIPS
            if (metric := PRIMARY_METRICS.get(clip.set))
        ],
    )
