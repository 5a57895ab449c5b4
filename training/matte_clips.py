"""Synthetic clips of a sharp, blurred or hairy edge, with exact alpha and a perturbed mask.

Textures are procedural, or cropped from the public-domain and CC0 photographs in scikit-image.
"""

from functools import cache

import av
import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates
from skimage import data
from torch import Tensor

FRAME_COUNT, FRAME_SIZE, CANVAS_SIZE = 6, 80, 128
PHOTO_NAMES = ("astronaut", "chelsea", "coffee", "rocket", "camera", "brick", "grass", "gravel")
_Y, _X = np.mgrid[:CANVAS_SIZE, :CANVAS_SIZE].astype(np.float32) - CANVAS_SIZE / 2


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_noise(rng: Generator, scale: float) -> NDArray:
    """Return smooth noise of about unit variance, with a wavelength of `scale` pixels."""
    count = max(round(CANVAS_SIZE / scale), 2)
    coarse = Image.fromarray(rng.standard_normal((count, count), np.float32))
    return np.asarray(coarse.resize((CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.BICUBIC))


def sample_color(rng: Generator) -> NDArray:
    tint = rng.normal(0, sample_log_uniform(rng, 0.04, 0.5), 3)
    return (rng.uniform(0.04, 0.95) * (1 + tint)).clip(0, 1).astype(np.float32)


@cache
def _load_photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(data, name)()).convert("RGB")


def sample_texture(rng: Generator, flat_probability: float) -> NDArray:
    """Return (H, W, 3): near-uniform with `flat_probability`, otherwise a photo or shapes."""
    base = sample_color(rng)
    if rng.random() < flat_probability:
        amplitude = sample_log_uniform(rng, 0.01, 0.2)
        shade = 1 + amplitude * sample_noise(rng, sample_log_uniform(rng, 20, 80))
        amplitude = sample_log_uniform(rng, 0.002, 0.1)
        shade += amplitude * sample_noise(rng, sample_log_uniform(rng, 1.5, 8))
        return base * shade[..., None]
    if rng.random() < 0.6:
        photo = _load_photo(rng.choice(PHOTO_NAMES))
        side = min(sample_log_uniform(rng, 40, 400), min(photo.size))
        x, y = (rng.uniform(0, length - side) for length in photo.size)
        image = photo.resize((CANVAS_SIZE, CANVAS_SIZE), box=(x, y, x + side, y + side))
        pixels = np.asarray(image, np.float32)[..., rng.permutation(3)] / 255
    else:
        image = Image.new(
            "RGB", (2 * CANVAS_SIZE, 2 * CANVAS_SIZE), tuple(int(255 * c) for c in base)
        )
        draw = ImageDraw.Draw(image)
        for _ in range(int(sample_log_uniform(rng, 3, 60))):
            x, y = rng.uniform(-40, 2 * CANVAS_SIZE, 2)
            box = (x, y, x + sample_log_uniform(rng, 3, 250), y + sample_log_uniform(rng, 3, 250))
            shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            shape(box, tuple(int(255 * c) for c in sample_color(rng)))
        sigma = sample_log_uniform(rng, 0.3, 2)
        pixels = gaussian_filter(np.asarray(image.reduce(2), np.float32) / 255, (sigma, sigma, 0))
    pixels = pixels * (1 + sample_log_uniform(rng, 0.01, 0.25) * sample_noise(rng, 3))[..., None]
    if rng.random() < 0.6:
        pixels = base + (pixels - pixels.mean((0, 1))) * rng.uniform(0.2, 1) * (base + 0.4)
    return pixels


def sample_contour(rng: Generator) -> tuple[NDArray, NDArray]:
    """Return a body's signed distance and its coordinate along the contour, in pixels.

    Limbs are randomly added to the body or subtracted from it.
    """
    angle = rng.uniform(0, 2 * np.pi)
    across = np.float32(np.cos(angle)) * _X + np.float32(np.sin(angle)) * _Y
    along = np.float32(np.cos(angle)) * _Y - np.float32(np.sin(angle)) * _X
    phi = across + rng.normal(0, 5) - rng.normal(0.002, 0.004) * along**2
    coarse_noise = sample_log_uniform(rng, 0.5, 7) * sample_noise(rng, 40)
    phi += coarse_noise + sample_log_uniform(rng, 0.05, 1) * sample_noise(rng, 9)
    for _ in range(rng.choice(3, p=[0.65, 0.25, 0.1])):
        x, y, rotation = rng.normal(0, 14), rng.normal(0, 14), rng.uniform(0, np.pi)
        cos, sin = float(np.cos(rotation)), float(np.sin(rotation))
        u, v = cos * (_X - x) + sin * (_Y - y), cos * (_Y - y) - sin * (_X - x)
        limb = sample_log_uniform(rng, 1.5, 14) - np.hypot((abs(u) - rng.uniform(0, 50)).clip(0), v)
        phi = rng.choice([np.maximum(phi, limb), np.minimum(phi, -limb), limb], p=[0.5, 0.3, 0.2])
    return phi, along


def draw_hair_strands(rng: Generator, phi: NDArray) -> NDArray:
    """Return the alpha of hair strands that leave the contour at a shallow angle."""
    image = Image.new("L", (3 * CANVAS_SIZE, 3 * CANVAS_SIZE))
    draw, (dy, dx) = ImageDraw.Draw(image), np.gradient(phi)
    roots, angle_std = np.argwhere(abs(phi - 1) < 3), sample_log_uniform(rng, 0.1, 0.9)
    for y, x in rng.choice(roots, int(sample_log_uniform(rng, 2, 60))) if len(roots) else ():
        heading = np.arctan2(dy[y, x], dx[y, x]) + np.pi / 2 + rng.normal(0, angle_std)
        headings = heading + rng.normal(0, 0.12 * angle_std, 12).cumsum().cumsum() / 2
        steps = sample_log_uniform(rng, 0.8, 6) * np.stack([np.cos(headings), np.sin(headings)], 1)
        points = 3 * (steps.cumsum(0) + np.array([x, y]))
        opacity, width = int(rng.uniform(90, 255)), int(sample_log_uniform(rng, 1, 6))
        draw.line(points.ravel().tolist(), opacity, width)
    return np.asarray(image.reduce(3), np.float32) / 255


def sample_foreground(rng: Generator) -> NDArray:
    """Return (H, W, 4): the edge of a person, as premultiplied color and alpha."""
    phi, along = sample_contour(rng)
    has_hair = rng.random() < 0.65
    foreground = sample_texture(rng, 0.7 if has_hair else 0.3)
    alpha = (0.5 + phi).clip(0, 1)
    if has_hair:
        if rng.random() < 0.6:
            foreground = foreground * rng.uniform(0.15, 0.6)
        slant = phi + rng.normal(0, 0.2) * along + 1.5 * sample_noise(rng, 30)
        uv = [slant / sample_log_uniform(rng, 0.8, 3), along / sample_log_uniform(rng, 3, 30)]
        streaks = map_coordinates(sample_noise(rng, 1), uv, order=1, mode="grid-wrap")
        width = sample_log_uniform(rng, 2, 12) * np.exp(0.6 * sample_noise(rng, 35)).clip(0, 2.5)
        ramp = phi / width + sample_log_uniform(rng, 0.05, 0.5) * streaks
        alpha = (0.5 + ramp).clip(0, 1)
        if rng.random() < 0.8:
            extent = sample_log_uniform(rng, 4, 18) * np.exp(0.6 * sample_noise(rng, 30)).clip(0, 2)
            haze = rng.uniform(0.1, 0.8) * (1 + phi / extent).clip(0, 1) ** rng.uniform(0.5, 2)
            alpha += (1 - alpha) * (haze * (1 + rng.uniform(0.1, 0.6) * streaks)).clip(0, 1)
        if rng.random() < 0.7:
            alpha += (1 - alpha) * draw_hair_strands(rng, phi)
        foreground = foreground * (1 + sample_log_uniform(rng, 0.03, 0.3) * streaks)[..., None]
        if rng.random() < 0.6:
            # Simulate backlighting where the hair is thin.
            translucency = (1 - gaussian_filter(alpha, 1.5))[..., None] ** rng.uniform(0.5, 1)
            weight = translucency * rng.uniform(0.05, 0.45)
            foreground = foreground + weight * (0.4 + 0.6 * sample_color(rng) - foreground)
    # Add distractor edges near the contour, like a collar, a hairline or a rim light.
    if rng.random() < 0.35:
        rim = sample_log_uniform(rng, 2, 20) * np.exp(0.4 * sample_noise(rng, 40))
        inner = ((phi - rim) / sample_log_uniform(rng, 1, 8)).clip(0, 1)[..., None]
        weight = inner * rng.uniform(0.3, 1)
        foreground = foreground + weight * (sample_texture(rng, 0.7) - foreground)
    if rng.random() < 0.5:
        rim_light = np.exp(-(phi / sample_log_uniform(rng, 1, 8)).clip(0))[..., None]
        weight = rim_light * sample_log_uniform(rng, 0.03, 0.4)
        foreground = foreground + weight * (sample_color(rng) - foreground)
    sigma_range = (0.3, 1.1) if rng.random() < 0.85 else (1, 3.5)
    sigma = sample_log_uniform(rng, *sigma_range)
    alpha = alpha[..., None]
    rgba = np.concatenate([alpha * foreground.clip(0, 1), alpha], 2, dtype=np.float32)
    return gaussian_filter(rgba, (sigma, sigma, 0))


def sample_path(rng: Generator, static_probability: float, max_speed: float) -> NDArray:
    """Return (T, 2) positions, which are constant with `static_probability`."""
    speed = 0 if rng.random() < static_probability else sample_log_uniform(rng, 0.15, max_speed)
    velocity = rng.normal(0, speed, 2) + rng.normal(0, speed / 4, (FRAME_COUNT, 2)).cumsum(0)
    path = velocity.cumsum(0)
    return path - path.mean(0)


def crop_along_path(canvas: NDArray, path: NDArray) -> Tensor:
    """Return (T, C, FRAME_SIZE, FRAME_SIZE) crops of an (H, W, C) canvas along `path`."""
    line = (torch.arange(FRAME_SIZE) + 0.5 - FRAME_SIZE / 2) * 2 / CANVAS_SIZE
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    grid = grid + torch.tensor(path * 2 / CANVAS_SIZE).float()[:, None, None]
    images = torch.tensor(canvas).float().permute(2, 0, 1).expand(len(path), -1, -1, -1)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def generate_clip(rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return frames (T, 3, H, W), ground-truth alpha (T, H, W) and masks (T, H, W)."""
    person, path = sample_foreground(rng), sample_path(rng, 0.35, 6)
    if rng.random() < (0.3 if path.any() else 0.1):
        # Displace the person on the first frame, which exposes the background behind the edge.
        path[0] += rng.normal(0, 25, 2)
    mask = gaussian_filter(person[..., 3], sample_log_uniform(rng, 0.7, 3)) > rng.uniform(0.3, 0.65)
    phi = np.where(mask, distance_transform_edt(mask) - 0.5, 0.5 - distance_transform_edt(~mask))
    phi = phi if mask.any() else np.full(mask.shape, -CANVAS_SIZE)
    error = sample_log_uniform(rng, 0.4, 2.2)
    bias = rng.normal(0, 0.5)
    phi = phi + error * (bias + 0.8 * sample_noise(rng, sample_log_uniform(rng, 12, 50)))
    if rng.random() < 0.4:
        # Add local high-frequency noise to the mask's contour.
        amplitude = sample_log_uniform(rng, 0.3, 1.5)
        phi += amplitude * sample_noise(rng, 5) * sample_noise(rng, 30).clip(0)
    moving = crop_along_path(np.dstack([person, gaussian_filter(phi, 1)]), path)
    foreground, alpha, phi = moving.split([3, 1, 1], 1)

    # Masks jitter on every frame, and change abruptly on keyframes.
    keyframe_error = 0.0
    for index in range(FRAME_COUNT):
        if index == 0 or rng.random() < 0.35:
            size = 4 if rng.random() < 0.04 else sample_log_uniform(rng, 0.2, 1)
            keyframe_error = error * size * sample_noise(rng, sample_log_uniform(rng, 10, 40))
        frame_error = keyframe_error + 0.15 * sample_noise(rng, 8)
        phi[index, 0] += torch.tensor(frame_error[:FRAME_SIZE, :FRAME_SIZE])
    if rng.random() < 0.06:
        # Simulate a late detection, which puts the person into the background model.
        phi[0] = -1
    elif rng.random() < 0.25:
        # The first frame shows only the background.
        foreground[0], alpha[0], phi[0] = 0, 0, -1

    # A background with the foreground's mean color carries little signal, so resample it once.
    mean_color = foreground.sum((0, 2, 3), keepdim=True) / (alpha.sum() + 1)
    canvas = sample_texture(rng, 0.35)
    if np.linalg.norm(canvas.mean((0, 1)) - mean_color.flatten().numpy()) < 0.25:
        canvas = sample_texture(rng, 0.35)
    background = crop_along_path(canvas, sample_path(rng, 0.55, 6)).clamp(0, 1)
    if rng.random() < 0.3:
        # Extend the mask into background whose color is similar to the foreground's.
        distance = (background - mean_color).square().sum(1, keepdim=True)
        similarity = F.avg_pool2d(distance, 5, 1, 2).div(-0.04).exp()
        phi += rng.uniform(2, 9) * (similarity - similarity.mean()).clamp(min=0)
    frames = foreground + (1 - alpha) * background
    frames += sample_log_uniform(rng, 0.0005, 0.015) * torch.randn(alpha.shape)
    return frames.clamp(0, 1), alpha[:, 0], phi[:, 0] > 0


def compress_clips(frames: Tensor, rng: Generator) -> Tensor:
    """Encode and decode (B, T, 3, H, W) clips with H.264, stacked vertically as one video."""
    stack = (frames.permute(1, 0, 3, 4, 2).flatten(1, 2) * 255).round().byte().contiguous()
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *stack.shape[1:3], "yuv420p"
    encoder.options = {"preset": "veryfast", "crf": str(rng.integers(10, 25))}
    encoder.thread_count = 1
    video_frames = [av.VideoFrame.from_ndarray(image.numpy()) for image in stack]
    packets = [packet for image in [*video_frames, None] for packet in encoder.encode(image)]
    decoder = av.CodecContext.create("h264", "r")
    decoded = [
        frame.to_ndarray(format="rgb24") for p in [*packets, None] for frame in decoder.decode(p)
    ]
    pixels = torch.from_numpy(np.stack(decoded)).unflatten(1, (len(frames), -1))
    return pixels.permute(1, 0, 4, 2, 3) / 255


def generate_clips(seed: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `count` stacked results of `generate_clip`."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    clips = [generate_clip(rng) for _ in range(count)]
    frames, alpha, masks = map(torch.stack, zip(*clips, strict=True))
    return compress_clips(frames, rng) if rng.random() < 0.8 else frames, alpha, masks
