"""Parse and validate a corrections file. docs/corrections.md describes its format."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from hvx.errors import HvxError
from hvx.video.mask_images import read_drawn_mask

MAX_PERSON_ID = 65535  # the maximum of a 16-bit label image
MAX_POINTS = 256
MAX_RADIUS_PIXELS = 1024
STROKE_KEYS = ("brush", "eraser")
MARK_KEYS = ("points", "not_points", "box", "mask", *STROKE_KEYS)
# Entry kind -> (required keys, optional keys).
ENTRY_KEYS = {
    "result": ({"result"}, set()),
    "undo": ({"undo"}, set()),
    "merge": ({"merge"}, set()),
    "split": ({"split", "frame", "new_id"}, set()),
    "drop": ({"drop"}, set()),
    "id": ({"id", "frame"}, {*MARK_KEYS, "radius"}),
}


@dataclass(frozen=True)
class CorrectionEntry:
    """A parsed correction.

    Attributes:
        location: its file and entry number, for error messages.
        kind: a key of `ENTRY_KEYS`.
        values: normalized, with a mask's hash instead of its path, so that entries are comparable.
    """

    location: str
    kind: str
    values: dict[str, Any]
    mask_file: Path | None = None

    def read_mask(self) -> NDArray[np.bool_] | None:
        """Read the drawn mask. It is not cached, because a file may refer to thousands."""
        return read_drawn_mask(self.mask_file, self.values["id"]) if self.mask_file else None


@dataclass(frozen=True)
class Prompts:
    entries: list[CorrectionEntry]

    def validate_entries(self, fingerprint: str, width: int, height: int, frames: range) -> None:
        """Raise `HvxError` unless every entry is valid for the result with these properties."""
        for entry in self.entries:
            with prefix_errors(entry.location):
                _validate_entry(entry, fingerprint, width, height, frames)

    def get_pending_entries(self, applied: list[dict[str, Any]]) -> list[CorrectionEntry]:
        """Return the entries that are not in `applied`. A repeated entry is applied each time."""
        applied_counts = Counter(json.dumps(values, sort_keys=True) for values in applied)
        pending = []
        for entry in self.entries:
            applied_counts[key := json.dumps(entry.values, sort_keys=True)] -= 1
            if applied_counts[key] < 0 and entry.kind not in ("result", "undo"):
                pending.append(entry)
        return pending


def read_prompts(source: str | os.PathLike[str] | list[dict[str, Any]]) -> Prompts:
    """Parse a JSON file of corrections, or a list of the same entries."""
    name, directory, content = "prompts", Path(), source
    if isinstance(source, str | os.PathLike):
        name, directory, content = str(source), Path(source).parent, _load_json(Path(source))
    if not isinstance(items := [content] if isinstance(content, dict) else content, list):
        raise HvxError(f"{name} is not a list of corrections; write [{{...}}, {{...}}]")
    entries = []
    for number, item in enumerate(items, 1):
        with prefix_errors(location := f"{name}, entry {number}"):
            entries.append(_parse_entry(item, location, directory))
    return Prompts(entries)


def get_marked_frames(applied: Iterable[dict[str, Any]]) -> defaultdict[int, list[int]]:
    """Return the frames with marks by current person id, following merges, splits and drops."""
    marked: defaultdict[int, list[int]] = defaultdict(list)
    for entry in applied:
        match entry:
            case {"id": person, "frame": frame} if frame not in marked[person]:
                marked[person].append(frame)
            case {"merge": [kept, *others]}:
                marked[kept] += [n for other in set(others) - {kept} for n in marked.pop(other, [])]
            case {"split": person, "frame": frame, "new_id": new_id}:
                frames = marked.pop(person, [])
                marked[person] = [n for n in frames if n < frame]
                marked[new_id] += [n for n in frames if n >= frame]
            case {"drop": person}:
                marked.pop(person, None)
    return marked


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except HvxError as error:
        raise HvxError(f"{location}: {error}") from error


def _load_json(path: Path) -> Any:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            raise ValueError(f"an entry has a duplicate key: {[key for key, _ in pairs]}")
        return values

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=reject_duplicate_keys)
    except OSError as error:
        raise HvxError(f"cannot read {path}: {error.strerror}; check prompts=") from error
    except (ValueError, RecursionError) as error:
        raise HvxError(f"{path} is not valid JSON: {error}; fix the file") from error


def _parse_entry(item: Any, location: str, directory: Path) -> CorrectionEntry:
    if not isinstance(item, dict):
        raise HvxError(f'{item!r:.40} is not an entry; expected an object such as {{"drop": 6}}')
    fields = {key: value for key, value in item.items() if repr(value) not in ("None", "[]")}
    kind = next((kind for kind in ENTRY_KEYS if kind in fields), "id")
    required, optional = ENTRY_KEYS[kind]
    if unexpected := fields.keys() - required - optional:
        allowed = ", ".join(sorted(required | optional))
        raise HvxError(f"unexpected key {unexpected.pop()!r:.40}; the valid keys are {allowed}")
    if missing := required - fields.keys():
        raise HvxError(f"the required key {min(missing)!r} is missing")
    if optional and fields.keys().isdisjoint(MARK_KEYS):
        raise HvxError(f"the entry has no mark; add one of {', '.join(MARK_KEYS)}")
    if fields.keys().isdisjoint(STROKE_KEYS) == ("radius" in fields):
        raise HvxError("radius is required with brush or eraser, and invalid without them")
    if kind == "undo":
        undone = _parse_entry(fields["undo"], location, directory)
        return CorrectionEntry(location, kind, {"undo": undone.values})

    values, mask_file = {key: _parse_value(key, value) for key, value in fields.items()}, None
    if "mask" in values:
        mask_file = directory / values["mask"].replace("\\", "/")
        mask = read_drawn_mask(mask_file, values["id"])
        values["mask"] = hashlib.sha256(np.packbits(mask).tobytes()).hexdigest()
    return CorrectionEntry(location, kind, values, mask_file)


def _parse_value(key: str, value: Any) -> Any:
    match key:
        case "result" | "mask":
            if not isinstance(value, str | os.PathLike):
                _reject_value(key, value, "a string")
            return str(value).strip()
        case "frame":
            return _parse_integer(key, value, 0, 2**31 - 2)
        case "radius":
            if (radius := _parse_array(key, value)).ndim or not 0.5 <= radius <= MAX_RADIUS_PIXELS:
                _reject_value(key, value, f"0.5 to {MAX_RADIUS_PIXELS} pixels")
            return float(radius)
        case "merge":
            ids = [_parse_integer(key, item) for item in _parse_array(key, value).ravel().tolist()]
            if len(set(ids)) < max(len(ids), 2):
                _reject_value(key, value, "two or more different ids")
            return ids
        case "box":
            if (box := _parse_array(key, value)).shape != (4,) or (box[2:] <= box[:2]).any():
                _reject_value(key, value, "[left, top, right, bottom]")
            return box.tolist()
        case _ if key in MARK_KEYS:
            points = np.atleast_2d(_parse_array(key, value))
            if points.shape[1:] != (2,) or len(points) > MAX_POINTS:
                _reject_value(key, value, f"up to {MAX_POINTS} points as [[x, y]]")
            return points.tolist()
    return _parse_integer(key, value)


def _parse_array(key: str, value: Any) -> NDArray[np.float64]:
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        array = np.array(np.nan)
    if isinstance(value, bool) or not np.isfinite(array).all():
        _reject_value(key, value, "finite numbers")
    return array


def _parse_integer(key: str, value: Any, minimum: int = 1, maximum: int = MAX_PERSON_ID) -> int:
    if (number := _parse_array(key, value)).ndim or number % 1 or not minimum <= number <= maximum:
        _reject_value(key, value, f"an integer from {minimum} to {maximum}")
    return int(number)


def _reject_value(key: str, value: Any, expected: str) -> NoReturn:
    raise HvxError(f"{key}={value!r:.60} is invalid; expected {expected}")


def _validate_entry(
    entry: CorrectionEntry, fingerprint: str, width: int, height: int, frames: range
) -> None:
    values, size = entry.values, f"{width}×{height}"
    if values.get("result", fingerprint) != fingerprint:
        raise HvxError(f"result={values['result']} names another result; expected {fingerprint}")
    if (frame := values.get("frame")) is not None and frame not in frames:
        choices = f"{frames.start} to {frames.stop - 1}"
        raise HvxError(f"there is no frame {frame}; choose from {choices}")
    point_keys = "points", "not_points", *STROKE_KEYS
    for x, y in (point for key in point_keys for point in values.get(key, [])):
        if not (0 <= x <= width and 0 <= y <= height):
            raise HvxError(f"the point [{x:g}, {y:g}] is outside the {size} frame")
    if box := values.get("box"):
        clipped = np.clip(box, 0, [width, height] * 2)
        if (clipped[2:] - clipped[:2]).min() < 2:
            raise HvxError(f"box={box} covers under 2×2 of the {size} frame; specify it in pixels")
    if (mask := entry.read_mask()) is not None and mask.shape != (height, width):
        mask_size = f"{mask.shape[1]}×{mask.shape[0]}"
        raise HvxError(f"{entry.mask_file} is {mask_size}, but the frames are {size}; resize it")
