"""SAM 2.1's mask decoder, returning all four candidate masks in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvx.models.sam.encoder import crop_center


class MaskDecoder(nn.Module):
    """`position` is (S, S, 256), for the training-size square that a crop is centered in."""

    def __init__(self, model: Any, position: Tensor) -> None:
        super().__init__()
        self.decoder, self.pointer = model.mask_decoder, model.object_pointer_proj
        self.position = nn.Buffer(position)
        self.no_mask = nn.Buffer(model.prompt_encoder.no_mask_embed.weight[0].data)
        learned = self.decoder.obj_score_token, self.decoder.iou_token, self.decoder.mask_tokens
        self.output_tokens = nn.Buffer(torch.cat([tokens.weight.data for tokens in learned]))

    def forward(
        self, fine: Tensor, middle: Tensor, image: Tensor, prompt: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Decode channels-last features with (B, P, 256) prompt tokens.

        Returns (B, 4, H/4, W/4) logits, their (B, 4) predicted IoUs and (B, 4, 256) object
        pointers, and (B,) presence logits. The first mask is trained for unambiguous prompts.
        """
        decoder, grid = self.decoder, image.shape[1:3]
        queries = torch.cat([self.output_tokens.expand(len(prompt), -1, -1), prompt], 1)
        position = crop_center(self.position, grid).permute(2, 0, 1)
        tokens, cells = decoder.transformer(
            point_embeddings=queries[:, None],
            image_embeddings=(image + self.no_mask).permute(0, 3, 1, 2),
            image_positional_embeddings=position[None],
            attention_similarity=None,
        )
        presence, quality, mask_tokens = tokens[:, 0, 0], tokens[:, 0, 1], tokens[:, 0, 2:6]
        pixels = decoder.upscale_conv1(cells[:, 0].unflatten(1, grid).permute(0, 3, 1, 2))
        pixels = F.gelu(decoder.upscale_layer_norm(pixels + middle.permute(0, 3, 1, 2)))
        pixels = F.gelu(decoder.upscale_conv2(pixels) + fine.permute(0, 3, 1, 2))
        heads = enumerate(decoder.output_hypernetworks_mlps)
        filters = torch.stack([head(mask_tokens[:, n]) for n, head in heads], 1)
        return (
            (filters @ pixels.flatten(2)).unflatten(2, pixels.shape[2:]).float(),
            decoder.iou_prediction_head(quality).float(),
            self.pointer(mask_tokens),
            decoder.pred_obj_score_head(presence)[:, 0].float(),
        )
