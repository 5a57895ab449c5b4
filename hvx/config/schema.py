"""`Config`: the keys of a run, and their validation. The values are in conf/config.yaml."""

import re
from dataclasses import dataclass, field, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NoReturn

from omegaconf import MISSING

from hvx.config.arguments import LIST_KEYS, PATH_KEYS, expand_home
from hvx.config.values import convert_to_builtin
from hvx.errors import HvxError
from hvx.exports import EXPORTS
from hvx.settings.corrections import CorrectionSettings
from hvx.settings.pipeline import Settings


@dataclass
class Config(Settings):
    """`Settings`, plus the keys that do not affect masks: inputs, outputs and exports."""

    preset: str = MISSING
    input: str | None = MISSING
    output: str = MISSING
    device: str = MISSING
    # OmegaConf has no type for "a value or a list". `__post_init__` converts these to lists.
    export: Any = MISSING
    people: Any = MISSING
    hide: str | None = MISSING
    keep: Any = MISSING
    hide_region: str | None = MISSING
    hide_boxes: Any = MISSING
    held_objects: bool | None = MISSING
    crop_size: Any = MISSING
    crop_mask: bool | None = MISSING
    background: str | None = MISSING
    choke: float | None = MISSING
    feather: float | None = MISSING
    source: str | None = MISSING
    overwrite: bool = MISSING
    fps: Any = MISSING  # a number, or a fraction as a string
    start: str | None = MISSING
    end: str | None = MISSING
    prompts: str | None = MISSING
    detections: str | None = MISSING
    revision: int | None = MISSING
    shard: int = MISSING
    shards: int = MISSING
    together: int | None = MISSING
    corrections: CorrectionSettings = MISSING
    # Not a key: the keys that the user set, including those set to their default.
    explicit_keys: list[str] = field(default_factory=list, compare=False)

    def __post_init__(self) -> None:
        # Per-call keys are set with `dataclasses.replace`, which bypasses OmegaConf.
        for key, value in vars(self).items():
            value = convert_to_builtin(key, value)
            is_scalar = key in LIST_KEYS and not isinstance(value, list | None)
            setattr(self, key, [value] if is_scalar else value)
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            self._reject_value("device", "auto, cpu, cuda, cuda:1 or mps")
        if not 0 <= self.shard < self.shards:
            self._reject_value("shard", f"0 <= shard < shards={self.shards}")
        if self.revision is not None and (type(self.revision) is not int or self.revision < 0):
            self._reject_value("revision", "an integer of 0 or more; 0 is before any correction")
        if self.together is not None and self.together < 1:
            self._reject_value("together", "1 or more")
        for key in PATH_KEYS:
            # The Python API also accepts a list of entries as `prompts`.
            if isinstance(path := getattr(self, key), list) and key == "prompts":
                continue
            if not isinstance(path, str | PathLike | None):
                self._reject_value(key, "a string or a path")
            if path == "":
                raise HvxError(f"{key}= is empty; expected a path")
            setattr(self, key, path and expand_home(fspath(path)))
        self._validate_export_options()

    def _validate_export_options(self) -> None:
        for name in self.export or ():
            if str(name) not in EXPORTS:
                raise HvxError(f"export={name} is unknown; choose from {', '.join(EXPORTS)}")
        for key in list_option_keys():
            names = [name for name, export in EXPORTS.items() if key in export.options]
            if getattr(self, key) is not None and not set(names) & set(self.export or ()):
                raise HvxError(f"{key}= has no effect; add export={' or '.join(names)}")
        for key, ids in ("people", self.people), ("keep", self.keep):
            if any(type(value) is not int for value in ids or ()) or (key, ids) == ("people", []):
                raise HvxError(f'{key}={ids} is not a list of ids; write "{key}=[1,3]"')
        if self.hide not in (None, "blur", "pixelate", "fill"):
            raise HvxError(f"hide={self.hide} is unknown; use blur, pixelate or fill")
        if self.hide_region not in (None, "body", "head"):
            self._reject_value("hide_region", "body or head")
        if self.hide_boxes is not None:
            self.hide_boxes = [self.hide_boxes] if _is_box(self.hide_boxes) else self.hide_boxes
            if not isinstance(self.hide_boxes, list) or not all(map(_is_box, self.hide_boxes)):
                self._reject_value("hide_boxes", "[[x0,y0,x1,y1],...] with x0 < x1 and y0 < y1")
        if (sides := self.crop_size) is not None:
            is_valid = all(type(side) is int and side in range(16, 4097, 2) for side in sides)
            if not is_valid or len(sides) not in (1, 2):
                self._reject_value("crop_size", "a side or [height,width], even, from 16 to 4096")
            self.crop_size = [sides[0], sides[-1]]
        for key in ("choke", "feather"):
            if not 0 <= (getattr(self, key) or 0) <= 100:
                self._reject_value(key, "a number of pixels from 0 to 100")
        if self.background:
            # Report an invalid background before tracking starts.
            from hvx.exports.cutout.backgrounds import open_background

            open_background(self.background)

    def _reject_value(self, key: str, expected: str) -> NoReturn:
        raise HvxError(f"{key}={getattr(self, key)} is invalid; expected {expected}")

    @property
    def settings(self) -> Settings:
        """The keys that affect masks."""
        return Settings(**{key.name: getattr(self, key.name) for key in fields(Settings)})

    def get_export_options(self, export: str) -> dict[str, Any]:
        """Return the options that are set for `export`, with absolute paths."""
        options = {}
        for key in EXPORTS[export].options:
            value = getattr(self, key)
            # An alphabetic value such as `blur` is a keyword, even if a directory has that name.
            if key in PATH_KEYS and value and not value.isalpha() and Path(value).exists():
                value = str(Path(value).absolute())
            if value is not None:
                options[key] = value
        return options


def list_option_keys() -> list[str]:
    """Return the keys that only some exports accept."""
    return sorted({key for export in EXPORTS.values() for key in export.options})


def _is_box(value: Any) -> bool:
    is_numeric = isinstance(value, list) and all(type(n) in (int, float) for n in value)
    return is_numeric and len(value) == 4 and value[0] < value[2] and value[1] < value[3]
