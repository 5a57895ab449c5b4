"""The name of each video's result directory under `output=`."""

import os
from collections import defaultdict
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path, PurePath
from typing import NamedTuple

from hvx.errors import HvxError
from hvx.jobs.result_directory import is_result
from hvx.results.store import STORE_FILENAME, Store


class Input(NamedTuple):
    """`fallback` replaces `name` if another input has the same name. A result has neither."""

    path: str
    name: str = ""
    fallback: str = ""


def choose_result_directory(source_path: Path, output_directory: Path) -> Path:
    item = describe_single_input(source_path)
    return output_directory / assign_names([item], output_directory)[item]


def describe_single_input(path: Path) -> Input:
    name = Path(os.path.normpath(path.absolute())).name
    return Input(str(path), name, name) if path.is_dir() else describe_file(str(path), name)


def describe_file(path: str, name: str) -> Input:
    # splitext never returns a stem of only dots, which would name another directory.
    return Input(path, os.path.splitext(name)[0], name)  # noqa: PTH122


def assign_names(inputs: list[Input], output_directory: Path) -> dict[Input, str]:
    """Return unique names that are stable when other inputs are added or removed."""
    groups = defaultdict(list)
    for item in sorted(inputs):
        # Some file systems are case-insensitive.
        groups[item.name.casefold()].append(item)
    parents = {name[:i] for name in groups for i, character in enumerate(name) if character == "/"}
    reserved = parents | {item.fallback.casefold() for item in inputs if item.fallback != item.name}
    names: dict[Input, str] = {}
    has_results = output_directory.is_dir()
    for name, group in groups.items():
        names |= {item: item.fallback for item in group}
        if has_results:
            group = [item for item in group if not is_result(output_directory / item.fallback)]
        if len(groups[name]) == len(group) == 1 and name not in reserved:
            names[group[0]] = group[0].name
        elif group and (owner := _find_owner(group, output_directory)):
            names[owner] = owner.name
    owners: dict[str, Input] = {}
    for item, name in names.items():
        if (owner := owners.setdefault(name, item)) != item:
            directory = output_directory / name
            raise HvxError(f"{owner.path} and {item.path} both map to {directory}; rename one")
    return names


def _find_owner(inputs: list[Input], output_directory: Path) -> Input | None:
    """Of `inputs` with the same name, return the one whose result already has that name."""
    common_part_counts = dict.fromkeys(inputs, 0)
    for item in inputs:
        path = output_directory / item.name / STORE_FILENAME
        with suppress(HvxError), closing(Store(path)) as store:
            # Compare from the last part, so that a moved corpus still matches.
            old, new = PurePath(store.metadata.source or "").parts, Path(item.path).absolute().parts
            common_part_counts[item] = sum(takewhile(bool, map(str.__eq__, old[::-1], new[::-1])))
    owner = max(inputs, key=common_part_counts.__getitem__)
    return owner if common_part_counts[owner] else None
