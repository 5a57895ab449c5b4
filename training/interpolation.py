"""`python -m training.interpolation`: train `InterpolationNetwork` on synthetic clips."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from hvx.ops import measure_motion, redistance
from hvx.propagation.cues import (
    BAND,
    compute_color_tables,
    compute_flow_to_keyframes,
    gather_cues,
    pair_with_keyframes,
)
from hvx.propagation.interpolation_network import CELL_SIZE, WEIGHTS_PATH, InterpolationNetwork
from hvx.runtime.hardware import choose_network_dtype
from training.interpolation_clips import FRAME_COUNT, Shape, generate_clips
from training.learning_rate import create_warmup_decay_schedule

# Clip counts by size. Small clips converge faster, so large ones are sampled mostly late.
CLIP_COUNTS = {(96, 64): 4000, (128, 96): 1600}
STEP_COUNT, FINAL_LARGE_PROBABILITY = 4800, 0.6
CLIPS_PER_SEED, BATCH_SIZE = 8, 8
# The probability of masking one keyframe, because live video has no future keyframe.
ONE_SIDED_PROBABILITY = 0.12


class Examples(NamedTuple):
    """N clips of T frames, quantized from [−1, 1] to int8, with precomputed cues.

    Attributes:
        frames: (N, T, 3, H, W).
        phi: (N, T, H, W), divided by `BAND`.
        cues: (N, T − 2, 2, 4, H, W), from the first frame and from the last.
    """

    frames: Tensor
    phi: Tensor
    cues: Tensor


@torch.no_grad()
def generate_examples(seed: int, shape: Shape) -> Examples:
    frames, masks = generate_clips(seed, CLIPS_PER_SEED, shape)
    phi, starts = redistance(masks, BAND), range(0, CLIPS_PER_SEED * FRAME_COUNT, FRAME_COUNT)
    ends = [start + end for start in starts for end in (0, FRAME_COUNT - 1)]
    pairs, rows = pair_with_keyframes(starts.stop, ends, starts), frames.flatten(0, 1)
    keyframes = torch.cat([frames, phi[:, :, None]], 2).flatten(0, 1)[ends]
    order = pairs.keyframe_indices.sort(1).values
    flow = compute_flow_to_keyframes(measure_motion(rows), pairs)
    flow = torch.where((order == pairs.keyframe_indices)[..., None, None, None], flow, flow.flip(1))
    tables = compute_color_tables(keyframes[:, :3], keyframes[:, 3])
    cues = gather_cues(rows[pairs.rows], keyframes[order], tables[order], flow)
    parts = (2 * frames - 1, phi / BAND, cues.unflatten(0, (CLIPS_PER_SEED, -1)))
    return Examples(*((127 * part).round().to(torch.int8) for part in parts))


def make_pool(shape: Shape, count: int) -> Examples:
    template = generate_examples(0, shape)
    pool = Examples(*(part.new_empty(count, *part.shape[1:]) for part in template))
    for start in range(0, count, CLIPS_PER_SEED):
        examples = generate_examples(shape[0] * 10**6 + start, shape)
        for destination, part in zip(pool, examples, strict=True):
            destination[start : start + CLIPS_PER_SEED] = part
    return pool


def jitter_colors(frames: Tensor) -> Tensor:
    """Randomize the hue, saturation, contrast and brightness of each (T, 3, H, W) clip."""
    count = len(frames)
    hues = torch.eye(3)[torch.rand(count, 3).argsort(1)]
    mix = torch.lerp(torch.tensor(1 / 3), hues, 1.2 - torch.rand(count, 1, 1) ** 2)
    mix = (mix + 0.04 * torch.randn(count, 3, 3)) * (1.25 - 0.75 * torch.rand(count, 1, 1))
    jittered = (mix[:, None] @ frames.flatten(-2)).view_as(frames)
    return jittered.add_(0.5 + 0.08 * torch.randn(count, 1, 1, 1, 1)).clamp_(0, 1)


def compute_loss(network: InterpolationNetwork, pool: Examples) -> tuple[Tensor, Tensor]:
    """Return the loss and the mean soft IoU, on two frames from each of `BATCH_SIZE` clips."""
    clip_indices = torch.randint(len(pool.frames), (BATCH_SIZE, 1))
    times = 1 + torch.rand(BATCH_SIZE, FRAME_COUNT - 2).argsort(1)[:, :2]
    frame_indices = torch.cat([torch.tensor([0, FRAME_COUNT - 1]).expand(BATCH_SIZE, 2), times], 1)
    position = times / (FRAME_COUNT - 1)
    nearest = (position + 0.01 * torch.randn_like(position) > 0.5).long()
    is_one_sided = torch.rand_like(position) < ONE_SIDED_PROBABILITY
    nearest = torch.where(is_one_sided, torch.randint_like(nearest, 2), nearest)
    order = torch.stack([nearest, torch.where(is_one_sided, nearest, 1 - nearest)], 2)
    fraction = torch.where(is_one_sided, 0.5, position.minimum(1 - position)).flatten()
    flips = [axis for axis, probability in ((-1, 0.5), (-2, 0.1)) if torch.rand(()) < probability]
    frames, phi, cues = (
        part.flip(flips) / 127
        for part in (
            pool.frames[clip_indices, frame_indices],
            pool.phi[clip_indices, frame_indices],
            pool.cues[clip_indices[..., None], times[..., None] - 1, order],
        )
    )
    frames, phi = jitter_colors(frames / 2), BAND * phi
    memory = network.encode_keyframes(torch.cat([frames[:, :2], phi[:, :2, None]], 2).flatten(0, 1))
    order = order + 2 * torch.arange(BATCH_SIZE)[:, None, None]
    memory = memory.index_select(0, order.flatten()).unflatten(0, (-1, 2))
    logits, matched = network(frames[:, 2:].flatten(0, 1), cues.flatten(0, 1), memory, fraction)

    truth = (0.5 + phi[:, 2:].flatten(0, 1)).clamp(0, 1)
    predicted = logits.sigmoid()
    intersection, union = (
        (predicted * truth).sum((1, 2)),
        (predicted + truth - predicted * truth).sum((1, 2)),
    )
    iou = ((intersection + 20) / (union + 20)).mean()
    cells = F.avg_pool2d(truth, CELL_SIZE)
    matching_loss = F.binary_cross_entropy(0.5 + 0.49 * matched.float(), cells)
    return F.binary_cross_entropy_with_logits(logits, truth) + 0.3 * (matching_loss - iou), iou


class KernelMuon:
    """Passes convolution kernels to `torch.optim.Muon` as the 2D views that it requires."""

    def __init__(self, kernels: list[Tensor], learning_rate: float) -> None:
        self.kernels = kernels
        self.matrices = [
            kernel.detach().permute(0, 2, 3, 1).view(len(kernel), -1) for kernel in kernels
        ]
        self.optimizer = torch.optim.Muon(
            self.matrices, learning_rate, weight_decay=0.03, momentum=0.9
        )

    def copy_gradients(self) -> None:
        for kernel, matrix in zip(self.kernels, self.matrices, strict=True):
            matrix.grad = kernel.grad.permute(0, 2, 3, 1).reshape_as(matrix)


def train_network(small: Examples, large: Examples, steps: int) -> InterpolationNetwork:
    torch.manual_seed(0)
    network = InterpolationNetwork().to(memory_format=torch.channels_last)
    network.head.weight.data *= 0.1
    low_precision = copy.deepcopy(network).to(choose_network_dtype(torch.device("cpu")))
    adam_layers = ("see2", "cue2", "head")
    parameters = dict(network.named_parameters())
    hidden = {n: w for n, w in parameters.items() if w.ndim == 4 and not n.startswith(adam_layers)}
    muon = KernelMuon(list(hidden.values()), 0.007)
    adam = torch.optim.Adam(
        [w for n, w in parameters.items() if n not in hidden], 0.002, (0.9, 0.98)
    )
    schedules = [
        create_warmup_decay_schedule(optimizer, steps) for optimizer in (muon.optimizer, adam)
    ]
    mean_iou = 0.0
    for step in range(steps):
        pool = large if torch.rand(()) < FINAL_LARGE_PROBABILITY * (step / steps) ** 2 else small
        loss, iou = compute_loss(low_precision, pool)
        loss.backward()
        for master, replica in zip(network.parameters(), low_precision.parameters(), strict=True):
            master.grad, replica.grad = replica.grad.float(), None
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        muon.copy_gradients()
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.step()
        low_precision.load_state_dict(network.state_dict())
        mean_iou += iou.item() / 200
        if step % 200 == 199:
            print(f"step {step + 1}: soft IoU {mean_iou:.4f}", flush=True)
            mean_iou = 0.0
    return network


def main() -> None:
    torch.set_flush_denormal(True)
    small, large = (make_pool(shape, count) for shape, count in CLIP_COUNTS.items())
    network = train_network(small, large, STEP_COUNT)
    save_file({n: w.half().contiguous() for n, w in network.state_dict().items()}, WEIGHTS_PATH)


if __name__ == "__main__":
    main()
