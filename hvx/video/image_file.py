"""Decode an image file to 8-bit sRGB, with its orientation and ICC profile applied."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from hvx.video.source import DamagedFootage, check_frame_size

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
# Excludes JPEG, whose additional images are previews and depth maps.
_MULTI_PAGE_SUFFIXES = TIFF_SUFFIXES | {".avif", ".png", ".webp"}
_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)


class ImagePage:
    """A decoded page of an image file.

    Attributes:
        white_level: estimated from the pixels; 0 for an 8-bit image. Files do not state it: cameras
            store 10 to 14 bits in 16, and floats range up to 1 or 255.
    """

    def __init__(self, path: Path, page_index: int) -> None:
        self._icc_profile: bytes | None = None
        self._orientation = 1
        with _translate_read_errors(path):
            try:
                pixels = self._load_page(path, page_index)
            except UnidentifiedImageError:
                if path.suffix.lower() not in TIFF_SUFFIXES:
                    raise
                pixels = self._load_tiff_page(path, page_index)
        self._pixels = pixels
        self.white_level = _estimate_white_level(pixels) if isinstance(pixels, np.ndarray) else 0

    def convert_to_srgb(self, sequence_white_level: float = 0) -> av.VideoFrame:
        """`sequence_white_level` keeps a dark frame from being scaled up to the full range."""
        image = self._pixels
        if isinstance(image, np.ndarray):
            scale = 255 / max(sequence_white_level, self.white_level)
            scaled = np.nan_to_num(image.astype(np.float32) * scale)
            image = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
            image.getexif()[ExifTags.Base.Orientation] = self._orientation
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode not in ("RGB", "CMYK", "L"):
            image = image.convert("L" if image.mode == "LA" else "RGB")
        if self._icc_profile and (transform := _build_transform(self._icc_profile, image.mode)):
            image = transform.apply(image)
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return av.VideoFrame.from_ndarray(np.asarray(rgb), "rgb24")

    def _load_page(self, path: Path, page_index: int) -> Image.Image | NDArray:
        with Image.open(path) as image:
            image.seek(page_index)
            check_frame_size(path, *image.size)
            self._icc_profile = image.info.get("icc_profile")
            # Pillow keeps only the high byte of 16-bit color.
            if image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile):
                if image.format == "TIFF" and getattr(image, "is_animated", False):
                    return self._load_tiff_page(path, page_index)
                if image.format in ("PNG", "TIFF"):
                    self._orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
                    decoder = av.CodecContext.create(image.format.lower(), "r")
                    [frame] = decoder.decode(av.Packet(path.read_bytes())) or decoder.decode()
                    assert isinstance(frame, av.VideoFrame)
                    return frame.to_ndarray(format="rgb48le")
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image) if image.mode[0] in "IF" else image

    def _load_tiff_page(self, path: Path, page_index: int) -> NDArray:
        """Pillow supports neither floating-point color nor 16-bit and 64-bit floats."""
        from tifffile import TiffFile

        with TiffFile(path) as tiff:
            page = tiff.pages[page_index].aspage()
            check_frame_size(path, page.imagewidth, page.imagelength)
            self._orientation = int(page.tags.valueof("Orientation", 1))
            self._icc_profile = page.iccprofile
            pixels = page.asarray()
            if "S" in page.axes:
                pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
                pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
        return pixels


def count_pages(path: Path) -> int:
    """Count an animation's frames, or a TIFF's leading pages that have the first page's shape."""
    if path.suffix.lower() not in _MULTI_PAGE_SUFFIXES:
        return 1
    # `ImagePage` reports an unreadable file.
    with suppress(DamagedFootage), _translate_read_errors(path):
        if path.suffix.lower() not in TIFF_SUFFIXES:
            with Image.open(path) as image:
                return getattr(image, "n_frames", 1)
        from tifffile import TiffFile

        with TiffFile(path) as tiff:
            shapes = [page.shape for page in tiff.pages]
        return next((i for i, shape in enumerate(shapes) if shape != shapes[0]), len(shapes) or 1)
    return 1


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    error_types = OSError, SyntaxError, ValueError, LookupError, EOFError, av.FFmpegError
    try:
        yield
    except (*error_types, Image.DecompressionBombError) as error:
        raise DamagedFootage(f"cannot read the image {path}: {error}; replace it") from error


def _estimate_white_level(pixels: NDArray) -> float:
    if pixels.dtype.kind == "f":
        # Allow for the overshoot that resampling leaves in floats.
        sample = np.nan_to_num(pixels[::4, ::4].astype(np.float32), posinf=0, neginf=0)
        if (peak := float(np.quantile(sample, 0.999)) / 1.1) < 16:
            return 1
    else:
        peak = float(pixels.max())
    return next((level for level in _WHITE_LEVELS if peak <= level), peak)


@lru_cache(8)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB; None for sRGB, or an invalid profile, which viewers ignore."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(BytesIO(icc_profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
