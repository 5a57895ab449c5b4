"""An articulated body of capsules, from which upright silhouettes are drawn."""

import math

import torch
from torch import Tensor

SKIN, SHIRT, TROUSERS = 1, 2, 3
# The canvas, in pixels and in body heights.
_SIZE = (144, 112)
_SPAN = 1.2
# The fraction of bodies that the frame truncates between the chest and the shins.
_TRUNCATED_FRACTION = 0.25


def draw_bodies(count: int, generator: torch.Generator) -> Tensor:
    """Return (count, H, W) standing and walking people: 0, SKIN, SHIRT or TROUSERS."""

    def draw_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, generator=generator)

    def make_point(x: Tensor | float, y: Tensor | float, z: Tensor | float = 0.0) -> Tensor:
        return torch.stack([torch.zeros(count) + value for value in (x, y, z)], -1)

    def extend_limb(start: Tensor, length: float, swing: Tensor, spread: Tensor) -> Tensor:
        direction = make_point(spread.sin(), spread.cos() * swing.cos(), spread.cos() * swing.sin())
        return start + length * direction

    # Lengths are fractions of the body's height, measured down from the crown.
    build, stride = draw_uniform(0.95, 1.35), draw_uniform(-0.5, 0.5) * draw_uniform(0.2, 1)
    lean = draw_uniform(-0.02, 0.1)
    head = make_point(0, 0.065, lean + 0.01)
    bones = [(head, head + make_point(0, 0.02), 0.055 + 0 * build, SKIN)]
    bones.append((head, make_point(0, 0.2, lean), 0.03 * build, SKIN))
    for side in (-1, 1):
        shoulder = make_point(side * 0.095 * build, 0.21, lean)
        hip = make_point(side * 0.05 * build, 0.5)
        spread, swing = side * draw_uniform(0, 0.12), side * stride
        knee = extend_limb(hip, 0.24, swing, spread)
        bend = draw_uniform(0, 1) * draw_uniform(0, 1) * 1.5 * stride.abs()
        ankle = extend_limb(knee, 0.23, swing - bend, spread)
        spread = side * (0.08 + draw_uniform(0, 1) ** 4)
        elbow = extend_limb(shoulder, 0.17, -0.8 * swing, spread)
        bend = 1.6 * draw_uniform(0, 1) ** 2
        hand = extend_limb(elbow, 0.2, -0.8 * swing + bend, spread * draw_uniform(-0.5, 1))
        chest = make_point(side * 0.04 * build, 0.23, lean)
        bones += [
            (hip, knee, 0.052 * build, TROUSERS),
            (knee, ankle, 0.036 * build, TROUSERS),
            (ankle, ankle + make_point(side * 0.01, 0.01, 0.07), 0.022 * build, TROUSERS),
            (chest, make_point(side * 0.03, 0.47), 0.066 * build, SHIRT),
            (elbow, hand, 0.025 * build, SKIN),
            (shoulder, elbow, 0.033 * build, SHIRT),
        ]

    yaw = draw_uniform(0, math.tau)
    height, width = _SIZE
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    pixels = torch.stack([x - width / 2, y - 0.05 * height], -1) * _SPAN / height

    def project_joint(joint: Tensor) -> Tensor:
        horizontal = joint[:, 0] * yaw.cos() + joint[:, 2] * yaw.sin()
        return torch.stack([horizontal, joint[:, 1]], -1)[:, None, None]

    bodies = torch.zeros(count, height, width, dtype=torch.uint8)
    for start, end, radius, material in bones:
        offset, axis = pixels - project_joint(start), project_joint(end) - project_joint(start)
        along = ((offset * axis).sum(-1) / axis.square().sum(-1).clamp(min=1e-9)).clamp(0, 1)
        bodies[(offset - along[..., None] * axis).norm(dim=-1) < radius[:, None, None]] = material
    bottom = torch.where(draw_uniform(0, 1) < _TRUNCATED_FRACTION, draw_uniform(0.35, 0.85), 2)
    return bodies * (pixels[..., 1] < bottom[:, None, None])
