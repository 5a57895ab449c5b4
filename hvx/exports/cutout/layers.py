"""Extract the alpha and foreground layers of the selected people, frame by frame."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from hvx.ops.filters import blur_images
from hvx.ops.matting import Matting, downsample_images
from hvx.results.volumes import Volumes, render_label_images

type Slices = tuple[slice, slice]


class Cutout(NamedTuple):
    """One frame's layers. `foreground` and `source` are (3, H, W), in the input's color space.

    `alpha` is (H, W), after `choke` and `feather`; `raw_alpha` is before them.
    """

    alpha: NDArray[np.uint8]
    foreground: NDArray
    source: NDArray
    raw_alpha: NDArray[np.uint8]


class CutoutExtractor:
    """Mattes consecutive frames, from the union of the masks, so adjacent people have no seam."""

    def __init__(
        self,
        volumes: Volumes,
        choke: float,
        feather: float,
        max_value: int = 255,
        is_rgb: bool = False,
    ) -> None:
        self._volumes, self._choke, self._feather = volumes, choke, feather
        self._shot_starts, self._matting = set(volumes.shots), Matting(max_value, is_rgb)

    @torch.inference_mode()
    def extract_cutout(self, frame: int, planes: list[NDArray]) -> Cutout:
        """`planes` are Y, Cb and Cr, or R, G and B, all at full resolution."""
        if frame in self._shot_starts:
            self._matting = Matting(self._matting.max_value, self._matting.is_rgb)
        # torch supports few operations on uint16.
        source = np.empty((3, *planes[0].shape), np.uint8 if planes[0].itemsize == 1 else np.int16)
        source[0], source[1], source[2] = planes
        mask = torch.from_numpy(render_label_images(self._volumes, [frame], np.bool_))
        opacity, colors = self._matting.process_frame(mask, torch.from_numpy(source)[None])
        # Clip three levels of noise at each end, so that the background is exactly transparent.
        alpha = raw_alpha = (opacity[0] * 261).sub_(2.5).clamp_(0, 255).byte().numpy()
        foreground = colors[0].numpy()
        if self._choke or self._feather:
            alpha = self._adjust_edges(raw_alpha, foreground)
        return Cutout(alpha, foreground, source, raw_alpha)

    def _adjust_edges(self, raw_alpha: NDArray[np.uint8], foreground: NDArray) -> NDArray[np.uint8]:
        """Return alpha after `choke` and `feather`, and extend `foreground` to its support."""
        alpha, radius = raw_alpha.copy(), 2 * self._feather + 4
        for roi, tile in _find_edge_tiles(raw_alpha, math.ceil(self._choke + radius)):
            roi_alpha = _erode_alpha(raw_alpha[roi], self._choke)
            if self._feather:
                gaussian = ImageFilter.GaussianBlur(self._feather / 2)
                roi_alpha = np.asarray(Image.fromarray(roi_alpha).filter(gaussian))
            alpha[roi][tile] = roi_alpha[tile]
            # Where feathering has extended alpha, the source's colors would form a halo.
            if (is_extended := (roi_alpha[tile] > 0) & (raw_alpha[roi][tile] == 0)).any():
                colors = foreground[:, *roi]
                extrapolated = blur_weighted_colors(colors, raw_alpha[roi], radius)
                np.copyto(colors[:, *tile], extrapolated[:, *tile], where=is_extended)
        return alpha


def _find_edge_tiles(alpha: NDArray[np.uint8], margin: int) -> Iterator[tuple[Slices, Slices]]:
    """For each tile near an edge, yield its ROI including `margin`, and its slices in that ROI."""
    size = max(128, 8 * margin)
    for y, x in product(*(range(0, length, size) for length in alpha.shape)):
        top, left = min(y, margin), min(x, margin)
        roi = np.s_[y - top : y + size + margin, x - left : x + size + margin]
        if np.ptp(alpha[roi]):
            yield roi, np.s_[top : top + size, left : left + size]


def _erode_alpha(alpha: NDArray[np.uint8], radius: float) -> NDArray[np.uint8]:
    """Alternate cross and square kernels, which sum to an octagon. `radius` may be fractional."""
    previous = alpha
    for step in range(math.ceil(radius)):
        previous, padded = alpha, np.pad(alpha, 1, "edge")
        rows = np.minimum(np.minimum(padded[:, :-2], padded[:, 2:]), padded[:, 1:-1])
        columns = rows if step % 2 else padded[:, 1:-1]
        alpha = np.minimum(np.minimum(columns[:-2], columns[2:]), rows[1:-1])
    excess = math.ceil(radius) - radius
    return blend_images(previous, alpha, round(255 * excess)) if excess else alpha


def blend_images(front: NDArray, back: NDArray, alpha: NDArray | int) -> NDArray[np.uint8]:
    """Composite uint8 `front` over `back`, with `alpha` from 0 to 255."""
    weight = np.asarray(alpha, np.uint16)
    return ((front * weight + back * (255 - weight) + 127) // 255).astype(np.uint8)


def blur_weighted_colors(colors: NDArray, weights: NDArray[np.uint8], radius: float) -> NDArray:
    """Blur (3, H, W) `colors` over `radius` pixels, by normalized convolution with `weights`."""
    height, width = weights.shape
    # The output is smooth, so subsample by `stride`, then average by `factor`, before blurring.
    stride = max(int(radius / 16), 1)
    factor = max(int(radius / 4 / stride), 1)
    weight = torch.from_numpy(weights[None, ::stride, ::stride].astype(np.float32))
    sums = torch.cat([torch.from_numpy(colors[:, ::stride, ::stride]) * weight, weight])
    padding = (0, -sums.shape[2] % factor, 0, -sums.shape[1] % factor)
    sums = downsample_images(F.pad(sums, padding, "replicate"), factor, sums.dtype)
    radius /= stride * factor
    near, far = blur_images(sums, radius), blur_images(sums, 4 * radius)
    sums = near + 1e-3 * far + 1e-6 * sums.mean((1, 2), True)
    blurred = sums[None, :3] / sums[3].clamp(min=1e-12) + 0.5
    # Upsampling is several times faster in uint8 than in float32.
    blurred = blurred.byte() if colors.itemsize == 1 else blurred
    blurred = F.interpolate(blurred, scale_factor=stride * factor, mode="bilinear")
    return blurred[0, :, :height, :width].numpy().astype(colors.dtype, copy=False)
