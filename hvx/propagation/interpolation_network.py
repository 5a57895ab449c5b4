"""The level set's learned data term: per-pixel foreground log odds between keyframes.

Optical flow loses fast limbs, so each 4×4 cell of the frame also attends to the cells of both
keyframes, with a locality bias, and reads their masks. A small U-Net fuses the result with the cues
of `hvx.propagation.cues`. `training/interpolation.py` trains its weights.
"""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from hvx.ops.checks import check_at_least, check_tensor
from hvx.ops.distance import redistance
from hvx.ops.filters import resize_images
from hvx.ops.warp import make_pixel_grid
from hvx.propagation.cues import BAND, KeyframePairs, compute_color_tables, gather_cues

WEIGHTS_PATH = Path(__file__).with_name("interpolation.safetensors")
CELL_SIZE = 4
# A cell's key has 28 appearance channels, then 4 that encode its position and time.
_KEY_WIDTH, _APPEARANCE_WIDTH = 32, 28
# Cells per unit of position, so that a squared position is precise enough in bfloat16.
_CELLS_PER_UNIT = 16
# Attention is quadratic in the pixel count, so larger crops are downsampled to this many pixels.
_MAX_PIXELS = 192 * 128


def _make_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2)


def _merge_scales(fine: Tensor, coarse: Tensor) -> Tensor:
    return (fine + F.interpolate(coarse, fine.shape[-2:])).relu_()


def _to_channels_last(images: Tensor, like: Tensor) -> Tensor:
    return images.to(like.dtype, memory_format=torch.channels_last)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread, self.mix = _make_conv(width, width), _make_conv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(self.spread(x).relu_())


def _make_down_block(inputs: int, outputs: int) -> nn.Sequential:
    conv = _make_conv(inputs, outputs, 3, 2)
    return nn.Sequential(conv, nn.ReLU(inplace=True), _Residual(outputs))


class InterpolationNetwork(nn.Module):
    """Image sides must be multiples of `CELL_SIZE`. Computes in the dtype of its weights."""

    def __init__(self) -> None:
        super().__init__()
        # The attribute names are the tensor names in `WEIGHTS_PATH`.
        self.see2 = _make_conv(3, 16, 4, 2)
        self.see4, self.see8 = _make_down_block(16, 32), _make_down_block(32, 64)
        self.see_up, self.looks = _make_conv(64, 32, 1), _make_conv(32, _KEY_WIDTH)
        self.shape, self.value = _make_conv(CELL_SIZE**2, 32), _make_conv(64, _KEY_WIDTH - 4, 1)
        self.cue2, self.cue4 = _make_conv(12, 16, 4, 2), _make_conv(16, 32, 3, 2)
        self.join, self.down4 = _make_conv(96, 48, 1), _Residual(48)
        self.down8, self.down16 = _make_down_block(48, 64), _make_down_block(64, 96)
        self.from16, self.up8 = _make_conv(96, 64, 1), _Residual(64)
        self.from8, self.up4 = _make_conv(64, 48, 1), _Residual(48)
        self.from4, self.skip = _make_conv(48, 4 * 16, 1), _make_conv(16, 16, 1)
        self.up2, self.head = _make_conv(16, 16), _make_conv(16, 4 * 3)

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of (N, 3, H, W) images at half resolution and per cell."""
        half = self.see2(_to_channels_last(4 * images - 1.8, self.head.weight)).relu_()
        cells = self.see4(half)
        return half, self.looks(_merge_scales(cells, self.see_up(self.see8(cells))))

    def encode_keyframes(self, keyframes: Tensor) -> Tensor:
        """Encode (K, 4, H, W) keyframes (RGB and Φ) as (K, cells, 2 × width) keys and values."""
        features = self.encode_images(keyframes[:, :3])[1]
        phi = _to_channels_last(F.pixel_unshuffle(keyframes[:, 3:], CELL_SIZE), features)
        value = self.value(torch.cat([features, self.shape(phi / 3).relu_()], 1))
        coverage = (2 * phi).tanh().mean(1, keepdim=True)
        position = _encode_positions(features)
        squared_norm = position.square().sum(1, keepdim=True)
        time = torch.zeros_like(squared_norm)
        key = [_normalize_appearance(features), position, squared_norm, time]
        return torch.cat([*key, coverage, position, time, value], 1).flatten(2).mT

    def forward(
        self, frames: Tensor, cues: Tensor, memory: Tensor, far_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (N, H, W) log odds, and each cell's mask from attention alone, from −1 to 1.

        `frames` is (N, 3, H, W) and `cues` from `gather_cues`. `memory` is (N, 2, cells, 2 × width)
        from `encode_keyframes`, and `far_weight` as in `KeyframePairs`.
        """
        half, features = self.encode_images(frames)
        far_weight = far_weight[:, None, None, None]
        attended = self._attend_to_keyframes(features, memory, far_weight.to(features.dtype))
        time = (4 * far_weight - 1.5).expand_as(frames[:, :1])
        inputs = [cues.flatten(1, 2), 2 * frames - 1, time]
        fine = (self.cue2(_to_channels_last(torch.cat(inputs, 1), half)) + self.skip(half)).relu_()
        level4 = self.join(torch.cat([features, attended, self.cue4(fine).relu_()], 1))
        level4 = self.down4(level4.relu_())
        level8 = self.down8(level4)
        level8 = self.up8(_merge_scales(level8, self.from16(self.down16(level8))))
        level4 = self.up4(_merge_scales(level4, self.from8(level8)))
        fine = self.up2((fine + F.pixel_shuffle(self.from4(level4), 2)).relu_()).relu_()
        outputs = F.pixel_shuffle(self.head(fine), 2)
        outputs = outputs.to(cues.dtype, memory_format=torch.contiguous_format)
        # This skip connection preserves the keyframes' sub-pixel contours in static regions.
        gains = outputs[:, 1:] + 2 * torch.cat([1 - far_weight, far_weight], 1)
        log_odds = 4 * outputs[:, 0] + (gains * (BAND * cues[:, :, 0]).clamp(-2, 2)).sum(1)
        return log_odds, attended[:, 0]

    def _attend_to_keyframes(self, features: Tensor, memory: Tensor, far_weight: Tensor) -> Tensor:
        sharpness, locality, recency, _ = features[:, _APPEARANCE_WIDTH:].split(1, 1)
        position, locality = _encode_positions(features), 16 * locality.sigmoid()
        appearance = _normalize_appearance(features) * 40 * sharpness.sigmoid()
        # −|p − q|² equals 2p·q − |q|² up to a term in p alone, which the softmax cancels.
        parts = [appearance, 2 * locality * position, -locality, recency + 4 * far_weight - 2]
        query = torch.cat(parts, 1).flatten(2).mT
        # Set the time channel of the farther keyframe to 1, in both its keys and its values.
        time_offset = torch.zeros_like(memory[0, :, :1])
        time_offset[1, :, _KEY_WIDTH - 1 : _KEY_WIDTH + 4 : 4].fill_(1)
        key, value = (memory + time_offset).flatten(1, 2).split(_KEY_WIDTH, -1)
        # On the CPU in bfloat16, this is faster than fused attention.
        attended = ((query @ key.mT).softmax(-1) @ value).mT.unflatten(2, features.shape[-2:])
        parts = [attended[:, :1], 4 * (attended[:, 1:3] - position), attended[:, 3:]]
        return torch.cat(parts, 1).contiguous(memory_format=torch.channels_last)


def _normalize_appearance(features: Tensor) -> Tensor:
    appearance = features[:, :_APPEARANCE_WIDTH]
    return appearance * (appearance.square().sum(1, keepdim=True) + 1e-4).rsqrt()


def _encode_positions(cells: Tensor) -> Tensor:
    """Return the (N, 2, h, w) cell positions, relative to the crop's center."""
    grid = make_pixel_grid(cells)
    return ((grid - grid[:, -1:, -1:] / 2) / _CELLS_PER_UNIT).expand(len(cells), -1, -1, -1)


@cache
@torch.inference_mode(False)
def load_network(device: torch.device, dtype: torch.dtype) -> InterpolationNetwork:
    """Return the network with the shipped weights."""
    with torch.device("meta"):
        network = InterpolationNetwork()
    network.load_state_dict(load_file(WEIGHTS_PATH), assign=True)
    return network.requires_grad_(False).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def predict_log_odds(
    frames: Tensor,
    keyframes: Tensor,
    pairs: KeyframePairs,
    flow: Tensor,
    dtype: torch.dtype = torch.float32,
    batch_size: int = 4,
) -> Tensor:
    """Return the (N, H, W) log odds of the non-keyframes among (T, 3, H, W) `frames`.

    `keyframes` is (K, 4, H, W), RGB and Φ, and `flow` is from `compute_flow_to_keyframes`. The
    network computes in `dtype`, on `batch_size` frames at a time.
    """
    check_tensor("frames", frames, "T", 3, "H", "W")
    check_tensor("keyframes", keyframes, "K", 4, *frames.shape[-2:])
    check_tensor("flow", flow, len(pairs.rows), 2, 2, "h", "w")
    check_at_least(1, batch_size=batch_size)
    height, width = frames.shape[-2:]
    scale = min(math.sqrt(_MAX_PIXELS / (height * width)), 1)
    rows, columns = (CELL_SIZE * max(round(scale * n / CELL_SIZE), 1) for n in (height, width))
    size = (rows, columns)
    if is_resized := size != (height, width):
        frames, keyframes = resize_images(frames, size), resize_images(keyframes, size)
        keyframes[:, 3] = redistance(keyframes[:, 3], BAND)

    network = load_network(frames.device, dtype)
    tables = compute_color_tables(keyframes[:, :3], keyframes[:, 3])
    memory = torch.cat([network.encode_keyframes(part) for part in keyframes.split(batch_size)])
    log_odds = frames.new_empty(len(pairs.rows), rows, columns)
    for start in range(0, len(log_odds), batch_size):
        part = slice(start, start + batch_size)
        images, indices = frames[pairs.rows[part]], pairs.keyframe_indices[part]
        cues = gather_cues(images, keyframes[indices], tables[indices], flow[part])
        log_odds[part] = network(images, cues, memory[indices], pairs.far_weight[part])[0]
    return resize_images(log_odds, (height, width)) if is_resized else log_odds


def compute_expected_error(log_odds: Tensor) -> Tensor:
    """Return the expected number of misclassified pixels, divided by the expected mask area.

    It is 1 if no pixel has positive log odds.

    Example:
        >>> compute_expected_error(torch.tensor([[[9.0, 9, -9]], [[9, 0, -9]]])).round(decimals=2)
        tensor([0.0000, 0.3300])
    """
    check_tensor("log_odds", log_odds, "H", "W")
    inside = log_odds.clamp(min=-30).sigmoid()
    return inside.minimum(1 - inside).sum((-2, -1)) / inside.sum((-2, -1))
