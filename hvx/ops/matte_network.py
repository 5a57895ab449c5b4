"""Estimate alpha from the compositing equation, I = αF + (1 − α)B, with a small network.

Each pair of estimates of the foreground F and the background B gives a candidate α. The best
depends on contrast, texture and motion, so the network weights the candidates per cell. Its inputs
are color differences, never absolute colors. `training/matte.py` trains its weights.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from torch import Tensor

from hvx.ops.band import CELL_SIZE, Band, average_rows, gather_rows

WEIGHTS_PATH = Path(__file__).with_name("matte.safetensors")
# Loaded at import, because torch.compile cannot trace file I/O.
_ARRAYS = load_file(WEIGHTS_PATH)
# The variance of sensor and codec noise, in Y, Cb and Cr.
_NOISE_VARIANCE = 1e-4
# The minimum temporal update rate of alpha, so that errors and slow drift decay on static edges.
MIN_UPDATE_RATE = 0.12

Weights = dict[str, Tensor]


class MatteFeatures(NamedTuple):
    """The network's inputs for one frame. Colors are YCbCr."""

    colors: Tensor  # (3, P, N)
    pixel_cues: Tensor  # (10, P, N); row 0 is the blurred mask, row 7 the frame difference
    cell_cues: Tensor  # (9, N); row 1 is the contrast, row 5 is 3 × the background's difference
    side_colors: Tensor  # (6, N), the mean colors deep inside and far outside the mask
    precision: Tensor  # (3, N), the inverse of those colors' variance


class AlphaEstimate(NamedTuple):
    alpha: Tensor  # (P, N), unclamped
    first_alpha: Tensor  # the same from the first of the two passes
    gate: Tensor  # (3, N), for `stabilize_alpha`
    side_colors: Tensor  # (6, N), F and B at the edge
    local_colors: Tensor  # (6, P, N), the same for each pixel


def compute_features(
    band: Band, current: Tensor, previous: Tensor, plate: Tensor, depth: Tensor, recency: Tensor
) -> MatteFeatures:
    """Compute the network's inputs from the band's pixels.

    Args:
        current, previous: (4, P, N), the colors and the blurred mask of two consecutive frames.
        plate: (3, P, N), the clean plate: the background as last observed.
        depth: (N,), the signed distance to the contour in cells, positive inside.
        recency: (N,), from 1 for a plate observed in the previous frame to 0 for none.
    """
    colors, mask, change = current[:3], current[3], current - previous
    difference = _measure_color_distance(change[:3])
    coverage = mask.mean(0)
    # Deeper cells have less mixed colors. The coverage term handles thin limbs, which have none.
    purity = torch.stack([depth, -depth]).sub(1).clamp(0, 3).square()
    purity = purity + 0.02 * torch.stack([coverage, 1 - coverage]).square().square() + 1e-7
    powers = [colors.mean(1), colors.square().mean(1), difference.mean(0, keepdim=True)]
    moments = torch.cat([*powers, torch.ones_like(coverage)[None]])
    sums = band.blur_cells((purity[:, None] * moments).flatten(0, 1), 4).unflatten(0, (2, 8))
    means, squares, mean_difference = (sums[:, :7] / sums[:, 7:]).split(3, 1)
    variance = (squares - means.square()).clamp(min=0)
    precision = (variance.sum(0) + _NOISE_VARIANCE).reciprocal()

    side_colors = means.flatten(0, 1)
    fg, bg = band.upsample_cells(side_colors).split(3)
    from_plate, to_fg = colors - plate, fg - plate
    pixel_cues = [
        mask - 0.5,
        recency * (_project_color(from_plate, to_fg, to_fg, 20 * _NOISE_VARIANCE) - 0.5),
        recency * (1 - _measure_color_distance(from_plate)),
        *_compute_candidates(colors, fg, bg, precision),
        difference,
        change[3],
        (change[0] * (fg[0] - bg[0]).mul(150).clamp(-10, 10)).clamp(-1, 1),
    ]
    contrast = means[0] - means[1]
    cell_cues = [
        _measure_color_distance(contrast),
        (contrast.square() * precision).sum(0).log1p() / 3,
        *_compress_distance(variance.sum(1)),
        *(3 * mean_difference[:, 0]),
        recency,
        recency * _measure_color_distance(to_fg.mean(1)),
        depth / 3,
    ]
    cues = torch.stack(pixel_cues), torch.stack(cell_cues)
    return MatteFeatures(colors, *cues, side_colors, precision)


def _compress_distance(squared: Tensor) -> Tensor:
    """Map a squared distance between colors into (0, 1), most finely where it is small."""
    length = (squared + 1e-6).sqrt()
    return length / (length + 0.08)


def _compute_dot(first: Tensor, second: Tensor) -> Tensor:
    """Return `(first * second).sum(0)`, in a third of its time."""
    total = first[0] * second[0]
    for channel in range(1, len(first)):
        total = torch.addcmul(total, first[channel], second[channel])
    return total


def _measure_color_distance(difference: Tensor) -> Tensor:
    return _compress_distance(_compute_dot(difference, difference))


def _project_color(offset: Tensor, line: Tensor, weighted: Tensor, damping: float) -> Tensor:
    """Return the position of `offset` along a color `line`; 0.5 if the line is too short."""
    numerator = _compute_dot(offset, weighted) + damping / 2
    return (numerator / (_compute_dot(line, weighted) + damping)).clamp(-0.5, 1.5)


def _compute_candidates(colors: Tensor, fg: Tensor, bg: Tensor, precision: Tensor) -> list[Tensor]:
    """Return alpha candidates, including one from luma alone: video subsamples chroma."""
    offset, line = colors - bg, fg - bg
    return [
        _project_color(offset, line, line * precision[:, None], 0.3) - 0.5,
        _project_color(offset[:1], line[:1], line[:1], 10 * _NOISE_VARIANCE) - 0.5,
        _measure_color_distance(offset) - 0.5,
        _measure_color_distance(colors - fg) - 0.5,
    ]


def estimate_alpha(band: Band, features: MatteFeatures, weights: Weights) -> AlphaEstimate:
    """Estimate alpha, re-estimate F and B from the pixels near 0 or 1, and estimate alpha again."""
    colors, cues, cell_cues, side_colors, precision = features

    def apply_linear(name: str, rows: Tensor) -> Tensor:
        weight = weights[f"{name}.weight"]
        return F.linear(rows.to(weight.dtype), weight, weights[f"{name}.bias"])

    def apply_residual(name: str, rows: Tensor, indices: Tensor) -> Tensor:
        patches = gather_rows(apply_linear(f"{name}.squeeze", rows), indices).flatten(1)
        return rows + apply_linear(f"{name}.mix", apply_linear(name, patches).relu_())

    def apply_head(name: str, rows: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates' weighted sum plus a per-pixel offset, and the other outputs."""
        outputs = apply_linear(name, rows).T.contiguous()
        offsets, gains, rest = outputs.tensor_split([CELL_SIZE**2, CELL_SIZE**2 + len(candidates)])
        return (band.upsample_cells(gains) * candidates).sum(0) + offsets + 0.5, rest

    rows = apply_linear("embed", torch.cat([cues.flatten(0, 1), cell_cues]).T)
    rows = apply_residual("first", rows, band.neighbors)
    rows = apply_residual("second", rows, band.dilated_neighbors)
    first_alpha, _ = apply_head("rough", rows, cues[:7])

    clamped = first_alpha.clamp(0, 1)
    side_colors = estimate_side_colors(band, colors, clamped, side_colors)
    local_colors = band.upsample_cells(side_colors)
    centered = clamped - 0.5
    candidates = _compute_candidates(colors, local_colors[:3], local_colors[3:], precision)
    refined_cues = torch.stack([centered, *candidates])
    contrast = _measure_color_distance(side_colors[:3] - side_colors[3:])
    rows = rows + apply_linear("again", torch.cat([refined_cues.flatten(0, 1), contrast[None]]).T)
    rows = apply_residual("third", rows, band.dilated_neighbors)
    rows = apply_residual("fourth", rows, band.neighbors)
    alpha, gate = apply_head("fine", rows, torch.cat([refined_cues, cues[:2]]))
    return AlphaEstimate(alpha + (clamped - 0.5), first_alpha, gate, side_colors, local_colors)


def estimate_side_colors(band: Band, colors: Tensor, alpha: Tensor, fallback: Tensor) -> Tensor:
    """Return the (6, N) colors of the nearest opaque and the nearest transparent pixels."""
    purity = torch.stack([alpha, 1 - alpha]).square().square().square()
    sums = torch.cat([(purity[:, None] * colors).mean(2).flatten(0, 1), purity.mean(1)])
    sums = band.blur_cells(sums, 2)
    total = (sums[:6] + 1e-3 * fallback).unflatten(0, (2, 3))
    return (total / (sums[6:, None] + 1e-3)).flatten(0, 1)


def stabilize_alpha(band: Band, alpha: Tensor, previous: Tensor, gate: Tensor) -> Tensor:
    """Interpolate from the `previous` alpha to `alpha`, at a rate that `gate` controls."""
    change = alpha - previous
    # Motion is coherent along the contour, whereas noise averages out.
    coherent = average_rows(change.mean(0)[:, None], band.neighbors)
    coherent = average_rows(coherent, band.dilated_neighbors)[:, 0]
    logits = gate[0] + gate[1] * change.abs() + gate[2] * (10 * coherent).abs().tanh()
    return previous + change * (MIN_UPDATE_RATE + (1 - MIN_UPDATE_RATE) * (4 * logits).sigmoid())


def _convert_weights(dtype: torch.dtype, device: torch.device) -> Weights:
    return {name: torch.from_numpy(array).to(device, dtype) for name, array in _ARRAYS.items()}


# A tensor created in inference mode could not join a later call's autograd graph.
_get_cached_weights = cache(torch.inference_mode(False)(_convert_weights))


def get_weights(dtype: torch.dtype, device: torch.device, use_cache: bool) -> Weights:
    """Return the shipped weights, cached for later calls if `use_cache`."""
    use_cache = use_cache and not torch.compiler.is_compiling()
    return (_get_cached_weights if use_cache else _convert_weights)(dtype, device)
