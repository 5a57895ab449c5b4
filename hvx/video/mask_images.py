"""Read masks from image files: one drawn in an editor, or a directory of label images."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hvx.errors import HvxError

# The DAVIS palette interleaves an id's bits over red, green and blue. With fewer than 256 entries,
# Pillow would save a lower bit depth and lose ids.
PALETTE = bytes(
    sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3))
    for index in range(256)
    for channel in range(3)
)
_VOID_ID = 255
_RGB_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)
_PACKED_PALETTE = np.frombuffer(PALETTE, np.uint8).reshape(-1, 3) @ _RGB_WEIGHTS


def read_drawn_mask(path: Path, person_id: int) -> NDArray[np.bool_]:
    """Return an (H, W) mask from an alpha channel, a two-color image or a label image."""
    image = _load_image(path)
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() <= alpha.max() // 2:
            return alpha > alpha.max() // 2

    labels: NDArray | None
    if image.mode == "L" or image.mode.startswith("I"):
        gray, white_level = np.asarray(image), 255 if image.mode == "L" else 65535
        # Values this dark are ids rather than brush strokes.
        labels = gray if gray.max() < white_level // 4 else None
        colors = gray[..., None] * np.float32(255 / white_level)
    else:
        colors = np.asarray(image.convert("RGB"))
        labels = _decode_palette_colors(colors)
    if labels is None:
        return _threshold_foreground(colors.astype(np.float32), path)
    ids = np.setdiff1d(labels, [0, _VOID_ID] if labels.dtype == np.uint8 else [0]).tolist()
    if person_id not in ids and len(ids) > 1:
        raise HvxError(f"{path} shows ids {ids}, and not {person_id}; keep one id in the image")
    return np.isin(labels, [person_id] if person_id in ids else ids)


def _threshold_foreground(colors: NDArray[np.float32], path: Path) -> NDArray[np.bool_]:
    """Binarize (H, W, C). The background is the border's dominant color, or else black."""
    border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]])
    background = np.median(border, 0)
    if (abs(border - background).max(1) < 32).mean() < 0.7:
        background = np.zeros_like(background)
    offsets = colors - background
    contrast = abs(offsets).max(2)
    if contrast.max() < 16:
        return np.zeros(contrast.shape, bool)
    samples = offsets[contrast > contrast.max() / 3]
    foreground = np.median(samples, 0)
    squared_norm = max(foreground @ foreground, 1)
    # Soft brushes and JPEG blend the two colors. An outlier indicates a second person or a photo.
    residuals = samples - np.outer(samples @ foreground / squared_norm, foreground)
    if (abs(residuals).max(1) > 48).mean() > 0.1:
        raise HvxError(f"{path} has several colors; draw in one color on a uniform background")
    return offsets @ foreground > squared_norm / 2


class LabelDirectory:
    """PNG label images, indexed by the frame number in their file names."""

    def __init__(self, directory: Path) -> None:
        self.files: dict[int, Path] = {}
        for file in sorted(directory.glob("[!.]*.[pP][nN][gG]")):
            numbers = re.findall(r"\d+", file.stem)
            if numbers and (existing := self.files.setdefault(int(numbers[-1]), file)) != file:
                raise HvxError(f"{existing} and {file.name} have the same number; remove one")
        if not self.files:
            raise HvxError(f"{directory} has no numbered PNG masks; check the path")
        self.frame_numbers = sorted(self.files)
        # In a 16-bit image, 255 is a valid id.
        is_16_bit = _load_image(self.files[self.frame_numbers[0]]).mode.startswith("I")
        self.void_id = None if is_16_bit else _VOID_ID

    def __getitem__(self, frame_number: int) -> NDArray:
        image = _load_image(path := self.files[frame_number])
        if self._is_binary:
            return np.asarray(image.convert("L")) // 255
        if len(image.getbands()) == 1:
            return np.asarray(image)
        if (labels := _decode_palette_colors(np.asarray(image.convert("RGB")))) is None:
            raise HvxError(f"{path} has colors outside the DAVIS palette; save it as indexed PNG")
        return labels

    @cached_property
    def _is_binary(self) -> bool:
        """Whether 255 is the only person, as in DAVIS 2016, rather than the void id."""
        return all(
            image.mode in ("1", "L", "LA", "RGB", "RGBA")
            and not any(image.convert("L").histogram()[1:255])
            for image in map(_load_image, self.files.values())
        )


def _decode_palette_colors(colors: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """Return the ids of an (H, W, 3) image, or None if any color is outside `PALETTE`."""
    packed, order = colors @ _RGB_WEIGHTS, _PACKED_PALETTE.argsort()
    labels = order[_PACKED_PALETTE.searchsorted(packed, sorter=order).clip(max=255)]
    return labels.astype(np.uint8) if (_PACKED_PALETTE[labels] == packed).all() else None


def _load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "invalid or truncated image"
        raise HvxError(f"cannot read {path}: {cause}; check the file") from error
