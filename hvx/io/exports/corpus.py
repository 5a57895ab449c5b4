"""One annotation file for many results."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from hvx.errors import HvxError
from hvx.exports.annotations import coco, ytvis
from hvx.jobs.migration import open_corpus_manifest
from hvx.results.volumes import Volumes

CORPUS_EXPORTS = {"coco": coco.write_dataset, "ytvis": ytvis.write_dataset}


def write_corpus(name: str, results: Iterable[tuple[str, Volumes]], path: Path) -> None:
    """Write `coco` or `ytvis` for (video name, result) pairs, with ids unique across them."""
    if name not in CORPUS_EXPORTS:
        raise HvxError(f"{name} is not a corpus export; choose from {', '.join(CORPUS_EXPORTS)}")
    if name == "ytvis":
        results = ((_add_unique_prefix(video, path.parent), volumes) for video, volumes in results)
    with open_corpus_manifest(path).replace_files() as staging_directory:
        CORPUS_EXPORTS[name](results, staging_directory / path.name, "{name}/frames/{file}")


def _add_unique_prefix(name: str, root: Path) -> str:
    """Return a path from `root` to the directory `name` with a unique first component.

    YouTube-VIS readers identify a video by that component, so `day1/a` and `day1/b` would collide.
    The prefix is an empty hidden directory, since not every file system supports links.
    """
    if "/" not in name:
        return name
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
    prefix = f".{name.replace('/', '-')[-50:]}-{digest}"
    (root / prefix).mkdir(exist_ok=True)
    return f"{prefix}/../{name}"
