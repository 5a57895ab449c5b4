"""The template bank: silhouettes, each resized to fill its bounding box."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hvx.errors import HvxError
from hvx.ops import mask_boxes, redistance, resample
from hvx.paper.body import draw_bodies

TEMPLATE_COUNT = 100
_SIZE = (96, 48)


def create_templates(masks: Tensor) -> Tensor:
    """Convert (N, H, W) non-empty bool masks to (N, 96, 48) templates from 0 to 1."""
    return resample(masks.float(), mask_boxes(masks), _SIZE)


def load_bank(path: str | None) -> Tensor:
    """Return the templates in the file `path`, or those of the body model if it is None."""
    if path is None:
        return create_templates(draw_bodies(TEMPLATE_COUNT, torch.Generator().manual_seed(0)) > 0)
    try:
        return load_file(Path(path).expanduser())["templates"]
    except (OSError, SafetensorError, KeyError) as error:
        raise HvxError(
            f"cannot read templates.bank={path} ({error}): create it with python -m hvx.templates"
        ) from error


def save_bank(templates: Tensor, path: Path) -> None:
    save_file({"templates": templates.contiguous()}, path)


def align_templates(templates: Tensor, boxes: Tensor, size: tuple[int, int], band: int) -> Tensor:
    """Return (K, N, *size) level sets: each template in each of K normalized `boxes`."""
    height, width = templates.shape[-2:]
    low, extent = boxes[:, :2].repeat(1, 2), (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    roi = (boxes.new_tensor([0, 0, 1, 1]) - low) / extent * boxes.new_tensor([width, height] * 2)
    aligned = resample(F.pad(templates, (1, 1, 1, 1)), roi[:, None] + 1, size)
    return redistance(aligned - 0.5, band)
