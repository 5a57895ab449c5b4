"""Write an image file completely, or raise `OSError`."""

import io
from pathlib import Path
from typing import Any

from PIL import Image


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Save `image` in the format of `path`'s suffix. `options` go to Pillow's encoder.

    Given a path, Pillow writes to the file descriptor and ignores a short write, so a full disk or
    a file size limit would truncate the file without an error.
    """
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[path.suffix.lower()], **options)
    path.write_bytes(buffer.getvalue())
