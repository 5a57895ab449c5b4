"""Small synthetic videos with exact ground truth."""

import torch
from color_models import PALETTE, create_color_pipeline

from benchmarks.runs import run_pipeline
from hvx.ops.filters import resize_images

SIZE = (96, 192)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def create_background(seed, width=SIZE[1]):
    """Return a (3, H, width) image of gray noise."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.rand(SIZE[0] // 8, width // 8, generator=generator)
    return (40 + 150 * resize_images(noise, (SIZE[0], width))).byte().expand(3, -1, -1)


def render_scene(length, *people, background_seed=0):
    """Return frames and labels. Later `people` occlude earlier ones.

    Each of `people` maps a frame number to (left, top, width, height), or to None if absent.
    """
    truth = torch.zeros(length, *SIZE, dtype=torch.long)
    for person, get_box in enumerate(people, 1):
        for t in range(length):
            if box := get_box(t):
                x, y, width, height = map(round, box)
                truth[t, max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)] = person
    foreground = PALETTE[truth].permute(0, 3, 1, 2)
    return torch.where(truth[:, None] > 0, foreground, create_background(background_seed)), truth


def create_trajectory(x, speed=0.0, y=20, size=(20, 50)):
    return lambda t: (x + speed * t, y, *size)


def extract_scene(
    frames, preset="balanced", device="cpu", detector=None, detections=None, **overrides
):
    return run_pipeline(
        create_color_pipeline(preset, device, detector, **overrides), frames, detections=detections
    )
