"""Alpha mattes and foreground colors from binary masks."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops import matte_network
from hvx.ops.band import CELL_SIZE, Band, gather_values
from hvx.ops.checks import check_tensor, check_unit_range, promote_floats
from hvx.ops.distance import distance_to
from hvx.ops.filters import resize_images

# Frames are downsampled by an integer factor to about this many pixels on the short side.
_WORKING_SIDE = 540
# The band's extent in cells. Hair extends further outward than a mask's error does inward.
_OUTER_CELLS, _INNER_CELLS = 5, 3
# Cells at least this far outside the mask are treated as pure background.
_BACKGROUND_CELLS = 4
# The maximum depth of a thin and of a thick body, in blocks of 2×2 cells.
_THIN_DEPTH, _THICK_DEPTH = 5, 9
# The contrast cue where F and B are 1 and 4.5 standard deviations apart.
_LOW_CONTRAST, _HIGH_CONTRAST = 0.2, 1.0
# The minimum color distance between F and B for a visible edge.
_MIN_EDGE_DISTANCE = 0.03
# Alpha below this is more often codec blur than hair. From twice this, alpha is unchanged.
_MIN_ALPHA = 0.04


@promote_floats
def matte(masks: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate alpha and foreground colors from binary masks.

    `alpha * foreground + (1 - alpha) * background` then contains none of the old background.
    Both are estimated in a band around each contour, about 16 pixels outward and 8 inward for
    every 540 of the frame's short side. Elsewhere they equal the mask and the frame.

    Frames are processed in order: earlier ones stabilize the edge and provide a clean plate.

    Args:
        masks: (..., T, H, W) bool, or floats in [0, 1], which are thresholded at 0.5.
        frames: (..., T, 3, H, W) RGB in [0, 1].

    Returns:
        alpha (..., T, H, W) and foreground (..., T, 3, H, W), both in [0, 1].

    Example:
        >>> truth = ((torch.arange(64.0) - 28) / 8).clamp(0, 1).expand(1, 64, 64)
        >>> frames = (0.9 - 0.8 * truth).expand(1, 3, 64, 64)  # dark, fading into a light wall
        >>> alpha, foreground = matte(truth > 0.5, frames)
        >>> bool((alpha - truth).abs().max() < 0.1), bool(foreground[..., 30:].max() < 0.2)
        (True, True)
    """
    check_tensor("masks", masks, "T", "H", "W", floating=False)
    *batch, count, height, width = masks.shape
    check_tensor("frames", frames, count, 3, height, width)
    if frames.shape[:-4] != masks.shape[:-3]:
        raise ValueError(f"frames of shape {tuple(frames.shape)} must have batch shape {(*batch,)}")
    check_unit_range("frames", frames)
    if masks.is_floating_point():
        check_unit_range("masks", masks)
        masks = masks > 0.5
    elif masks.dtype != torch.bool:
        raise TypeError(f"masks must be a bool or floating-point tensor, not {masks.dtype}")
    if not masks.numel():
        return frames.sum(-3), frames.clone()

    matting = Matting()
    mask_steps = masks.reshape(-1, count, height, width).unbind(1)
    frame_steps = frames.reshape(-1, count, 3, height, width).unbind(1)
    alpha = frames.new_empty(math.prod(batch), count, height, width)
    foreground = frames.new_empty(len(alpha), count, 3, height, width)
    # Preallocation lets each step reuse the previous step's memory, which avoids page faults.
    for index, pair in enumerate(zip(mask_steps, frame_steps, strict=True)):
        alpha[:, index], colors = matting.process_frame(*pair)
        foreground[:, index] = colors.clamp_(0, 1)
    return alpha.view(masks.shape), foreground.view(frames.shape)


class BandInputs(NamedTuple):
    """One frame's band, at the working resolution."""

    band: Band
    pixel_indices: Tensor  # (P, N), into the flattened frames
    mask: Tensor  # (P, N), the mask's coverage of each pixel
    blend_weight: Tensor  # (P, N), from 1 to 0 at the band's border, where alpha equals the mask
    thickness: Tensor  # (N,), from 0 near a thin body to 1 near a thick one
    reset_weight: Tensor  # (N,), 1 where the contour moved too far to reuse the previous alpha
    static_weight: Tensor  # (P, N), 1 where the body's texture is static, even if its mask changed
    features: matte_network.MatteFeatures

    def blend_with_mask(self, alpha: Tensor) -> Tensor:
        return torch.lerp(self.mask, alpha, self.blend_weight)


class Matting:
    """Streaming `matte`, for a video of any length. Create a new instance after a shot cut.

    Images are RGB or YCbCr, from 0 to `max_value`, and may have an integer dtype.
    """

    def __init__(self, max_value: float = 1, is_rgb: bool = True) -> None:
        self.max_value, self.is_rgb = max_value, is_rgb
        # The previous images and blurred masks at working resolution: (3, B, H, W), (1, B, H, W).
        self.previous: tuple[Tensor, Tensor] | None = None
        self.alpha: Tensor | None = None
        self.depth: Tensor | None = None
        # The clean plate (the background as last observed), and its recency in each cell.
        self.plate: tuple[Tensor, Tensor] | None = None

    def process_frame(self, masks: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float alpha of (B, H, W) masks, and (B, 3, H, W) images of the foreground."""
        height, width = masks.shape[1:]
        scale = max(math.floor(min(height, width) / _WORKING_SIDE + 0.5), 1)
        side = CELL_SIZE * scale
        masks, images = masks[None].to(torch.uint8), images.transpose(0, 1)
        if height % side or width % side:
            margins = (0, -width % side, 0, -height % side)
            masks, images = (F.pad(tensor, margins, "replicate") for tensor in (masks, images))
        masks, images = masks.contiguous(), images.contiguous()
        dtype = images.dtype if images.is_floating_point() else torch.float32
        coverage = downsample_images(masks, scale, dtype)
        resized = downsample_images(images, scale, dtype, self.max_value)
        inputs = self.extract_band_inputs(coverage, resized)
        band, indices = inputs.band, inputs.pixel_indices

        weights = matte_network.get_weights(dtype, images.device, type(images) is Tensor)
        estimate = matte_network.estimate_alpha(band, inputs.features, weights)
        alpha, _, gate, side_colors, local_colors = estimate
        alpha = torch.minimum(alpha, 2 * (alpha - _MIN_ALPHA)).clamp(0, 1)
        if self.alpha is not None:
            previous = gather_values(self.alpha, indices)[0]
            stabilized = matte_network.stabilize_alpha(band, alpha, previous, gate)
            stabilized = torch.lerp(stabilized, alpha, inputs.reset_weight)
            static = torch.lerp(previous, alpha, matte_network.MIN_UPDATE_RATE)
            alpha = torch.lerp(stabilized, static, inputs.static_weight)
        alpha = inputs.blend_with_mask(_constrain_alpha(inputs, alpha, side_colors))
        self.alpha = full_alpha = _scatter_values(coverage, indices, alpha[None])

        colors, weight = inputs.features.colors, inputs.blend_weight
        if scale > 1:
            indices = band.get_pixel_indices(side, images.shape[-1])
        pixels = gather_values(images, indices).to(dtype)
        if scale > 1:
            colors = self._convert_to_ycbcr(pixels / self.max_value)
            alpha, weight = _upsample_alpha(inputs, alpha, side_colors, colors, side)
            full_alpha = _scatter_values(masks.to(dtype), indices, alpha[None])
            local_colors = band.upsample_cells(side_colors, side)
        shift = _unmix_colors(colors, alpha, local_colors[:3], local_colors[3:])
        shift = shift * weight.sign()
        pixels = pixels.add(_convert_to_rgb(shift) if self.is_rgb else shift, alpha=self.max_value)
        pixels = pixels if images.is_floating_point() else pixels.round().clamp(0, self.max_value)
        foreground = _scatter_values(images, indices, pixels.to(images.dtype)).transpose(0, 1)
        return full_alpha[0, :, :height, :width], foreground[..., :height, :width]

    def extract_band_inputs(self, masks: Tensor, images: Tensor) -> BandInputs:
        """Update the state from working-resolution (1, B, H, W) masks and (3, B, H, W) images."""
        coverage = downsample_images(masks, CELL_SIZE, masks.dtype)[0]
        inward, outward = distance_to(torch.stack([coverage < 1, coverage > 0]), _OUTER_CELLS + 1)
        depth = (inward.clamp(max=_INNER_CELLS + 1) - outward).to(masks.dtype)
        band = Band.from_mask((depth > -_OUTER_CELLS) & (depth < _INNER_CELLS))
        indices = band.get_pixel_indices(CELL_SIZE, masks.shape[-1])
        cell_depth = depth.take(band.cells)

        plate, recency = self.plate or (images.clone(), torch.zeros_like(coverage))
        blurred = _blur_masks(masks)

        def gather_pixels(colors: Tensor, blurred: Tensor) -> Tensor:
            coverage = gather_values(blurred, indices).to(masks) / 81
            return torch.cat([self._convert_to_ycbcr(gather_values(colors, indices)), coverage])

        current = gather_pixels(images, blurred)
        previous = gather_pixels(*(self.previous or (images, blurred)))
        background = self._convert_to_ycbcr(gather_values(plate, indices))
        features = matte_network.compute_features(
            band, current, previous, background, cell_depth, recency.take(band.cells)
        )

        # A running mean suppresses noise, and hair that enters a cell before the mask does.
        is_background = depth <= -_BACKGROUND_CELLS
        rate = (is_background * (1 - 0.7 * recency)).repeat_interleave(CELL_SIZE, -1)[:, :, None]
        old, new = (tensor.unflatten(2, (-1, CELL_SIZE)) for tensor in (plate, images))
        plate = old.lerp(new, rate) if torch.is_grad_enabled() else old.lerp_(new, rate)
        self.plate = plate.flatten(2, 3), (0.99 * recency).masked_fill(is_background, 1)
        old_depth = (depth if self.depth is None else self.depth).take(band.cells)
        self.previous, self.depth = (images, blurred), depth

        margin = torch.minimum(cell_depth + _OUTER_CELLS, _INNER_CELLS - cell_depth)
        weight = (band.upsample_cells(2 * margin[None] - 2.1)[0] * (margin > 0)).clamp(0, 1)
        reset = ((cell_depth - old_depth).abs() / 2 - 1).clamp(0, 1)
        is_interior = torch.minimum(cell_depth, old_depth) >= 2
        static = _detect_static_pixels(band, features, previous[0], is_interior)
        mask = gather_values(masks, indices)[0]
        thickness = _measure_thickness(coverage).take(band.cells)
        return BandInputs(band, indices, mask, weight, thickness, reset, static, features)

    def _convert_to_ycbcr(self, colors: Tensor) -> Tensor:
        if not self.is_rgb:
            return colors
        red, green, blue = colors
        luma = (0.2126 * red).add(green, alpha=0.7152).add(blue, alpha=0.0722)
        return torch.stack([luma, (blue - luma) / 1.8556, (red - luma) / 1.5748])


def _convert_to_rgb(colors: Tensor) -> Tensor:
    luma, blue, red = colors
    green = luma.sub(blue, alpha=0.1873).sub(red, alpha=0.4681)
    return torch.stack([luma.add(red, alpha=1.5748), green, luma.add(blue, alpha=1.8556)])


def downsample_images(
    images: Tensor, factor: int, dtype: torch.dtype, max_value: float = 1
) -> Tensor:
    """Average blocks of `factor`² pixels. Several times as fast as `avg_pool2d` on the CPU."""
    total = images
    for dim in (-2, -1) if factor > 1 else ():
        first, second, *rest = total.unflatten(dim, (-1, factor)).unbind(dim)
        total = first.to(dtype) + second
        for part in rest:
            total += part
    return total.to(dtype) if factor * max_value == 1 else total.to(dtype) / (factor**2 * max_value)


def _scatter_values(images: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return a copy of (C, ...) `images` with `values` at `indices`: undo `gather_values`."""
    flat = indices.flatten().expand(len(images), -1)
    return images.flatten(1).scatter(1, flat, values.flatten(1)).view(images.shape)


def _measure_thickness(coverage: Tensor) -> Tensor:
    """Return the thickness of the body near each of (B, h, w) cells, from 0 to 1."""
    inside = distance_to(F.avg_pool2d(coverage[:, None], 2, ceil_mode=True) < 0.5, _THICK_DEPTH)
    max_depth = F.max_pool2d(inside.to(coverage.dtype), 2, ceil_mode=True)
    # This dilation extends from a thick body's center to the band's outer border.
    max_depth = F.max_pool2d(F.max_pool2d(max_depth, (15, 1), 1, (7, 0)), (1, 15), 1, (0, 7))
    thickness = (max_depth - _THIN_DEPTH).relu() / (_THICK_DEPTH - _THIN_DEPTH)
    return resize_images(thickness, (coverage.shape[1], coverage.shape[2]))


def _detect_static_pixels(
    band: Band, features: matte_network.MatteFeatures, previous: Tensor, inside: Tensor
) -> Tensor:
    """Return (P, N): 1 where the texture of the nearest cells `inside` the body is static.

    Frame difference over texture approximates the speed in pixels. A textureless body gives 0.
    """
    luma = features.colors[0]
    change, texture = (luma - previous).abs().mean(0), (luma - luma.mean(0)).abs().mean(0)
    sums = band.blur_cells(torch.stack([change + 2e-4, texture]) * inside, 4) + 1e-12
    static_weight = ((0.45 - sums[0] / sums[1]) / 0.25).clamp(0, 1)
    # A hand that passes a static body has a larger frame difference than the background.
    excess_change = features.pixel_cues[7].mean(0) - features.cell_cues[5] / 3
    return band.upsample_cells((static_weight * ((0.4 - excess_change) / 0.2).clamp(0, 1))[None])[0]


def _blur_masks(masks: Tensor) -> Tensor:
    """Blur (1, B, H, W) masks with a 5×5 kernel, as uint8 from 0 to 81."""
    sums = F.pad((masks > 0.5).to(torch.uint8), (2, 2, 2, 2), "replicate")
    for dim in (-2, -2, -1, -1):
        first, second, third = (sums.narrow(dim, start, sums.shape[dim] - 2) for start in range(3))
        sums = first + second + third
    return sums


def _constrain_alpha(inputs: BandInputs, alpha: Tensor, side_colors: Tensor) -> Tensor:
    """Constrain alpha to the blurred mask, unless the body is thick or the contrast is high.

    On a distant person, both the hair and the mask's error are rarely several pixels wide.
    """
    contrast = inputs.features.cell_cues[1]
    blurred = (inputs.features.pixel_cues[0] * (81 / 79) + 0.5).clamp(0, 1)
    network_weight = inputs.thickness * (contrast / _LOW_CONTRAST).clamp(max=1)
    network_weight = torch.maximum(network_weight, (contrast - _HIGH_CONTRAST) * 2.5)
    edge_weight = (side_colors[:3] - side_colors[3:]).square().sum(0) / _MIN_EDGE_DISTANCE**2
    weights = torch.stack([network_weight, edge_weight]).clamp(max=1)
    network_weight, edge_weight = inputs.band.upsample_cells(weights)
    constrained = alpha.clamp((blurred - 0.6) / 0.4, blurred / 0.4)
    return torch.lerp(blurred, torch.lerp(constrained, alpha, network_weight), edge_weight)


def _upsample_alpha(
    inputs: BandInputs, alpha: Tensor, side_colors: Tensor, colors: Tensor, side: int
) -> tuple[Tensor, Tensor]:
    """Upsample alpha, and add the full-resolution color detail projected on the B-F line."""
    band, line = inputs.band, side_colors[:3] - side_colors[3:]
    weighted = line * inputs.features.precision
    slope = weighted / ((line * weighted).sum(0) + 1)
    projection = (band.upsample_cells(slope) * inputs.features.colors).sum(0)
    alpha, projection = band.upsample_pixels(torch.stack([alpha, projection]), side)
    detail = (band.upsample_cells(slope, side) * colors).sum(0) - projection
    # Where alpha is 0 or 1, the detail is texture of B or F, so it is suppressed.
    alpha = (alpha + detail * (8 * alpha * (1 - alpha)).clamp(max=1)).clamp(0, 1)
    return alpha, inputs.blend_weight.amax(0)


def _unmix_colors(colors: Tensor, alpha: Tensor, foreground: Tensor, background: Tensor) -> Tensor:
    """Return the offset from composited `colors` to foreground colors.

    The residual of the local F and B is assigned to F in proportion to alpha, as in Forte and
    Pitié's blur fusion (ICIP 2021).
    """
    residual = colors - torch.lerp(background, foreground, alpha)
    return torch.addcmul(foreground - colors, residual, alpha)
