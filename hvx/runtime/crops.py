"""Sample crops from the ROIs of frames.

ROIs differ in size. A CPU resizes each separately. On a GPU the kernel launches would dominate, so
ROIs are padded to one size and resized by matrix products.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvx.boxes import Rois

# Up to this many ROIs need fewer kernel launches without padding.
_MAX_UNPADDED_ROIS = 4
# The limit on padded ROIs and their frames in one batch.
_MAX_PADDED_BYTES = 384 << 20


def sample_crops(frames: Sequence[Tensor], rois: Rois, size: Sequence[int]) -> Tensor:
    """Sample one (4,) ROI from each uint8 (3, H, W) frame, as (N, 3, *size) in [0, 1]."""
    crops = torch.empty(len(frames), 3, *size, device=frames[0].device)
    if should_pad(frames):
        for batch in split_padded_batches(frames, rois):
            shapes = get_roi_shapes(rois[batch])
            rows, columns = compute_resize_weights(shapes, np.array([size]), crops.device)
            resized = _round_pixels(gather_rois(frames[batch], rois[batch]).float() @ columns.mT)
            crops[batch] = _round_pixels(rows @ resized)
    else:
        for crop, frame, (x0, y0, x1, y1) in zip(crops, frames, rois.tolist(), strict=True):
            crop.copy_(_resize_pixels(frame[None, :, y0:y1, x0:x1], *size)[0])
    return crops.div_(255)


def _resize_pixels(pixels: Tensor, height: int, width: int) -> Tensor:
    resize = partial(F.interpolate, mode="bilinear", antialias=True)
    if pixels.is_cpu:
        return resize(pixels.contiguous(memory_format=torch.channels_last), (height, width))
    resized_rows = _round_pixels(resize(pixels.float(), (pixels.shape[2], width)))
    return _round_pixels(resize(resized_rows, (height, width)))


def _round_pixels(pixels: Tensor) -> Tensor:
    """Round as the CPU's uint8 resize does, so that colors fall in the same bins on a GPU."""
    return pixels.add_(0.5).floor_()


def should_pad(frames: Sequence[Tensor]) -> bool:
    return not frames[0].is_cpu and len(frames) > _MAX_UNPADDED_ROIS


def get_roi_shapes(rois: Rois) -> NDArray[np.integer]:
    """Return the (N, 2) heights and widths."""
    return rois[:, [3, 2]] - rois[:, [1, 0]]


def split_padded_batches(frames: Sequence[Tensor], rois: Rois) -> list[slice]:
    """Split `rois` into batches whose memory is bounded after padding."""
    if not should_pad(frames):
        return [slice(n, n + 1) for n in range(len(rois))]
    roi_bytes = 12 * int(get_roi_shapes(rois).max(0).prod()) + 2 * frames[0].numel()
    batch_size = max(_MAX_PADDED_BYTES // roi_bytes, 1)
    return [slice(start, start + batch_size) for start in range(0, len(rois), batch_size)]


def gather_rois(frames: Sequence[Tensor], rois: Rois) -> Tensor:
    """Return uint8 (N, 3, h, w): each ROI at the top left, padded with its frame's pixels."""
    if len(frames) == 1:
        x0, y0, x1, y1 = rois[0].tolist()
        return frames[0][None, :, y0:y1, x0:x1]
    unique_frames = {id(frame): frame for frame in frames}
    frame_indices = {key: n for n, key in enumerate(unique_frames)}
    (height, width), (_, bottom, right) = get_roi_shapes(rois).max(0), frames[0].shape
    coordinates = [
        np.array([[frame_indices[id(frame)]] for frame in frames]),
        (rois[:, 1:2] + np.arange(height)).clip(max=bottom - 1),
        (rois[:, 0:1] + np.arange(width)).clip(max=right - 1),
    ]
    indices = upload_tensor(torch.from_numpy(np.concatenate(coordinates, 1)), frames[0].device)
    n, y, x = indices.split([1, int(height), int(width)], 1)
    # In one step, CUDA would write out three indices for every pixel.
    rows = torch.stack(list(unique_frames.values()))[n, :, y].transpose(1, 2)
    return rows.gather(3, x[:, None, None].expand(*rows.shape[:3], -1))


def compute_resize_weights(
    source: NDArray[np.integer],
    target: NDArray[np.integer],
    device: torch.device,
    antialias: NDArray[np.bool_] | bool = True,
) -> list[Tensor]:
    """Return the (N, 1, target, source) bilinear weights of the rows, and those of the columns.

    `source` and `target` are (N, 2) or (1, 2) heights and widths, padded to their maximum.
    """
    scale = source / target
    radius = np.where(np.reshape(antialias, (-1, 1)), scale.clip(min=1), 1)
    parameters = np.stack(np.broadcast_arrays(source, scale, radius), dtype=np.float32)
    by_axis = upload_tensor(torch.from_numpy(parameters), device)[..., None, None, None].unbind(2)
    weights = []
    for (length, step, support), *sizes in zip(by_axis, source.max(0), target.max(0), strict=True):
        pixels, centers = (torch.arange(0.5, int(n), device=device) for n in sizes)
        kernel = (support - (pixels - centers[:, None] * step).abs_()).relu_().mul_(pixels < length)
        weights.append(kernel.div_(kernel.sum(-1, keepdim=True).clamp_(min=1e-6)))
    return weights


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Move `tensor` to `device` without blocking the host."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download_tensor(tensor: Tensor) -> Tensor:
    """Copy `tensor` to the host. Pinned memory is fast but limited: clone to keep a result."""
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
