"""SAM 2.1's image encoder, run on small crops of any shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Features(NamedTuple):
    """Channels-last feature maps at 1/4, 1/8 and 1/16 of the crop's size."""

    fine: Tensor
    middle: Tensor
    coarse: Tensor


class CropEncoder(nn.Module):
    """transformers' Hiera and its neck, modified to avoid the padding of small inputs."""

    def __init__(self, model: Any, canvas: int) -> None:
        super().__init__()
        backbone, laterals = model.vision_encoder.backbone, model.vision_encoder.neck.convs
        self.patches = backbone.patch_embed.projection
        self.blocks = backbone.blocks
        for block in self.blocks:
            # Three layers cost less than one and a copy that splits its output.
            thirds = (tensor.chunk(3) for tensor in (block.attn.qkv.weight, block.attn.qkv.bias))
            block.attn.qkv = nn.ModuleList(map(_create_linear, *thirds))
        self.stage_ends = backbone.stage_ends
        side, window = canvas // 4, backbone.pos_embed_window
        position = F.interpolate(backbone.pos_embed, (side, side), mode="bicubic")
        position = position + window.tile(side // window.shape[2], side // window.shape[3])
        self.position = nn.Buffer(position[0].permute(1, 2, 0).contiguous())
        decoder = model.mask_decoder
        chains = [[laterals[3], decoder.conv_s0], [laterals[2], decoder.conv_s1]]
        chains += [[laterals[1]], [laterals[0]]]
        self.laterals = nn.ModuleList(_fold_convolutions(*chain) for chain in chains)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `Features` of (B, 3, H, W) images in [0, 1]."""
        images = (crops - self.mean) / self.std
        images = images.to(self.mean.dtype, memory_format=torch.channels_last)
        x = self.patches(images).permute(0, 2, 3, 1)
        x = x + crop_center(self.position, x.shape[1:3], 8)
        # Only attention depends on token positions, so tokens stay tiled between blocks.
        tiles, maps = (1, 1), list[Tensor]()
        for index, block in enumerate(self.blocks):
            if block.window_size:
                step = 1 + (block.query_stride is not None)
                lengths = (int(side) * n for side, n in zip(x.shape[1:3], tiles, strict=True))
                rows, columns = (_count_tiles(n, block.window_size, step) for n in lengths)
                x, tiles = _retile_tokens(x, tiles, (rows, columns)), (rows, columns)
            x = _run_block(block, x, len(x) if block.window_size else len(images))
            if index in self.stage_ends:
                lateral = self.laterals[len(maps)](x.flatten(1, 2)).unflatten(1, x.shape[1:3])
                maps.append(_retile_tokens(lateral, tiles, (1, 1)))
        context = F.interpolate(maps[3].permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)
        return maps[0], maps[1], maps[2] + context


def crop_center(square: Tensor, shape: Sequence[int], period: int = 1) -> Tensor:
    """Return the center of an (S, S, ...) positional encoding, aligned to `period`.

    SAM was trained on squares of one size. A small crop keeps its accuracy with the center of that
    encoding; with the encoding resized to fit, a 256×160 crop loses ten points of J&F.
    """
    top, left = ((len(square) - side) // (2 * period) * period for side in shape)
    return square[top : top + shape[0], left : left + shape[1]]


def _fold_convolutions(*convs: Any) -> nn.Linear:
    """Fold a chain of 1×1 convolutions into one linear layer."""
    weight, bias = convs[0].weight.flatten(1), convs[0].bias
    for conv in convs[1:]:
        weight, bias = conv.weight.flatten(1) @ weight, conv.weight.flatten(1) @ bias + conv.bias
    return _create_linear(weight, bias)


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return linear


def _count_tiles(length: int, window: int, step: int) -> int:
    """Count the attention windows along a side: of equal size, closest to `window`.

    Padding to the trained size instead would fill most of a small input's windows with zeros.
    """
    counts = [n for n in range(1, length + 1) if length % (n * step) == 0]
    return min(counts, key=lambda n: abs(length / n - window))


def _retile_tokens(x: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """Repartition (B·rows·columns, h, w, C) tiles into another number of rows and columns."""
    if old == new:
        return x
    _, height, width, channels = x.shape
    untiled = x.reshape(-1, *old, height, width, channels).transpose(2, 3)
    height, width = height * old[0] // new[0], width * old[1] // new[1]
    tiled = untiled.reshape(-1, new[0], height, new[1], width, channels).transpose(2, 3)
    return tiled.reshape(-1, height, width, channels)


def _run_block(block: Any, x: Tensor, groups: int) -> Tensor:
    """Run a block on (N, h, w, C) tiles. Tokens attend to those in the same one of `groups`."""
    count, height, width, _ = x.shape
    x = x.reshape(groups, -1, block.dim)

    def pool_tokens(tokens: Tensor) -> Tensor:
        image = tokens.reshape(count, height, width, -1).permute(0, 3, 1, 2)
        return F.max_pool2d(image, 2).permute(0, 2, 3, 1).reshape(groups, -1, block.dim_out)

    normed = block.layer_norm1(x)
    query, key, value = (layer(normed) for layer in block.attn.qkv)
    if block.query_stride is not None:
        x, query = pool_tokens(block.proj(normed)), pool_tokens(query)
        height, width = height // 2, width // 2
    heads = (block.attn.num_attention_heads, -1)
    attended = F.scaled_dot_product_attention(
        *(part.unflatten(2, heads).transpose(1, 2) for part in (query, key, value))
    )
    x = x + block.attn.proj(attended.transpose(1, 2).flatten(2))
    return (x + block.mlp(block.layer_norm2(x))).reshape(count, height, width, -1)
