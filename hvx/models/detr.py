"""DETR, with a coarse mask for each box from features that it has already computed.

The encoder's tokens on one object are similar, and a query attends to its object's tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvx.models.mask_selection import rasterize_boxes


class Detr(nn.Module):
    """Runs a `DetrForObjectDetection` on images that have no padding, and so no padding masks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        body = model.model
        self.backbone, self.projection = body.backbone, body.input_projection
        self.position_encoding = body.position_embedding
        self.queries = body.query_position_embeddings
        self.encoder, self.decoder = body.encoder.layers, body.decoder.layers
        self.norm, self.class_head = body.decoder.layernorm, model.class_labels_classifier
        self.box_head = model.bbox_predictor
        attention = self.decoder[-1].encoder_attn
        self._head_size = attention.head_dim
        self._projected: dict[str, Tensor] = {}
        for name in ("q_proj", "k_proj"):
            layer = getattr(attention, name)
            layer.register_forward_hook(lambda _, __, x, key=name: self._projected.update({key: x}))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, their logits, the (B, N, C) tokens and the (B, Q, N) attention."""
        features, _ = self.backbone(pixels, pixels[:, 0])[-1]
        pixel_mask = torch.ones_like(features[:, 0])
        positions = self.position_encoding(features.shape, pixels.device, pixels.dtype, pixel_mask)
        tokens = self.projection(features).flatten(2).transpose(1, 2)
        positions = positions.flatten(2).transpose(1, 2)
        for layer in self.encoder:
            tokens = layer(tokens, None, spatial_position_embeddings=positions)
        query_positions = self.queries.weight.expand(len(pixels), -1, -1)
        hidden = torch.zeros_like(query_positions)
        for layer in self.decoder:
            hidden = layer(hidden, None, positions, query_positions, tokens)
        hidden = self.norm(hidden)

        queries, keys = (
            self._projected.pop(name).float().unflatten(2, (-1, self._head_size)).transpose(1, 2)
            for name in ("q_proj", "k_proj")
        )
        attention = (queries @ keys.transpose(2, 3) * self._head_size**-0.5).softmax(-1).mean(1)
        return self.box_head(hidden).sigmoid(), self.class_head(hidden), tokens.float(), attention


def compute_coarse_masks(
    boxes: Tensor, grid: tuple[int, int], tokens: Tensor, attention: Tensor
) -> Tensor:
    """Return (B, Q, *grid), positive on the object in each of the (B, Q, 4) boxes."""
    if tokens.shape[1] != grid[0] * grid[1]:
        grid = (2 * grid[0], 2 * grid[1])  # a dilated backbone
    tokens = tokens - tokens.mean(1, keepdim=True)
    unit_tokens, in_box = F.normalize(tokens, dim=-1), rasterize_boxes(boxes, grid).flatten(2)

    def measure_similarity(weights: Tensor, values: Tensor) -> Tensor:
        return F.normalize(weights @ values, dim=-1) @ unit_tokens.mT

    # Attention peaks on the object's extremities, so the initial estimate is averaged again.
    inside = ((measure_similarity(attention, tokens) > 0) & in_box).float()
    masks = measure_similarity(inside, unit_tokens) - measure_similarity(1 - inside, unit_tokens)
    # Isolated tokens inside a large object encode other content, so holes are closed.
    closed = -F.max_pool2d(-F.max_pool2d(masks.unflatten(2, grid), 3, 1, 1), 3, 1, 1)
    return torch.where(in_box.unflatten(2, grid), closed, -1)
