"""CVAT XML 1.1: editable polygon tracks, or exact masks, for which CVAT has no tracks."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from hvx.exports.annotations.cvat_view import CvatView
from hvx.exports.annotations.polygon import fit_polygon
from hvx.exports.annotations.source_info import get_video_name
from hvx.exports.annotations.spool import Spool
from hvx.results.run_lengths import compute_run_lengths
from hvx.results.volumes import Volumes

# XML 1.0 has no representation of these, even as character references.
_INVALID_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_HEADER = """<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta><task>
  <name>{name}</name><size>{view.frame_count}</size><mode>{mode}</mode><subset>default</subset>
  <start_frame>0</start_frame><stop_frame>{last_frame}</stop_frame>
  <labels><label><name>person</name><type>any</type><attributes><attribute>
    <name>id</name><mutable>False</mutable><input_type>number</input_type>
    <default_value>0</default_value><values>0\n1000000\n1</values>
  </attribute></attributes></label></labels>
  <original_size><width>{view.width}</width><height>{view.height}</height></original_size>
</task></meta>
"""


def write_cvat(volumes: Volumes, directory: Path, video: object) -> None:
    view, path = CvatView(volumes), directory / "cvat.xml"
    with Spool(directory) as shapes, _open_document(path, view, "interpolation") as file:
        person_ids = set()
        for frame, _, people in view:
            for person in people:
                vertices = np.add(fit_polygon(person.mask), (person.left, person.top)).tolist()
                shapes.add_value(person.id, frame, ";".join(f"{x:g},{y:g}" for x, y in vertices))
                person_ids.add(person.id)
        for person_id in sorted(person_ids):
            file.write(f'<track id="{person_id}" label="person" source="auto">\n')
            for frame, points, outside in _terminate_spans(shapes.read_items(person_id)):
                # An unterminated track lasts to the last frame, and CVAT rejects a later shape.
                if frame < view.frame_count:
                    file.write(
                        f'  <polygon frame="{frame}" keyframe="1" outside="{outside}" occluded="0" '
                        f'z_order="0" points="{points}">{_format_id(person_id)}</polygon>\n'
                    )
            file.write("</track>\n")


def write_cvat_masks(volumes: Volumes, directory: Path, video: object) -> None:
    view = CvatView(volumes)
    size = f'width="{view.width}" height="{view.height}"'
    with _open_document(directory / "cvat_masks.xml", view, "annotation") as file:
        for frame, name, people in view:
            file.write(f'<image id="{frame}" name={quoteattr(_encode_name(name))} {size}>\n')
            for person in people:
                height, width = person.mask.shape
                runs = compute_run_lengths(person.mask, total=person.mask.size)
                file.write(
                    f'  <mask label="person" source="auto" occluded="0" z_order="0" '
                    f'left="{person.left}" top="{person.top}" width="{width}" height="{height}" '
                    f'rle="{", ".join(map(str, runs))}">{_format_id(person.id)}</mask>\n'
                )
            file.write("</image>\n")


def _terminate_spans(shapes: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, int]]:
    """Yield (frame, points, outside), with an outside shape after each run of frames."""
    next_frame, previous_points = None, ""
    for frame, points in shapes:
        if next_frame is not None and frame > next_frame:
            yield next_frame, previous_points, 1
        yield frame, points, 0
        next_frame, previous_points = frame + 1, points
    if next_frame is not None:
        yield next_frame, previous_points, 1


def _encode_name(name: str) -> str:
    """Percent-encode the bytes of `name` that are invalid in XML, so that names stay distinct."""
    return _INVALID_XML.sub(lambda match: quote(os.fsencode(match[0])), name)


def _format_id(person_id: int) -> str:
    return f'<attribute name="id">{person_id}</attribute>'


@contextmanager
def _open_document(path: Path, view: CvatView, mode: str) -> Iterator[TextIO]:
    name = escape(_encode_name(get_video_name(view.volumes)))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(_HEADER.format(name=name, view=view, last_frame=view.frame_count - 1, mode=mode))
        yield file
        file.write("</annotations>\n")
