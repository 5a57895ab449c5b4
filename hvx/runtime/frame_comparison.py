"""Decide whether an image sequence has a cut. It may show whole frames, or one region of them."""

from functools import cached_property
from statistics import median

import numpy as np
import torch
from torch import Tensor

from hvx.ops.filters import blur_images, resize_images
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import ShotSettings

_MAX_FLASH_FRAMES = 4
# `is_cut` reads at most this many frames on each side.
CONTEXT_FRAMES = _MAX_FLASH_FRAMES + 1
# A flash only adds light. Another shot is darker in at least this fraction of the values.
_MIN_DARKER_FRACTION = 0.1


class FrameComparator:
    """Compares (T, 3, h, w) images by cross-correlation, invariant to brightness and shift.

    The shift is circular, and at most `max_shift` of the image's size.
    """

    def __init__(self, images: Tensor, settings: ShotSettings, max_shift: float = 0.5) -> None:
        self.images, self.settings = images, settings
        self.is_blank = (images.std((-2, -1)).amax(-1) < settings.min_contrast).tolist()
        detail = images - blur_images(images, 8)
        detail = detail / (detail.square().sum((1, 2, 3), keepdim=True).sqrt() + 1e-3)
        self._spectra = torch.fft.rfft2(detail)
        y, x = (torch.fft.fftfreq(n, device=images.device).abs() for n in images.shape[-2:])
        self._is_allowed_shift = torch.maximum(y[:, None], x) <= max_shift + 1e-6

    @cached_property
    def steps(self) -> list[float]:
        """The distance of each image from the previous one; 0 for the first."""
        if len(self.images) == 1:
            return [0.0]
        return [0.0, *self.compute_distance(slice(0, -1), slice(1, None)).tolist()]

    def compute_distance(self, a: Tensor | slice | int, b: Tensor | slice | int) -> Tensor:
        product = (self._spectra[a] * self._spectra[b].conj()).sum(-3)
        correlations = torch.fft.irfft2(product, self.images.shape[-2:])
        return 1 - correlations.mul_(self._is_allowed_shift).amax((-2, -1))

    def is_cut(self, t: int) -> bool:
        """Return whether image `t` is the first with new content."""
        if self.is_blank[t]:
            return False
        return (self.is_blank[t - 1] or self._is_discontinuity(t)) and not self._is_flash(t)

    def is_outlier(self, t: int) -> bool:
        """Return whether step `t` is much larger than the adjacent steps, unlike in a fast pan."""
        neighbors = self.steps[max(t - 3, 1) : t] + self.steps[t + 1 : t + 4]
        return self.steps[t] > self.settings.min_cut_distance_ratio * median(neighbors or [0])

    def _is_discontinuity(self, t: int) -> bool:
        return self.steps[t] > self.settings.min_cut_distance and self.is_outlier(t)

    def _is_flash(self, t: int) -> bool:
        """Return whether an image from before `t` returns, with no other shot in between."""
        offsets = range(1, _MAX_FLASH_FRAMES + 1)
        pairs = [(t - i, t + j - 1) for i in offsets for j in range(1, _MAX_FLASH_FRAMES + 3 - i)]
        return any(
            self.compute_distance(a, b) < self.settings.min_cut_distance
            and not self._has_cutaway(a, b)
            for a, b in pairs
            if a >= 0 and b < len(self.images) and b > a + 1 and not self.is_blank[a]
        )

    def _has_cutaway(self, a: int, b: int) -> bool:
        """Return whether two or more frames of another shot lie between images `a` and `b`."""
        cuts = [t for t in range(a + 1, b + 1) if self.steps[t] > self.settings.min_cut_distance]
        if len(cuts) != 2 or cuts[1] - cuts[0] < 2 or any(self.is_blank[cuts[0] : cuts[1]]):
            return False
        change = self.images[cuts[0]] - self.images[a]
        return bool((change < -self.settings.min_contrast).float().mean() > _MIN_DARKER_FRACTION)


def crop_thumbnails(thumbnails: Thumbnails, frames: range, rows: slice, columns: slice) -> Tensor:
    """Return a region of the thumbnails of `frames`, on the host, at the size of `tiny`."""
    crops = torch.from_numpy(np.stack([thumbnails[frame][:, rows, columns] for frame in frames]))
    height, width = thumbnails.tiny.shape[-2:]
    return resize_images(crops, (height, width))


def get_context_frames(thumbnails: Thumbnails, frame: int) -> range:
    """Return the available frames that `FrameComparator.is_cut` reads for `frame`."""
    stop = thumbnails.buffer_start + len(thumbnails.tiny)
    return range(
        max(frame - CONTEXT_FRAMES, thumbnails.buffer_start), min(frame + CONTEXT_FRAMES, stop)
    )
