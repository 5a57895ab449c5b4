"""A person's appearance: a thumbnail, and a color histogram that ranks merge candidates."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hvx.results.volumes import Volumes
from hvx.video.source import DecodedFrame

_THUMBNAIL_SIZE = (96, 128)
_BINS_PER_CHANNEL = 4


def compute_appearance(volumes: Volumes, frame: DecodedFrame, person_id: int) -> dict[str, Any]:
    """Return a data URL, and the upper and lower halves' histograms, which together sum to 1."""
    instances = [item for item in volumes.instances(frame.number) if item.id == person_id]
    if not instances:
        return {"thumbnail": "", "colours": []}
    (rows, columns), mask = instances[0].slices, instances[0].mask
    image = frame.image.to_image(width=volumes.width, height=volumes.height)
    pixels = np.array(image.crop((columns.start, rows.start, columns.stop, rows.stop)))
    bins = (pixels // (256 // _BINS_PER_CHANNEL)) @ _BINS_PER_CHANNEL ** np.arange(3)
    bins[len(bins) // 2 :] += _BINS_PER_CHANNEL**3
    histogram = np.bincount(bins[mask], minlength=2 * _BINS_PER_CHANNEL**3) / mask.sum()
    pixels[~mask] //= 3  # Darken the background, since the box may contain several people.
    thumbnail = ImageOps.pad(Image.fromarray(pixels), _THUMBNAIL_SIZE)
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=85)
    url = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"thumbnail": url, "colours": histogram.round(3).tolist()}
