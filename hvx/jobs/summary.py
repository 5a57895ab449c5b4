"""summary.json, which describes a result to users and scripts that do not open the store."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median_high
from typing import Any

from hvx.jobs.exporting import find_stale_exports
from hvx.jobs.result_directory import SUMMARY
from hvx.results.manifest import OutputManifest
from hvx.results.store import Store
from hvx.results.volumes import Volumes

# Warn if the median untracked count reaches this number, or this fraction of the tracked count.
_WARNING_COUNT, _WARNING_FRACTION = 3, 0.25
# The fraction is noise on one or two detection passes with a single tracked person.
_MIN_FRAMES_FOR_FRACTION = 3


def build_summary(directory: Path, store: Store) -> dict[str, Any]:
    volumes, metadata = Volumes(store), store.metadata
    exports = metadata.exports
    for name in find_stale_exports(directory, store):
        assert exports
        exports[name]["stale"] = True
    return {
        "complete": volumes.complete,
        "damage": metadata.damage,
        "lost_frames": metadata.lost_frames or [],
        "recording_gaps": metadata.recording_gaps,
        "source": volumes.source,
        "fingerprint": volumes.fingerprint,
        "revision": volumes.revision,
        "frames": len(volumes),
        "start": volumes.start,
        "stop": volumes.stop,
        "width": volumes.width,
        "height": volumes.height,
        "fps": volumes.fps,
        "people": [asdict(person) for person in volumes.people],
        "left_out": summarize_untracked(store),
        "shots": volumes.shots,
        "seconds": metadata.seconds,
        "wall_seconds": metadata.wall_seconds,
        "exports": exports,
        "config": metadata.config,
        "runtime": metadata.runtime,
        "versions": metadata.versions,
    }


def update_summary(directory: Path, store: Store) -> None:
    text = json.dumps(build_summary(directory, store), indent=2)
    OutputManifest(directory / SUMMARY).write_text(text + "\n")


def read_summary(directory: Path) -> dict[str, Any] | None:
    """Return None if summary.json is missing, or is not a summary of hvx."""
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        summary = json.loads((directory / SUMMARY).read_bytes())
        if isinstance(summary, dict) and {"fingerprint", "people", "exports"} <= summary.keys():
            return summary
    return None


def summarize_untracked(store: Store) -> dict[str, Any] | None:
    """Return the median counts on the frames with candidates, or None if the run stored none."""
    if (counts := store.get_candidate_counts()) is None:
        return None
    missed = median_high([count for count, _ in counts] or [0])
    tracked = median_high([count for _, count in counts] or [0])
    exceeds_fraction = missed >= _WARNING_FRACTION * tracked
    warning = None
    if missed >= _WARNING_COUNT or (len(counts) >= _MIN_FRAMES_FOR_FRACTION and exceeds_fraction):
        remedy = "add them with python -m hvx.review"
        if (store.metadata.config or {}).get("preset") != "best":
            remedy = f"try preset=best, or {remedy}"
        subject = "1 likely person" if missed == 1 else f"{missed} likely people"
        warning = f"about {subject} had no mask on {len(counts)} of the frames checked; {remedy}"
    return {"frames": len(counts), "people": missed, "tracked": tracked, "warning": warning}
