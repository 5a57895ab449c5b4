"""Find the results under a directory."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from hvx.errors import HvxError
from hvx.jobs.result_directory import is_result
from hvx.results.volumes import Volumes

type Root = str | PathLike[str] | Volumes


class DatasetResult(NamedTuple):
    """A finished result, the current path of its source, and the ids selected as targets."""

    directory: Path
    volumes: Volumes
    source: Path
    ids: frozenset[int]


def find_results(roots: Iterable[Root]) -> Iterator[Path]:
    """Yield each result directory once, in a deterministic order. Symlinks are followed."""
    visited: set[Path] = set()

    def walk_directory(directory: Path) -> Iterator[Path]:
        if directory.resolve() in visited:
            return
        visited.add(directory.resolve())
        if is_result(directory):
            yield directory
            return
        for child in sorted(directory.iterdir()):
            if child.is_dir() and not child.name.startswith(".") and child.name != "lost+found":
                yield from walk_directory(child)

    for root in sorted(map(_get_directory, roots)):
        if not root.is_dir():
            raise HvxError(f"root={root} is not a directory; pass the output= of the runs")
        yield from walk_directory(root)


def _get_directory(root: Root) -> Path:
    path = root.folder if isinstance(root, Volumes) else root
    if path is None:
        raise HvxError("an in-memory result has no source file; extract it with output=")
    return Path(path).expanduser().absolute()
