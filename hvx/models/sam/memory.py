"""SAM 2.1's memory: its encoder, and attention over a fixed number of slots."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvx.models.sam.encoder import crop_center

POINTER_TOKENS = 4
_ROPE_THETA = 10_000
_POINTER_HORIZON = 15


class MemoryReader(nn.Module):
    """Condition a crop's features on a person's memories.

    A memory is (h·w + 4, 64): a keyframe's encoded mask, then its object pointer. Slot 0 holds
    the prompted frame; slot i holds the keyframe i steps away.
    """

    def __init__(self, model: Any, slots: int, canvas: int) -> None:
        super().__init__()
        self.layers = model.memory_attention.layers
        self.norm = model.memory_attention.layer_norm
        side = canvas // 16

        def compute_sine_encoding(encoding: Any) -> Tensor:
            return encoding((1, 1, side, side), "cpu", torch.float32)[0].permute(1, 2, 0)

        image = 0.1 * compute_sine_encoding(model.vision_encoder.neck.position_encoding)
        self.image_position = nn.Buffer(image.contiguous())

        ages = torch.arange(slots)
        spatial = compute_sine_encoding(model.memory_encoder.position_encoding)[:, :, None]
        temporal = model.memory_temporal_positional_encoding[ages - 1, 0, 0]
        self.memory_position = nn.Buffer(spatial + temporal)
        distance = torch.where(ages == 0, _POINTER_HORIZON, ages) / _POINTER_HORIZON
        phase = distance[:, None] / _ROPE_THETA ** (torch.arange(128) // 2 / 64)
        pointer = model.temporal_positional_encoding_projection_layer(
            torch.cat([phase.sin(), phase.cos()], -1)
        )
        self.pointer_position = nn.Buffer(pointer.repeat(POINTER_TOKENS, 1, 1))

        y, x = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
        positions = torch.stack([x, y], -1)
        angles = (positions[..., None] / _ROPE_THETA ** (torch.arange(64) / 64)).flatten(2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        for layer in self.layers:
            for attention in (layer.self_attn, layer.cross_attn_image):
                _deinterleave_channels(attention.q_proj)
                _deinterleave_channels(attention.k_proj)

    def forward(self, features: Tensor, memories: Tensor) -> Tensor:
        """Map (B, h, w, 256) features and (B, slots, h·w + 4, 64) memories to such features."""
        _, height, width, _ = features.shape
        x = (features + crop_center(self.image_position, (height, width))).flatten(1, 2)
        spatial = crop_center(self.memory_position, (height, width)).flatten(0, 1)
        memory_keys = memories + torch.cat([spatial, self.pointer_position]).transpose(0, 1)
        values = memories.flatten(1, 2)
        # Pointers have no image position, so their rotation angle is zero.
        cos, sin = (
            F.pad(table[:height, :width].flatten(0, 1), (0, 0, 0, POINTER_TOKENS), value=identity)
            for table, identity in [(self.cos, 1), (self.sin, 0)]
        )
        rotate = partial(_apply_rotation, cos, sin)
        for layer in self.layers:
            attention, normed = layer.self_attn, layer.layer_norm1(x)
            query, key = rotate(attention.q_proj(normed)), rotate(attention.k_proj(normed))
            x = x + attention.o_proj(_compute_attention(query, key, attention.v_proj(normed)))

            cross = layer.cross_attn_image
            query = rotate(cross.q_proj(layer.layer_norm2(x)))
            key = rotate(cross.k_proj(memory_keys)).flatten(1, 2)
            # Attention weights sum to one, so the 64-channel memory is averaged, then projected.
            x = x + cross.o_proj(cross.v_proj(_compute_attention(query, key, values)))
            x = x + layer.linear2(layer.linear1(layer.layer_norm3(x)).relu_())
        return self.norm(x).view_as(features)


class MemoryWriter(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.memory_encoder

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """Encode (B, h, w, 256) features and a (B, 1, H, W) mask in [0, 1] as (B, h·w, 64)."""
        encoder = self.encoder
        projected = encoder.feature_projection(features.permute(0, 3, 1, 2))
        mask_features = encoder.mask_downsampler((20 * mask - 10).to(projected.dtype))
        fused = encoder.memory_fuser(projected + mask_features)
        return encoder.projection(fused).flatten(2).transpose(1, 2)


def resize_memories(memories: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Return (..., h·w + 4, 64) memories on grid `new`. Upsampling, then downsampling, is exact."""
    if tuple(old) == tuple(new):
        return memories
    cells = memories[..., :-POINTER_TOKENS, :].reshape(-1, *old, memories.shape[-1])
    cells = F.interpolate(cells.permute(0, 3, 1, 2), tuple(new), mode="nearest-exact")
    cells = cells.flatten(2).mT.unflatten(0, memories.shape[:-2])
    return torch.cat([cells, memories[..., -POINTER_TOKENS:, :]], -2)


def _apply_rotation(cos: Tensor, sin: Tensor, x: Tensor) -> Tensor:
    cos, sin = cos[: x.shape[-2]], sin[: x.shape[-2]]
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cuda:
        return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
    # With one wide head, this takes half the time of the CPU's fused kernel.
    return ((query * query.shape[-1] ** -0.5) @ key.transpose(1, 2)).softmax(-1) @ value


def _deinterleave_channels(linear: Any) -> None:
    """Put even output channels first, so that rotary pairs are two contiguous halves."""
    for parameter in (linear.weight, linear.bias):
        parameter.data = torch.cat([parameter[0::2], parameter[1::2]])
