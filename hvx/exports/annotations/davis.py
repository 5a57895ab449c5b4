"""DAVIS: one label image per frame."""

from pathlib import Path

import numpy as np
from PIL import Image

from hvx.errors import HvxError
from hvx.results.volumes import Volumes, render_label_images
from hvx.video.encoding.images import save_image
from hvx.video.mask_images import PALETTE


def write_davis(volumes: Volumes, directory: Path, video: object) -> None:
    if (max_id := max(volumes.ids, default=0)) > 65535:
        raise HvxError(f"davis supports ids up to 65535, not {max_id}; use export=coco")
    # In 8-bit images, 255 is the void label.
    dtype = np.uint8 if max_id < 255 else np.uint16
    (directory / "davis").mkdir()
    for frame in range(volumes.start, volumes.stop):
        image = Image.fromarray(render_label_images(volumes, [frame], dtype)[0])
        if dtype is np.uint8:
            image.putpalette(PALETTE)
        save_image(image, directory / "davis" / f"{frame:05d}.png", compress_level=3)
