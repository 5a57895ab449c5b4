"""Read external detections: MOT text, or a table whose header names its columns."""

import csv
import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvx.errors import HvxError

_MOT_HEADER = "frame, id, left, top, width, height, score"
_MOT_COLUMNS = {name: index for index, name in enumerate(_MOT_HEADER.split(", "))}
_MAX_VALUE = 2**24  # float32 represents integers exactly up to here

# Each column's header names, in lower case and without separators. `x` and `y` are the corner's.
_BOX = "(?:bb|bbox|box)?"
_CENTER = "(?:c|centre|center|mid)"
_COLUMN_PATTERNS = {
    "frame": r".*frame(?:id|idx|index|no|nr|num|number)?",
    "id": r"(?:track(?:er|ing)?|object|obj|person|target)?(?:id|identity)|track(?:no|number)?",
    "left": rf"{_BOX}(?:left|x|x0|x1|xmin|minx|xtl|tlx|xleft|leftx|topleftx|xtopleft)",
    "top": rf"{_BOX}(?:top|y|y0|y1|ymin|miny|ytl|tly|ytop|topy|toplefty|ytopleft)",
    "right": rf"{_BOX}(?:right|x2|xmax|maxx|xbr|brx)",
    "bottom": rf"{_BOX}(?:bottom|y2|ymax|maxy|ybr|bry)",
    "center x": rf"{_BOX}(?:x{_CENTER}|{_CENTER}x)",
    "center y": rf"{_BOX}(?:y{_CENTER}|{_CENTER}y)",
    "width": rf"{_BOX}(?:width|w)",
    "height": rf"{_BOX}(?:height|h)",
    "score": r".*(?:conf|score|prob|flag|active|notignored).*|ignore",
    "class": r"(?:object)?(?:class|cls|category|label|type)(?:id|idx|name)?|name",
}
_XYWH = "left", "top", "width", "height"
_BOX_FORMATS = _XYWH, ("left", "top", "right", "bottom"), ("center x", "center y", *_XYWH[2:])
_PERSON_CLASS = re.compile(
    r"(static.)?(persons?|people|pedestrians?|ped|human|man|woman|child|player)"
    r"(.on.vehicle|.sitting)?\W*"
)

type Table = NDArray[np.float64]
type ColumnIndices = dict[str, int]

log = logging.getLogger(__name__)


class _Row(NamedTuple):
    values: list[float]  # frame, id, left, top, width, height, score, line number
    class_name: str  # "" if unknown


def read_detections(
    path: str | Path, size: tuple[int, int] | None = None, frame_count: int | None = None
) -> Tensor:
    """Return (N, 7) rows of frame, id, x0, y0, x1, y1 and score, sorted by frame.

    Frames and pixels are 1-based in the file and 0-based in the result. A missing id is -1, and a
    missing score is 1. A box with score 0, MOT's flag for "ignore", is dropped. With the video's
    `size` (width, height) and `frame_count`, boxes that cannot belong to it are rejected.
    """
    rows, columns = _read_rows(path)
    rows = _select_people([row for row in rows if row.values[6] > 0], path)
    table = np.array([row.values for row in rows]).reshape(-1, 8)
    if not len(table):
        log.warning("%s contains no boxes, so no person will be tracked", path)
    elif table[:, 4:6].max() <= 1:
        raise HvxError(f"{path} has normalized coordinates; give the boxes in pixels")
    table[:, 1] = _normalize_ids(table, path)
    table[:, [0, 2, 3]] -= 1
    if len(table) and size:
        if _find_box_format(columns) == _XYWH:
            _reject_corners(table, size, path, has_names=columns is not _MOT_COLUMNS)
        _check_bounds(table, size, frame_count, path)
    table[:, 4:6] += table[:, 2:4]
    return torch.from_numpy(table[table[:, 0].argsort(kind="stable"), :7]).float()


def _read_rows(path: str | Path) -> tuple[list[_Row], ColumnIndices]:
    try:
        lines = Path(path).read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise HvxError(f"cannot read {path}: {error.strerror}; check detections=") from error
    rows: list[_Row] = []
    columns, title_count = _MOT_COLUMNS, 0
    for line_number, line in enumerate(lines, 1):
        try:
            if "\0" in line:
                raise ValueError("this is not UTF-8 text; save it as UTF-8")
            if not any(fields := _split_fields(line)):
                continue
            is_comment = line.lstrip().startswith("#")
            numeric = [f for f in fields if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", f, re.I)]
            if not numeric and (header := _parse_header(fields)):
                columns = header
            elif is_comment or not (rows or len(numeric) > min(3, len(fields) - 1)):
                title_count += not is_comment
            else:
                values = [*_parse_values(fields, columns), line_number]
                rows.append(_Row(values, _parse_class(fields, columns)))
        except (ValueError, csv.Error) as error:
            raise HvxError(f"{path}, line {line_number}: {error}") from error
    if title_count and not rows:
        raise HvxError(f"{path} is not MOT text; each line should be {_MOT_HEADER}")
    return rows, columns


def _split_fields(line: str) -> list[str]:
    """With any other delimiter, a comma is a spreadsheet's decimal separator."""
    if delimiters := [delimiter for delimiter in ";\t|" if line.count(delimiter) >= 4]:
        fields = line.replace(",", ".").split(delimiters[0])
    elif "," in line:
        (fields,) = csv.reader([line], skipinitialspace=True)
    else:
        fields = line.lstrip("# ").split() if line.startswith("#") else line.split()
    return [field.strip().strip("\"'") for field in fields]


def _parse_header(fields: list[str]) -> ColumnIndices | None:
    """Return None if the line is a title or a comment."""
    names = [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", field.lower()) for field in fields]
    # If there is an x0, then x1 and y1 are the bottom right corner.
    aliases = {"x1": "right", "y1": "bottom"} if "x0" in names else {}
    columns: ColumnIndices = {}
    for index, name in enumerate(names):
        matches = (key for key, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, name))
        if column := aliases.get(name) or next(matches, None):
            # The MOT header ends with x, y, z, which are world coordinates.
            is_world = name in ("x", "y") and "z" in names[index:] and index > 6
            if not is_world and (column not in columns or "name" in name):
                columns[column] = index
    if "frame" in columns and _find_box_format(columns):
        return columns
    if len(columns) < 3 or len(fields) < 5:
        return None
    remedy = f"name a frame and a box, as in {_MOT_HEADER}"
    raise ValueError(f"the columns are {','.join(fields)[:80]}; {remedy}")


def _find_box_format(columns: ColumnIndices) -> tuple[str, ...]:
    return next((names for names in _BOX_FORMATS if set(names) <= set(columns)), ())


def _parse_values(fields: list[str], columns: ColumnIndices) -> list[float]:
    box_format = _find_box_format(columns)
    if len(fields) <= max(columns[name] for name in ("frame", *box_format)):
        raise ValueError(f"there are {len(fields)} fields; expected {', '.join(columns)}")
    values = []
    for name in ("frame", "id", *box_format, "score"):
        field = _get_field(fields, columns.get(name))
        try:
            value = float(field or ("-1" if name in ("id", "score") else ""))
        except ValueError:
            value = math.nan
        is_integer = name in ("frame", "id")
        if not abs(value) < _MAX_VALUE or (is_integer and value % 1):
            expected = f"{'an integer' if is_integer else 'a number'} below {_MAX_VALUE}"
            raise ValueError(f"the {name} is {field[:30]!r}; expected {expected}")
        values.append(value)
    frame, person_id, x, y, width, height, score = values
    if "right" in box_format:
        width, height = width - x, height - y
    if "center x" in box_format:
        x, y = x - width / 2, y - height / 2
    if frame < 1:
        raise ValueError(f"the frame is {frame:g}, but MOT counts from 1; add 1 to every frame")
    if min(width, height) <= 0 and score:
        raise ValueError("the box has no area; expected a positive width and height")
    return [frame, person_id, x, y, width, height, 1 if score == -1 else min(score, 1)]


def _get_field(fields: list[str], index: int | None) -> str:
    return fields[index] if index is not None and index < len(fields) else ""


def _parse_class(fields: list[str], columns: ColumnIndices) -> str:
    """The eighth column is the class from MOT16 on, and a world coordinate in MOT15."""
    field = _get_field(fields, 7 if columns is _MOT_COLUMNS else columns.get("class")).lower()
    try:
        number = float(field)
    except ValueError:
        return field if any(map(str.isalpha, field)) else ""
    is_world = columns is _MOT_COLUMNS and len(fields) == 10 and re.search(r"\.\d*[1-9]", fields[8])
    return f"{number:g}" if number >= 0 and number % 1 == 0 and not is_world else ""


def _select_people(rows: list[_Row], path: str | Path) -> list[_Row]:
    """Person is the first class of MOT and of COCO, whether class ids are 0-based or 1-based."""
    classes = {row.class_name for row in rows if row.class_name}
    if not all(map(str.isdigit, classes)):
        person_classes = set(filter(_PERSON_CLASS.fullmatch, classes))
    elif len(classes) > 1:
        person_classes = {"0" if "0" in classes else "1"}
    else:
        return rows
    other_classes = ", ".join(sorted(classes - person_classes))[:200]
    if not person_classes & classes:
        raise HvxError(
            f"{path} has the classes {other_classes}, and none is known as people; "
            'keep only the rows of people, with "person" as their class'
        )
    selected = [row for row in rows if row.class_name in person_classes or not row.class_name]
    if other_classes:
        details = ", ".join(sorted(person_classes)), len(rows) - len(selected), other_classes
        log.warning("%s: read class %s as people, and ignored %d boxes of %s", path, *details)
    return selected


def _reject_corners(table: Table, size: tuple[int, int], path: str | Path, has_names: bool) -> None:
    """Raise if the width and height columns appear to hold bottom right corners."""
    origins, sizes, frame_size = table[:, 2:4], table[:, 4:6], np.array(size)
    if not ((sizes > origins + 1) & (sizes <= 1.02 * frame_size + 1)).all():
        return
    exceeds_frame = (origins + sizes > 1.05 * frame_size).any(1).mean() > 0.1
    # A corner correlates with the origin of a moving box, and a size does not.
    is_moving = origins.std(0) > 0.02 * frame_size
    is_correlated = (is_moving & ((sizes - origins).std(0) < 0.5 * sizes.std(0))).any()
    if exceeds_frame or (len(table) >= 8 and is_correlated and not has_names):
        raise HvxError(
            f"{path} seems to have right and bottom corners in its width and height columns; "
            "if so, make its first line frame,id,left,top,right,bottom,score, and if not, "
            "name the columns there and clip the boxes to the frame"
        )


def _check_bounds(table: Table, size: tuple[int, int], stop: int | None, path: str | Path) -> None:
    top_left, bottom_right = table[:, 2:4], table[:, 2:4] + table[:, 4:6]
    is_outside = ((top_left >= size) | (bottom_right <= 0)).any(1)
    is_past_end = table[:, 0] >= (stop or math.inf)
    for is_invalid, problem, remedy in [
        (is_outside, f"outside the {size[0]}×{size[1]} frame", "use pixels of the displayed frame"),
        (is_past_end, f"past the last frame, {stop}", "use this video's 1-based frame numbers"),
    ]:
        message = f"{path}: {is_invalid.sum()} of {len(table)} boxes are {problem}"
        if is_invalid.all() or (is_invalid is is_outside and is_invalid.mean() > 0.5):
            raise HvxError(f"{message}; {remedy}")
        if is_invalid.any():
            log.warning("%s, first on line %d", message, table[is_invalid][0, 7])


def _normalize_ids(table: Table, path: str | Path) -> Table:
    ids = np.maximum(table[:, 1], -1)
    if not ids.any():  # a detector that writes 0 for "no id"
        return ids - 1
    seen = set()
    for frame, person_id, line_number in table[ids >= 0][:, [0, 1, 7]].astype(int).tolist():
        if (frame, person_id) in seen:
            raise HvxError(
                f"{path}, line {line_number}: id {person_id} has a second box on frame {frame}; "
                "keep one, or write -1 as the id"
            )
        seen.add((frame, person_id))
    if (ids == 0).any():
        log.warning("%s: 0 means background, so id 0 becomes %d", path, ids.max() + 1)
    return np.where(ids == 0, ids.max() + 1, ids)
