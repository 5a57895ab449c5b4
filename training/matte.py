"""`python -m training.matte`: train the network of `hvx.ops.matte` on synthetic clips."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from hvx.ops.band import CELL_SIZE, Band, gather_values
from hvx.ops.matte_network import (
    WEIGHTS_PATH,
    MatteFeatures,
    Weights,
    estimate_alpha,
    stabilize_alpha,
)
from hvx.ops.matting import BandInputs, Matting
from training.learning_rate import create_warmup_decay_schedule
from training.matte_clips import FRAME_COUNT, FRAME_SIZE, generate_clips

CLIP_COUNT, STEP_COUNT = 3200, 9000
# Features per cell, and the number of them that neighboring cells receive.
CHANNELS, NEIGHBOR_CHANNELS = 32, 16
# Independent frames converge fastest. The final steps use clips, to train temporal stability.
FRAMES_PER_STEP, CLIPS_PER_STEP, CLIP_STEP_FRACTION = 16, 5, 0.25
FLICKER_WEIGHT = 2.5
HEADS = ("rough", "fine")
PIXELS, CELLS = CELL_SIZE**2, (FRAME_SIZE // CELL_SIZE) ** 2
# Rows of `Example.values`: the fields of `MatteFeatures`, then mask, blend weight and true alpha.
SHAPES = [(3, PIXELS), (10, PIXELS), (9,), (6,), (3,), (PIXELS,), (PIXELS,), (PIXELS,)]


class Example(NamedTuple):
    """One frame's band, with its features precomputed, as they do not depend on the weights."""

    band: Band
    values: Tensor
    mask: Tensor
    is_static: bool


def generate_examples(seed: int, count: int = 32) -> list[list[Example]]:
    frames, alpha, masks = generate_clips(seed, count)
    matting, examples = Matting(), [[] for _ in range(count)]
    for time in range(FRAME_COUNT):
        mask = masks[None, :, time].float()
        inputs = matting.extract_band_inputs(mask, frames[:, time].transpose(0, 1).contiguous())
        truth = gather_values(alpha[None, :, time], inputs.pixel_indices)
        parts = (*inputs.features, inputs.mask, inputs.blend_weight, truth)
        values = torch.cat([part.flatten(0, -2) for part in parts])
        by_cell = mask.view(count, -1, CELL_SIZE, FRAME_SIZE // CELL_SIZE, CELL_SIZE)
        by_cell = by_cell.permute(0, 2, 4, 1, 3)
        is_static = (alpha[:, time] == alpha[:, time - 1]).flatten(1).all(1).tolist()
        cells, near, far = inputs.band
        ends = torch.searchsorted(cells, CELLS * torch.arange(count + 1)).tolist()
        for index, (start, stop) in enumerate(pairwise(ends)):
            part, cell_mask = slice(start, stop), by_cell[index].reshape(PIXELS, -1).bool()
            band = Band(cells[part] % CELLS, near[part] - start, far[part] - start)
            examples[index].append(
                Example(band, values[:, part].half(), cell_mask, is_static[index])
            )
    return examples


def concatenate_bands(bands: list[Band]) -> Band:
    shifted, start = [], 0
    for index, (cells, near, far) in enumerate(bands):
        shifted.append((cells + index * CELLS, near + start, far + start))
        start += len(cells)
    return Band(*[torch.cat(parts) for parts in zip(*shifted, strict=True)])


def collate_examples(examples: list[Example]) -> tuple[BandInputs, Tensor]:
    """Concatenate `examples` into network inputs and the ground-truth alpha."""
    # Each new shape compiles a new kernel, so pad the cell count to a multiple of 256.
    padding = torch.arange(-sum(len(example.band.cells) for example in examples) % 256)
    band = concatenate_bands(
        [*(example.band for example in examples), Band(padding, *padding[:, None].expand(2, -1, 9))]
    )
    values = F.pad(torch.cat([example.values for example in examples], 1), (0, len(padding)))
    parts = values.float().split(list(map(math.prod, SHAPES)))
    *cues, mask, blend_weight, truth = (
        p.unflatten(0, s) for p, s in zip(parts, SHAPES, strict=True)
    )
    unused = torch.empty(0)
    features = MatteFeatures(*cues)
    return BandInputs(band, band.cells, mask, blend_weight, unused, unused, unused, features), truth


def initialize_weights() -> Weights:
    sizes = {
        "embed": (10 * PIXELS + 9, CHANNELS),
        "rough": (CHANNELS, PIXELS + 7),
        "again": (5 * PIXELS + 1, CHANNELS),
        "fine": (CHANNELS, PIXELS + 7 + 3),
    }
    for name in ("first", "second", "third", "fourth"):
        sizes |= {
            f"{name}.squeeze": (CHANNELS, NEIGHBOR_CHANNELS),
            name: (9 * NEIGHBOR_CHANNELS, CHANNELS),
        }
        sizes[f"{name}.mix"] = (CHANNELS, CHANNELS)
    weights = {}
    for name, size in sizes.items():
        for key, values in nn.Linear(*size).named_parameters(prefix=name):
            weights[key] = values.detach() * (0.05 if name in HEADS else 1)
    return weights


def clamp_alpha(alpha: Tensor, truth: Tensor) -> Tensor:
    """Clamp to [0, 1], with a straight-through gradient where the error exceeds 0.02."""
    clamped = alpha.clamp(0, 1)
    is_wrong = (clamped - truth).abs() > 0.02
    return clamped + is_wrong * ((alpha - clamped) - (alpha - clamped).detach())


def compute_loss(weights: Weights, examples: list[Example], batch_size: int) -> Tensor:
    """Return the alpha and flicker loss. `examples` has `batch_size` items per time step."""
    inputs, truth = collate_examples(examples)
    # bfloat16 halves the step time. The output heads stay in float32 for precision.
    mixed_weights = {n: w if n.startswith(HEADS) else w.bfloat16() for n, w in weights.items()}
    alpha, coarse, gate, *_ = estimate_alpha(inputs.band, inputs.features, mixed_weights)
    alpha = clamp_alpha(alpha, truth)
    total = 0.2 * (inputs.blend_with_mask(clamp_alpha(coarse, truth)) - truth).abs().mean()
    errors = (inputs.blend_with_mask(alpha) - truth).abs().mean()
    if batch_size == len(examples):
        return total + errors

    total = total + 0.5 * errors
    sizes = [len(example.band.cells) for example in examples]
    start, previous = 0, None
    for time in range(0, len(examples), batch_size):
        batch, count = examples[time : time + batch_size], sum(sizes[time : time + batch_size])
        band, part = (
            concatenate_bands([example.band for example in batch]),
            slice(start, start + count),
        )
        masks, cells = torch.cat([example.mask for example in batch], 1).float(), band.cells
        current = alpha[:, part]
        if previous:
            current = stabilize_alpha(
                band, current, gather_values(previous[0], cells), gate[..., part]
            )
        current = torch.lerp(gather_values(masks, cells), current, inputs.blend_weight[:, part])
        current, target = (
            masks.scatter(1, cells.expand_as(v), v) for v in (current, truth[:, part])
        )
        total = total + (current - target).abs().sum() / truth.numel()
        if previous:
            # Flicker is more visible on a static edge, so it has a higher weight there.
            flicker = (
                (current - target - previous[0] + previous[1])
                .abs()
                .view(PIXELS, batch_size, -1)
                .sum((0, 2))
            )
            is_static = torch.tensor([example.is_static for example in batch])
            total = total + (flicker * (0.5 + FLICKER_WEIGHT * is_static)).sum() / truth.numel()
        start, previous = start + count, (current, target)
    return total / 2


def train_weights(
    pool: list[list[Example]], weights: Weights, steps: int, clip_fraction: float
) -> Weights:
    hidden = {n: w for n, w in weights.items() if w.ndim == 2 and not n.startswith(HEADS)}
    rest = [w for n, w in weights.items() if n not in hidden]
    optimizers = [
        torch.optim.Muon(hidden.values(), 0.008, weight_decay=0.01, momentum=0.9),
        torch.optim.Adam(rest, 0.002, fused=True),
    ]
    schedules = [create_warmup_decay_schedule(optimizer, steps) for optimizer in optimizers]
    torch.set_flush_denormal(True)
    frames, mean_loss = [example for clip in pool for example in clip], 0.0
    for step in range(steps):
        if step < (1 - clip_fraction) * steps:
            examples = [frames[i] for i in torch.randint(len(frames), (FRAMES_PER_STEP,)).tolist()]
            loss = compute_loss(weights, examples, FRAMES_PER_STEP)
        else:
            batch = [pool[i] for i in torch.randint(len(pool), (CLIPS_PER_STEP,)).tolist()]
            loss = compute_loss(
                weights, [clip[t] for t in range(FRAME_COUNT) for clip in batch], CLIPS_PER_STEP
            )
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        mean_loss += loss.item() / 200
        if step % 200 == 199:
            print(f"step {step + 1}: {mean_loss:.4f}", flush=True)
            mean_loss = 0.0
    return weights


def main() -> None:
    pool = [clip for seed in range(CLIP_COUNT // 32) for clip in generate_examples(seed)]
    torch.manual_seed(0)
    weights = {name: values.requires_grad_() for name, values in initialize_weights().items()}
    weights = train_weights(pool, weights, STEP_COUNT, CLIP_STEP_FRACTION)
    save_file({name: values.detach().half() for name, values in weights.items()}, WEIGHTS_PATH)


if __name__ == "__main__":
    main()
