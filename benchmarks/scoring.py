"""Score stored results, and print a table for each set."""

import math
from collections.abc import Sequence

import hvx
from benchmarks.accuracy import CONFIDENCE_SETS, SCORERS, ClipResult, score_confidence
from benchmarks.accuracy_report import SPLITS, Report, publish_report
from benchmarks.data import CLIPS, select_clips
from benchmarks.options import Options
from benchmarks.report import describe_environment
from hvx.errors import HvxError
from hvx.results.store import STORE_FILENAME


def score_results(options: Options) -> None:
    directory, results = options.results_directory, []
    for clip in select_clips(options.clips, options.validation or bool(options.publish)):
        if (directory / clip.name / STORE_FILENAME).exists():
            volumes = hvx.load(directory / clip.name, partial=True)
            if volumes.complete:
                results.append(ClipResult(clip, volumes, options.data))
            else:
                print(f"skipped {clip.name}: the result is incomplete")
    if not results:
        raise HvxError(f"results={directory} contains no finished <clip>/{STORE_FILENAME}")
    report = build_report(results)
    print(format_report(report))
    if options.publish:
        command = "`python -m benchmarks run validation=true`, then `score publish=<system>`"
        provenance = f"{command}: {describe_environment(options.device)}"
        publish_report(report, options.publish, provenance, options.out)


def build_report(results: Sequence[ClipResult]) -> Report:
    """Score each clip and each split. The name of a row that lacks clips or frames has a suffix."""
    report: Report = {}
    for set_name, scorer in (SCORERS | {"confidence": score_confidence}).items():
        sets = CONFIDENCE_SETS if set_name == "confidence" else (set_name,)
        if not (set_results := [result for result in results if result.clip.set in sets]):
            continue
        rows = report[set_name] = {}
        for result in set_results:
            suffix = "" if result.is_complete else f" [{result.frames.start}:{result.frames.stop}]"
            rows[result.clip.name + suffix] = scorer([result])
        # The counts of different unlabelled clips have no meaningful aggregate.
        for split, flags in ({} if set_name == "unlabelled" else SPLITS).items():
            selected = [result for result in set_results if result.clip.validation in flags]
            if {result.clip.validation for result in selected} == flags:
                expected = sum(clip.set in sets and clip.validation in flags for clip in CLIPS)
                is_complete = sum(result.is_complete for result in selected) == expected
                rows[split if is_complete else f"{split} (part)"] = scorer(selected)
    return report


def format_report(report: Report) -> str:
    lines = []
    for set_name, rows in report.items():
        header = list(next(iter(rows.values())))
        lines.append(f"\n{set_name.upper():20}" + "".join(f"  {name:>6}" for name in header))
        for row, metrics in rows.items():
            label = f"= {row}" if row.split()[0] in SPLITS else row
            cells = (f"  {_format_value(v):>{max(len(name), 6)}}" for name, v in metrics.items())
            lines.append(f"{label:20}{''.join(cells)}")
    return "\n".join(lines).lstrip()


def _format_value(value: float) -> str:
    return str(value) if isinstance(value, int) else "-" if math.isnan(value) else f"{value:.3f}"
