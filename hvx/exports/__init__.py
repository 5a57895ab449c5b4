"""The registry of export formats.

To add an export:

1. Write `write_<name>(volumes, directory, video, **options)` in this package. `directory` is empty,
   and its files are moved into the result when the function returns.
2. Register it in `EXPORTS`, and add its options to `Config` and to conf/config.yaml.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvx.errors import HvxError, get_first_line
from hvx.results.manifest import OutputManifest

if TYPE_CHECKING:
    from hvx.results.volumes import Volumes
    from hvx.video.source import VideoSource


@dataclass(frozen=True)
class Export:
    """An export format.

    Attributes:
        path: the main output file or directory. The writer may create others next to or inside it.
        writer: `module:function`, relative to `hvx`. It is imported on first use.
        needs_source: whether the writer reads `video`, which may otherwise be None.
        options: the `Config` keys that are passed as keyword arguments, unless they are None.
    """

    path: str
    writer: str
    needs_source: bool = False
    options: tuple[str, ...] = ()


_EDGE_KEYS = ("choke", "feather")
EXPORTS = {
    "overlay": Export("overlay.mp4", "exports.overlay:write_overlay", needs_source=True),
    "davis": Export("davis", "exports.annotations.davis:write_davis"),
    "mots": Export("mots.txt", "exports.annotations.mot:write_mots"),
    "mot": Export("mot.txt", "exports.annotations.mot:write_mot"),
    "coco": Export("coco.json", "exports.annotations.coco:write_coco"),
    "coco_train": Export("coco_train.json", "exports.annotations.coco:write_coco_train"),
    "ytvis": Export("ytvis.json", "exports.annotations.ytvis:write_ytvis"),
    "frames": Export("frames", "exports.frames:write_frames", needs_source=True),
    "cvat": Export("cvat.xml", "exports.annotations.cvat:write_cvat"),
    "cvat_masks": Export("cvat_masks.xml", "exports.annotations.cvat:write_cvat_masks"),
    "alpha": Export("alpha", "exports.cutout.alpha:write_alpha", True, _EDGE_KEYS),
    "alpha_each": Export("alpha_each", "exports.cutout.alpha:write_alpha_each", True, _EDGE_KEYS),
    "alpha_webm": Export("alpha.webm", "exports.cutout.alpha:write_alpha_webm", True, _EDGE_KEYS),
    "alpha_png": Export("alpha_png", "exports.cutout.alpha:write_alpha_png", True, _EDGE_KEYS),
    "matte": Export("matte.mp4", "exports.cutout.matte:write_matte", True, _EDGE_KEYS),
    "composite": Export(
        "composite.mp4",
        "exports.cutout.composite:write_composite",
        True,
        ("background", *_EDGE_KEYS),
    ),
    "crops": Export("crops", "exports.crops:write_crops", True, ("crop_size", "crop_mask")),
    "hide": Export(
        "hide.mp4",
        "exports.redaction:write_hide",
        True,
        ("hide", "keep", "hide_region", "hide_boxes", "held_objects"),
    ),
    "tracks": Export("tracks.csv", "exports.tracks:write_tracks"),
    "people": Export("people.jpg", "exports.people:write_people", needs_source=True),
    "volume": Export("volume.glb", "exports.volume:write_volume"),
    "review": Export("review.html", "review.export:write_review", needs_source=True),
}


def write_export(
    name: str,
    volumes: Volumes,
    directory: Path,
    video: VideoSource | None = None,
    recipe: Any = None,
    **options: Any,
) -> Path:
    """Write or replace the export `name` in `directory`, and return its path.

    `recipe` is recorded in the output manifest, and `options` are passed to the writer.
    """
    if name not in EXPORTS:
        raise HvxError(f"unknown export {name!r}; choose from {', '.join(EXPORTS)}")
    export = EXPORTS[name]
    if export.needs_source and video is None:
        raise HvxError(f"export={name} needs the source video; set source= to its path")
    path, write_files = directory / export.path, pkgutil.resolve_name(f"hvx.{export.writer}")
    with OutputManifest(path).replace_files(recipe) as staging_directory, _translate_codec_errors():
        write_files(volumes, staging_directory, video, **options)
    return path


@contextmanager
def _translate_codec_errors() -> Iterator[None]:
    """A codec reports a failed allocation as an invalid argument, or as another unrelated error."""
    try:
        yield
    except Exception as error:
        # Compare the module name, so that exports that read no video do not import av.
        if type(error).__module__ != "av.error" or isinstance(error, OSError | MemoryError):
            raise
        cause = get_first_line(error).partition(":")[0]
        raise HvxError(
            f"the video codec failed ({cause}), possibly from insufficient memory; "
            "free memory, then run the same command again"
        ) from error
