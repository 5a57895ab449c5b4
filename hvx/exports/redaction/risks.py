"""The moments at which a redaction is most likely to be wrong, and their contact sheet."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hvx.boxes import Boxes, create_boxes, get_box_centers, get_box_sizes
from hvx.exports.redaction.box_propagation import get_box_scales
from hvx.video.encoding.images import save_image

_MAX_MOMENTS, _COLUMN_COUNT = 8, 4
_TILE_PIXELS, _CAPTION_PIXELS, _FONT_PIXELS = 360, 44, 14


class Moment(NamedTuple):
    frame: int
    reason: str
    box: tuple[float, ...]


class RiskLog:
    """Retains the highest risk of each second. A risk is a weight times its box's scale."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._risks: dict[int, tuple[float, Moment]] = {}

    def record_risk(self, frame: int, box: Boxes, weight: float, reason: str) -> None:
        risk, second = weight * float(get_box_scales(box)), int(frame / self._fps)
        if risk > self._risks.get(second, (0,))[0]:
            self._risks[second] = risk, Moment(int(frame), reason, tuple(box.tolist()))

    def get_moments(self) -> list[Moment]:
        """Return the riskiest moments, in frame order."""
        highest = sorted(self._risks.values(), reverse=True)[:_MAX_MOMENTS]
        return sorted(moment for _, moment in highest)


def draw_tile(image: Image.Image, moment: Moment, timestamp: str) -> Image.Image:
    """Return a captioned crop of `image` around the moment's box, which is outlined."""
    box = np.array(moment.box)
    side = max(1.5 * get_box_sizes(box).max(), _TILE_PIXELS / 2)
    roi = create_boxes(get_box_centers(box), np.full(2, side)).round()
    tile = Image.new("RGB", (_TILE_PIXELS, _TILE_PIXELS + _CAPTION_PIXELS))
    tile.paste(image.crop(tuple(roi)).resize((_TILE_PIXELS, _TILE_PIXELS)))
    draw = ImageDraw.Draw(tile)
    draw.rectangle(((box - np.tile(roi[:2], 2)) * _TILE_PIXELS / side).tolist(), None, "yellow", 2)
    caption = f"{timestamp}, frame {moment.frame}\n{moment.reason}"
    draw.text((4, _TILE_PIXELS + 4), caption, font=ImageFont.load_default(_FONT_PIXELS))
    return tile


def save_sheet(tiles: Sequence[Image.Image], path: Path) -> None:
    if not tiles:
        sheet = Image.new("RGB", (_TILE_PIXELS, _CAPTION_PIXELS))
        font = ImageFont.load_default(_FONT_PIXELS)
        ImageDraw.Draw(sheet).text((12, 14), "No risky moment was found.", font=font)
        return save_image(sheet, path)
    (width, height), row_count = tiles[0].size, -(-len(tiles) // _COLUMN_COUNT)
    sheet = Image.new("RGB", (width * min(len(tiles), _COLUMN_COUNT), height * row_count))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(tile, (width * column, height * row))
    save_image(sheet, path, quality=90)
