"""Devices and seeded inputs for the tests of the ops."""

import numpy as np
import pytest
import torch
from scipy import ndimage

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
on_devices = pytest.mark.parametrize("device", DEVICES)


def make_noise(seed, *shape, sigma=0.0):
    """Float64 noise with unit variance, smoothed over its last two dimensions."""
    values = np.random.default_rng(seed).standard_normal(shape)
    if sigma:
        values = ndimage.gaussian_filter(values, sigma, axes=(-2, -1), mode="wrap")
        values = (values - values.mean()) / values.std()
    return torch.from_numpy(values)


def make_texture(seed, *shape):
    return make_noise(seed, *shape, sigma=2).mul(1.5).sigmoid()


def make_moving_disc(seed, length, size=(96, 112), step=(3, 1)):
    """A red disc that crosses a static blue background: (T, 3, H, W) frames and their masks."""
    y, x = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    disc = (x - size[1] / 4) ** 2 + (y - size[0] / 3) ** 2 < (size[0] / 5) ** 2
    color_offset = torch.tensor([0.5, 0, -0.5]).view(3, 1, 1)
    body, background = (
        make_texture(seed + n, 3, *size) * 0.6 + 0.2 + color_offset * (0.4 - 0.8 * n)
        for n in (0, 1)
    )
    shifts = [(t * step[1], t * step[0]) for t in range(length)]
    masks = torch.stack([disc.roll(shift, (0, 1)) for shift in shifts])
    bodies = torch.stack([body.roll(shift, (1, 2)) for shift in shifts])
    return torch.where(masks[:, None], bodies, background), masks


def compute_iou(first, second):
    return (first & second).sum((-2, -1)) / (first | second).sum((-2, -1))


def assert_close(actual, expected, tolerance=1e-9):
    expected = torch.as_tensor(expected).to(actual)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
