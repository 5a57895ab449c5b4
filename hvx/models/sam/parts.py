"""The weights of SAM 2.1, as five networks and a few constants."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hvx.models import weights
from hvx.models.sam.decoder import MaskDecoder
from hvx.models.sam.encoder import CropEncoder
from hvx.models.sam.memory import MemoryReader, MemoryWriter


class SamParts(nn.Module):
    """Reuses the modules of a transformers `Sam2VideoModel`, for crops up to `size`.

    Each part maps tensors to tensors, so an engine can export it.

    Args:
        slots: the number of memories that it attends to. More than three gain almost nothing.
    """

    def __init__(self, model: Any, size: Sequence[int], slots: int) -> None:
        super().__init__()
        canvas, prompts = max(model.config.image_size, *size), model.prompt_encoder
        self.no_memory = nn.Buffer(model.no_memory_embedding[0, 0].data)
        self.no_pointer = nn.Buffer(model.no_object_pointer[0].data)
        self.no_mask = nn.Buffer(prompts.no_mask_embed.weight[0].data)
        self.occluded = nn.Buffer(model.occlusion_spatial_embedding_parameter[0].data)
        embeddings = [prompts.not_a_point_embed.weight, prompts.point_embed.weight]
        self.label_embeddings = nn.Buffer(torch.cat(embeddings).data)
        self.frequencies = nn.Buffer(prompts.shared_embedding.positional_embedding * 2 / canvas)
        cells = torch.arange(8, canvas, 16) - canvas / 2
        centers = torch.stack(torch.meshgrid(cells, cells, indexing="xy"), -1)

        self.encoder = CropEncoder(model, canvas)
        self.memory_reader = MemoryReader(model, slots, canvas)
        self.decoder = MaskDecoder(model, encode_positions(centers, self.frequencies))
        self.memory_writer = MemoryWriter(model)
        self.mask_encoder = prompts.mask_embed

    @classmethod
    def load_pretrained(cls, name: str, size: Sequence[int], slots: int) -> Self:
        from transformers import Sam2VideoModel

        return cls(weights.load_model(Sam2VideoModel, name), size, slots)


def encode_positions(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Return SAM's encoding of (..., 2) x and y, in pixels from the crop's center."""
    phase = 2 * torch.pi * positions @ frequencies.float()
    return torch.cat([phase.sin(), phase.cos()], -1).to(frequencies.dtype)
