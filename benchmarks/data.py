"""The benchmark's clips, and the paths of their sources and ground truth under a data root."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hvx.errors import HvxError
from hvx.video.loading import open_source

if TYPE_CHECKING:
    from torch import Tensor

TUNING = {
    "action": ("parkour", "breakdance", "bmx-trees", "schoolgirls", "cavignal"),
    "union": ("hall", "humanbody"),
    "empty": ("blackswan",),
    "close-ups": ("close-1", "close-2", "close-3", "close-4", "close-5"),
    "street": ("mots-05",),
    "cuts": ("cuts-05",),
    "unlabelled": (
        *("bedroom", "bedroom-from-1.5", "bedroom-from-3", "bedroom-from-4.5"),
        *("torso", "dark-crowd", "one-by-one"),
    ),
}
# For reporting only, never for tuning.
VALIDATION = {
    "action": ("rollerblade", "dance-jump"),
    "union": ("caviar1",),
    "close-ups": ("close-6", "close-7"),
    "street": ("mots-09",),
    "cuts": ("cuts-09",),
}
# The metric that summarizes each set.
PRIMARY_METRICS = {"action": "J&F", "close-ups": "J", "street": "sMOTSA", "union": "F"}
# Derived clips: shuffled shots of a source clip, and (source clip, start, end) in seconds.
SHUFFLED_SOURCES = {"cuts-05": "mots-05", "cuts-09": "mots-09"}
EXCERPTS = {f"bedroom-from-{start:g}": ("bedroom", start, start + 2) for start in (1.5, 3, 4.5)}
SHOT_COUNT, SHOT_FRAMES = 6, 25


@dataclass(frozen=True)
class Clip:
    name: str
    set: str
    validation: bool

    @property
    def title(self) -> str:
        return f"{self.name} (validation)" if self.validation else self.name


CLIPS = [
    Clip(name, set_name, sets is VALIDATION)
    for set_name in TUNING
    for sets in (TUNING, VALIDATION)
    for name in sets.get(set_name, ())
]


def select_clips(names: str | None, validation: bool) -> list[Clip]:
    """Return the clips that match the comma-separated clip or set `names`. None matches all."""
    clips = [clip for clip in CLIPS if validation or not clip.validation]
    if names is None:
        return clips
    requested = set(names.split(","))
    if unknown := requested - {name for clip in clips for name in (clip.name, clip.set)}:
        raise HvxError(
            f"clips={min(unknown)} is unknown, or needs validation=true; "
            f"valid sets: {', '.join(TUNING)}"
        )
    return [clip for clip in clips if requested & {clip.name, clip.set}]


def shuffle_shots(count: int, seed: int = 0) -> list[int]:
    """Return the frame numbers of `SHOT_COUNT` shots, ordered so that no two are consecutive.

    Each shot comes from a different segment of the source's `count` frames.
    """
    rng, segment_length = np.random.default_rng(seed), count // SHOT_COUNT
    starts = segment_length * np.arange(SHOT_COUNT) + rng.integers(
        segment_length - SHOT_FRAMES + 1, size=SHOT_COUNT
    )
    while (abs(np.diff(order := rng.permutation(SHOT_COUNT))) == 1).any():
        pass
    return (starts[order, None] + np.arange(SHOT_FRAMES)).ravel().tolist()


def find_source(root: Path | str, name: str) -> Path:
    for path in (Path(root, "frames", name), Path(root, "videos", f"{name}.mp4")):
        if path.exists():
            return path
    raise HvxError(f"{root} has neither frames/{name}/ nor videos/{name}.mp4")


def read_frame_rate(root: Path | str, name: str) -> float:
    return open_source(find_source(root, name)).fps


def list_mask_files(root: Path | str, name: str) -> list[Path]:
    """Return the ground-truth label file of each frame."""
    if name in SHUFFLED_SOURCES:
        files = list_mask_files(root, SHUFFLED_SOURCES[name])
        return [files[frame] for frame in shuffle_shots(len(files))]
    if not (files := sorted(Path(root, "masks", name).glob("*.png"))):
        raise HvxError(f"{root} has no masks/{name}/*.png")
    return files


def read_masks(files: list[Path]) -> Iterator[NDArray[np.uint8]]:
    return (np.asarray(Image.open(path)) for path in files)


def load_sequence(
    root: Path | str, name: str, stop: int | None = None
) -> tuple["Tensor", "Tensor"]:
    """Return uint8 frames (T, 3, H, W) and uint8 truth (T, H, W), up to frame `stop`."""
    # Imported here, because the `score` task does not need torch.
    import torch

    source, masks = open_source(find_source(root, name)), list_mask_files(root, name)[:stop]
    frames = torch.stack([frame.pixels for frame in source.read(0, stop)]).contiguous()
    if len(frames) != len(masks):
        raise HvxError(f"{name} has {len(frames)} frames but {len(masks)} masks")
    return frames, torch.from_numpy(np.stack(list(read_masks(masks))))
