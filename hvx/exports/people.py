"""A contact sheet with one card per person: id, time range, timeline and thumbnails."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hvx.exports.palette import get_person_color
from hvx.exports.visible_spans import VisibleSpan, find_visible_spans
from hvx.results.volumes import Instance, Volumes
from hvx.video.encoding.images import save_image
from hvx.video.encoding.timecode import format_time
from hvx.video.source import DecodedFrame, VideoSource

_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT, _HEADER_HEIGHT, _GAP = 112, 168, 40, 12
# Above this person count, a card has two thumbnails instead of four.
_CROWD_SIZE = 100
# A shorter gap between thumbnail frames is decoded and discarded instead of seeking.
_MIN_SEEK_FRAMES = 100
_SHEET_COLOR, _CARD_COLOR = (24, 24, 24), (48, 48, 48)


def write_people(volumes: Volumes, directory: Path, video: VideoSource) -> None:
    spans_by_id, times = find_visible_spans(volumes), volumes.times()
    thumbnail_count = 4 if len(spans_by_id) <= _CROWD_SIZE else 2
    width = thumbnail_count * _THUMBNAIL_WIDTH + _GAP
    height = _HEADER_HEIGHT + _THUMBNAIL_HEIGHT + _GAP
    column_count = max(round(math.sqrt(1.5 * len(spans_by_id) * height / width)), 1)
    row_count = max(math.ceil(len(spans_by_id) / column_count), 1)
    sheet = Image.new("RGB", (column_count * width + _GAP, row_count * height + _GAP), _SHEET_COLOR)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    if not spans_by_id:
        draw.text((_GAP, _GAP), "Nobody was found.", "white", font)

    slots_by_frame = defaultdict(list)
    for index, (person_id, spans) in enumerate(spans_by_id.items()):
        left, top = _GAP + index % column_count * width, _GAP + index // column_count * height
        right, header_bottom = left + width - _GAP - 1, top + _HEADER_HEIGHT
        draw.rectangle((left, top, right, top + height - _GAP - 1), _CARD_COLOR)
        draw.text((left + 6, top + 16), str(person_id), "white", ImageFont.load_default(26), "lm")
        end_frames = spans[0].frames.start, spans[-1].frames[-1]
        time_range = " to ".join(format_time(times[frame - volumes.start]) for frame in end_frames)
        draw.text((right - 6, top + 16), time_range, "white", font, "rm")
        # The timeline maps the result's frames to the card's width.
        color = get_person_color(person_id)
        for span in spans:
            offsets = np.array([span.frames.start, span.frames.stop]) - volumes.start
            x0, x1 = (left + offsets / len(volumes) * (right - left)).tolist()
            draw.rectangle((x0, header_bottom - 8, x1, header_bottom - 4), color)
        for slot, number in enumerate(_choose_thumbnail_frames(spans, thumbnail_count)):
            position = left + slot * _THUMBNAIL_WIDTH, header_bottom
            slots_by_frame[number].append((person_id, position))

    for frame in _decode_selected_frames(video, sorted(slots_by_frame)):
        image = frame.image.to_image(width=video.width, height=video.height)
        people = {person.id: person for person in volumes.instances(frame.number)}
        for person_id, position in slots_by_frame[frame.number]:
            sheet.paste(_render_thumbnail(image, people[person_id]), position)
    save_image(sheet, directory / "people.jpg", quality=90, subsampling=0)


def _choose_thumbnail_frames(spans: list[VisibleSpan], count: int) -> list[int]:
    """Per interval, choose the upper tercile of box area. The maximum is often a wrong mask."""
    frames = np.concatenate([span.frames for span in spans])
    areas = np.concatenate([(span.high - span.low).prod(1) for span in spans])
    intervals = np.array_split(np.arange(len(frames)), min(count, len(frames)))
    return [int(frames[rows[areas[rows].argsort()[2 * len(rows) // 3]]]) for rows in intervals]


def _decode_selected_frames(video: VideoSource, numbers: list[int]) -> Iterator[DecodedFrame]:
    selected, seek_indices = set(numbers), np.flatnonzero(np.diff(numbers) > _MIN_SEEK_FRAMES) + 1
    for run in np.split(numbers, seek_indices) if numbers else ():
        with closing(video.decode_srgb_frames(int(run[0]), int(run[-1]) + 1)) as frames:
            yield from (frame for frame in frames if frame.number in selected)


def _render_thumbnail(image: Image.Image, person: Instance) -> Image.Image:
    """Dim the pixels outside the mask, to identify the person in a crowd."""
    (rows, columns), margin = person.slices, max(person.mask.shape) // 16 + 1
    top, bottom = max(rows.start - margin, 0), min(rows.stop + margin, image.height)
    left, right = max(columns.start - margin, 0), min(columns.stop + margin, image.width)
    crop = image.crop((left, top, right, bottom))
    mask = Image.fromarray(person.extract_region(top, bottom, left, right))
    dimmed = Image.blend(crop, Image.new("RGB", crop.size, (128, 128, 128)), 0.7)
    # Without a border, a very narrow crop would be resized to width 0.
    crop = ImageOps.expand(Image.composite(crop, dimmed, mask), max(crop.size) // 100, _CARD_COLOR)
    return ImageOps.pad(crop, (_THUMBNAIL_WIDTH - 2, _THUMBNAIL_HEIGHT), color=_CARD_COLOR)
