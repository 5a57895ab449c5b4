"""Read the state of every video in a corpus from its result directory, also during a run."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from hvx.errors import HvxError
from hvx.jobs import result_directory as files
from hvx.jobs.migration import open_corpus_manifest
from hvx.jobs.summary import read_summary
from hvx.results.manifest import BACKUP_DIRECTORY_PREFIX
from hvx.results.store import STORE_FILENAME, Store

INDEX_FILENAME = "index.csv"
_IGNORED_NAME = re.compile(rf"\.|({files.REPLACED_PREFIX}|{BACKUP_DIRECTORY_PREFIX})-\d+$")


@dataclass
class IndexRow:
    """`duration` is the video's length and `wall_seconds` the processing time, in seconds."""

    name: str
    source: str
    state: str = "pending"
    cause: str = ""
    frames: int = 0
    people: int = 0
    width: int = 0
    height: int = 0
    duration: float = 0
    wall_seconds: float = 0


def scan_corpus(output_directory: Path, input_pattern: str | None) -> list[IndexRow]:
    """Return a row for each input video, or without `input_pattern` for each started result."""
    if input_pattern:
        # This imports av, which scanning directories does not need.
        from hvx.jobs.inputs import find_videos

        videos = find_videos(input_pattern, output_directory)
        sources = {Path(video.result_directory): video.path for video in videos}
    else:
        sources = dict.fromkeys(_find_started_results(output_directory), "")
    return [_read_row(path, output_directory, source) for path, source in sorted(sources.items())]


def write_index(rows: list[IndexRow], output_directory: Path) -> Path:
    path = output_directory / INDEX_FILENAME
    with (
        open_corpus_manifest(path).replace_files() as staging,
        # With the byte-order mark, Excel reads names as UTF-8.
        (staging / path.name).open("w", -1, "utf-8-sig", "backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(IndexRow))
        writer.writerows(map(_escape_formula, astuple(row)) for row in rows)
    return path


def _escape_formula(cell: object) -> object:
    """A spreadsheet would evaluate a name that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _find_started_results(output_directory: Path) -> Iterator[Path]:
    for parent, children, filenames in os.walk(output_directory):
        exports = set()
        if {files.LOCK, STORE_FILENAME, files.FAILURE} & set(filenames):
            yield Path(parent)
            exports = {path.name for path in files.list_derived_paths(Path(parent))}
        children[:] = [name for name in set(children) - exports if not _IGNORED_NAME.match(name)]


def _read_row(directory: Path, output_directory: Path, source: str) -> IndexRow:
    row = IndexRow(Path(os.path.relpath(directory, output_directory)).as_posix(), source)
    try:
        has_store = files.is_result(directory)
        if source and has_store and _has_different_source(directory, Path(source)):
            row.cause = f"{directory} was made from a different source; choose another output="
        elif has_store and (summary := read_summary(directory)):
            row.source = source or summary["source"]
            row.state, row.cause = "done", summary["damage"] or ""
            row.frames, row.people = summary["frames"], len(summary["people"])
            row.width, row.height = summary["width"], summary["height"]
            row.duration = round(row.frames / summary["fps"], 3)
            row.wall_seconds = round(summary["wall_seconds"], 3)
        elif has_store:
            with closing(Store(directory / STORE_FILENAME)) as store:
                row.source = source or store.metadata.source or ""
                row.frames = store.stop - store.header.start
        row.cause = files.read_failure(directory) or row.cause
    except (HvxError, OSError, ValueError, KeyError) as error:
        row.cause = f"cannot read the result: {error}"
    if row.cause:
        row.state = "failed"
    return row


def _has_different_source(directory: Path, source: Path) -> bool:
    from hvx.jobs.source import is_source

    with closing(Store(directory / STORE_FILENAME)) as store:
        return source != directory and not is_source(store, source)
