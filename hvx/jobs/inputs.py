"""Expand `input=` into videos and their result directories, without opening any video."""

import glob
import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

from hvx.errors import HvxError
from hvx.jobs.output_names import Input, assign_names, describe_file, describe_single_input
from hvx.jobs.result_directory import is_result
from hvx.results.store import STORE_FILENAME
from hvx.video.capture import reject_live_source
from hvx.video.loading import VIDEO_SUFFIXES, is_animated, is_image, list_images

# The paths that a search skips, by reason.
type Skipped = defaultdict[str, set[str]]
_HIDDEN, _RESULT, _UNKNOWN_SUFFIX = "hidden", "results of hvx", "no video or image suffix"
_NESTED = "inside an image directory"
_STILL_IMAGE = 'images among videos; to track them as one video, pass "input=<directory>/*.jpg"'
_MAX_LOGGED_PATHS = 20

log = logging.getLogger(__name__)


class Video(NamedTuple):
    """A source and its result directory. If `is_result`, both paths are that of the result."""

    path: str
    result_directory: str
    size: int
    is_result: bool = False


def find_videos(pattern: str, output_directory: Path) -> list[Video]:
    """Return the videos of a path, a glob or a list file, in the same order on every node."""
    reject_live_source(pattern)
    path = Path(pattern)
    skipped: Skipped = defaultdict(set)
    try:
        if path.is_file() and path.suffix.lower() == ".txt":
            inputs = list(_read_list_file(path, skipped))
        elif path.exists():
            inputs = _expand_path(path, "", skipped)
        elif glob.escape(pattern) != pattern:
            inputs = _expand_glob(path, skipped)
        elif pattern.isdecimal():
            raise HvxError(f"{pattern} does not exist; name a camera as in input=/dev/video0")
        else:
            raise HvxError(f"{pattern} does not exist; check the path")
    except OSError as error:
        raise HvxError(f"cannot read {error.filename}: {error.strerror}; check the path") from error
    _log_skipped(skipped)
    if not inputs:
        raise HvxError(f"no videos found in {pattern}; for numbered images, pass their directory")
    names = assign_names([item for item in inputs if item.name], output_directory)
    return [
        Video(item.path, f"{output_directory}{os.sep}{names[item]}", _measure_size(item.path))
        if item.name
        else Video(item.path, item.path, _measure_size(item.path), is_result=True)
        for item in sorted(inputs)
    ]


def _expand_path(path: Path, prefix: str, skipped: Skipped) -> list[Input]:
    if path.name == STORE_FILENAME or is_result(path):
        return [Input(str(path.parent if path.name == STORE_FILENAME else path))]
    if not path.is_dir():
        return [describe_single_input(path)]
    inputs = list(_walk_directory(path, prefix, skipped))
    if inputs == [Input(str(path), prefix, prefix)]:
        return [describe_single_input(path)]
    return _skip_results(inputs, skipped)


def _skip_results(inputs: list[Input], skipped: Skipped) -> list[Input]:
    """Remove the results from `inputs`, unless it contains nothing else."""
    if sources := [item for item in inputs if item.name]:
        skipped[_RESULT].update(item.path for item in inputs if not item.name)
    return sources or inputs


def _select_videos(files: list[Path]) -> list[Path]:
    """Opening every image is slow, so only the first and last of a sequence are probed."""
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    images = sorted(filter(is_image, files))
    if videos or any(map(is_animated, images[:1] + images[-1:])):
        videos += filter(is_animated, images)
    return videos


def _walk_directory(
    directory: Path, name: str, skipped: Skipped, ancestors: tuple[Path, ...] = ()
) -> Iterator[Input]:
    # Corpora often contain symlinks, and a link to an ancestor would recurse forever.
    if (resolved := directory.resolve()) in ancestors:
        return
    if is_result(directory):
        yield Input(str(directory))
        return
    files: list[Path] = []
    subdirectories: list[Path] = []
    for entry in list(os.scandir(directory)):
        # Only root can read lost+found.
        if entry.name.startswith(".") or entry.name == "lost+found":
            skipped[_HIDDEN].add(entry.path)
        else:
            (subdirectories if entry.is_dir() else files).append(Path(entry.path))

    prefix, videos = f"{name}/" if name else "", _select_videos(files)
    inputs = [describe_file(str(video), prefix + video.name) for video in videos]
    for child in subdirectories:
        inputs += _walk_directory(child, prefix + child.name, skipped, (*ancestors, resolved))
    images = set(filter(is_image, files)) - set(videos)
    skipped[_UNKNOWN_SUFFIX].update(map(str, set(files) - set(videos) - images))
    # Images are photographs or thumbnails if their directory tree also contains a video file.
    if len(images) > len(subdirectories) and all(Path(item.path).is_dir() for item in inputs):
        for item in inputs:
            skipped[_NESTED if item.name else _RESULT].add(item.path)
        yield Input(str(directory), name, name)
    else:
        skipped[_STILL_IMAGE].update(map(str, images))
        yield from inputs


def _expand_glob(pattern: Path, skipped: Skipped) -> list[Input]:
    """Names are relative to the deepest existing directory, which may contain glob characters."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    is_in_result = cache(lambda directory: any(map(is_result, (directory, *directory.parents))))
    inputs: set[Input] = set()
    files_by_directory = defaultdict(list)
    # Path.glob would match hidden files.
    for match in glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True):  # noqa: PTH207
        path = root / match
        if ".." in PurePath(match).parts or is_in_result(path.parent):
            continue
        if path.is_dir():
            inputs.update(_walk_directory(path, PurePath(match).as_posix(), skipped))
        else:
            files_by_directory[path.parent].append(path)
    for directory, files in files_by_directory.items():
        videos = _select_videos(files)
        inputs |= {describe_file(str(file), file.relative_to(root).as_posix()) for file in videos}
        name = directory.relative_to(root).as_posix()
        sequence = Input(str(directory), name, name)
        if not videos and set(files) == set(list_images(directory)) and is_image(pattern):
            inputs.add(describe_single_input(directory) if directory == root else sequence)
        elif sequence not in inputs:
            for file in set(files) - set(videos):
                skipped[_STILL_IMAGE if is_image(file) else _UNKNOWN_SUFFIX].add(str(file))
    return _skip_results(list(inputs), skipped)


def _log_skipped(skipped: Skipped) -> None:
    for reason, paths in skipped.items():
        if paths:
            text = ", ".join(sorted(paths)[:_MAX_LOGGED_PATHS])
            suffixes = Counter(Path(p).suffix or "other" for p in sorted(paths)[_MAX_LOGGED_PATHS:])
            text += "".join(f", {n} more ({suffix})" for suffix, n in suffixes.most_common())
            level = logging.INFO if reason in (_HIDDEN, _RESULT) else logging.WARNING
            log.log(level, "skipped %d (%s): %s", len(paths), reason, text)


def _read_list_file(list_path: Path, skipped: Skipped) -> Iterator[Input]:
    """Each line is a path, relative to the list file or else to the working directory."""
    try:
        text = list_path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise HvxError(f"{list_path} is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise HvxError(f"{list_path} is empty; write one video's path on each line")
    seen = set()
    # A batch job's locale may be ASCII, where non-ASCII names need surrogate escapes.
    for line in os.fsdecode(text.encode()).split("\n"):
        # Windows's "Copy as path" adds the quotes.
        line = line.strip().strip('"')
        entry = Path(os.path.expanduser(line))  # noqa: PTH111 (Path.expanduser can raise)
        # Path.exists would raise for a long URL, with the URL in its message.
        path = next(filter(os.path.exists, (list_path.parent / entry, entry)), None)
        if not line or (line.startswith("#") and not path):
            continue
        if not path:
            reject_live_source(line, f" in {list_path}")
            path = list_path.parent / entry
        for item in _expand_path(path, path.resolve().name if path.is_dir() else "", skipped):
            if (resolved := os.path.realpath(item.path)) not in seen:
                seen.add(resolved)
                digest = hashlib.sha256(os.fsencode(entry.as_posix() + item.fallback)).hexdigest()
                yield item._replace(fallback=f"{item.name}-{digest[:8]}") if item.name else item


def _measure_size(path: str) -> int:
    try:
        if Path(path).is_dir():
            return sum(entry.stat().st_size for entry in os.scandir(path) if entry.is_file())
        return Path(path).stat().st_size
    except OSError:
        # The video fails when it is processed, without stopping the others.
        return 0
