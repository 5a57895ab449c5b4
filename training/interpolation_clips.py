"""Synthetic keyframe intervals: crops that track a figure, and masks with SAM-like errors."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from hvx.boxes import compute_rois, get_box_centers, get_box_sizes
from hvx.ops.filters import blur_images, resize_images
from training.figures import HAIR, SKIN, Figure, sample_figure
from training.matte_clips import (
    CANVAS_SIZE,
    compress_clips,
    sample_color,
    sample_log_uniform,
    sample_noise,
    sample_texture,
)

FRAME_COUNT = 5
_SWATCHES = 512

Shape = tuple[int, int]


@cache
def make_grid(shape: Shape) -> Tensor:
    """Return (1, H, W, 2): each pixel's x and y from the center, as a fraction of the crop."""
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, *shape], align_corners=False) / 2


def to_tensor(values: NDArray | list) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def draw_clutter(rng: Generator) -> NDArray:
    """Return (H, W, 3): lines and ellipses at all scales, like a street or a forest."""
    palette = [sample_color(rng) for _ in range(rng.integers(2, 9))]
    image = Image.new("RGB", (2 * CANVAS_SIZE,) * 2, tuple(int(255 * c) for c in palette[0]))
    draw, slant, line_probability = ImageDraw.Draw(image), rng.normal(0, 0.2), rng.random()
    for size in np.sort(3 / rng.uniform(0.015, 1, int(sample_log_uniform(rng, 15, 600))))[::-1]:
        color = palette[rng.integers(len(palette))] * rng.uniform(0.6, 1.3)
        color = tuple(int(255 * min(c, 1)) for c in color)
        x, y = rng.uniform(0, 2 * CANVAS_SIZE, 2)
        if rng.random() < line_probability:
            angle = slant + np.pi / 2 * rng.integers(2) + rng.normal(0, 0.3) ** 3 * 9
            dx, dy = size * sample_log_uniform(rng, 1, 8) * np.array([np.cos(angle), np.sin(angle)])
            draw.line((x - dx, y - dy, x + dx, y + dy), color, int(size * rng.uniform(0.3, 1)))
        else:
            draw.ellipse((x - size, y - size, x + size * rng.random(), y + size), color)
    grain = 1 + sample_log_uniform(rng, 0.02, 0.15) * (sample_noise(rng, 2) + sample_noise(rng, 20))
    return np.asarray(image.reduce(2), np.float32) / 255 * grain[..., None]


@cache
def generate_swatches() -> tuple[Tensor, Tensor]:
    """Return (N, 3, H, W) textures and (N, 1, H, W) noise of unit variance."""
    rng = np.random.default_rng(0)
    images = [sample_texture(rng, 0.2) if n % 2 else draw_clutter(rng) for n in range(_SWATCHES)]
    noises = [sample_noise(rng, 16) + 0.4 * sample_noise(rng, 6) for _ in range(_SWATCHES)]
    textures = to_tensor(images).permute(0, 3, 1, 2).clamp(0, 1).contiguous()
    return textures, to_tensor(noises)[:, None]


def sample_image(image: Tensor, coordinates: Tensor) -> Tensor:
    """Sample a reflection-padded (C, h, w) image at (T, H, W, 2) points, as (C, T, H, W)."""
    flat = coordinates.flatten(0, 1)[None]
    sampled = F.grid_sample(image[None], flat, padding_mode="reflection", align_corners=False)
    return sampled[0].unflatten(1, coordinates.shape[:2])


def sample_noise_at(rng: Generator, coordinates: Tensor) -> Tensor:
    """Return (T, H, W) noise with a wavelength of a quarter unit of `coordinates`."""
    noise = generate_swatches()[1][rng.integers(_SWATCHES)]
    return sample_image(noise, coordinates + rng.uniform(-1, 1))[0]


def sample_swatch(rng: Generator, mean: NDArray | None, contrast: float) -> Tensor:
    image = generate_swatches()[0][rng.integers(_SWATCHES), rng.permutation(3)]
    image_mean = image.mean((1, 2), keepdim=True)
    center = image_mean if mean is None else to_tensor(mean)[:, None, None]
    return center + (image - image_mean) * contrast * (center + 0.15) / (image_mean + 0.15)


def sample_palette(rng: Generator, reference: NDArray | None = None) -> NDArray:
    """Return (6, 3): the color of each material. Some are copied from `reference`."""
    colors = np.stack([sample_color(rng) * rng.choice([1, 1, 0.3]) for _ in range(6)])
    colors[SKIN] = np.array([0.9, 0.68, 0.56]) * rng.uniform(0.35, 1.05) + rng.normal(0, 0.02)
    colors[HAIR] *= rng.uniform(0.2, 1)
    if rng.random() < 0.2:
        colors[3:] = colors[2] * rng.uniform(0.8, 1.2, (3, 1))
    if reference is not None:
        is_copied = rng.random((6, 1)) < rng.choice([0.1, 0.5, 0.9])
        colors = np.where(is_copied, reference * rng.uniform(0.8, 1.2, (6, 1)), colors)
    return colors


def render_figure(
    rng: Generator, body: Figure, colors: NDArray, coordinates: Tensor, pixel_size: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a figure's (3, T, H, W) colors, its alpha, and the index of the frontmost part."""
    ends, radii = to_tensor(body.ends), to_tensor(body.radii)
    start, axis = ends[:, :, 0, :2], ends[:, :, 1, :2] - ends[:, :, 0, :2] + 1e-4
    length = axis.norm(dim=-1, keepdim=True)
    tangent = axis / length
    normal = tangent.flip(-1) * to_tensor([-1, 1])
    points = F.pad(coordinates.flatten(1, 2), (0, 1), value=1).mT
    along, across = (
        torch.cat([value, -(value * start).sum(-1, keepdim=True)], -1) @ points
        for value in (tangent / length, normal)
    )
    clamped = along.clamp(0, 1)
    radius = torch.addcmul(radii[:, :1], clamped, radii[:, 1:] - radii[:, :1])
    depth = radius - ((along - clamped) * length).square_().addcmul_(across, across).sqrt_()
    z = (ends[..., 2].mean(2) + 0.3 * radii.mean(1))[..., None]
    # `max_pool2d` is several times faster than `argmax`.
    rank = depth.clamp(max=0.004).mul_(100).add_(z).clamp_(min=-99)
    part = F.max_pool2d(rank, (rank.shape[1], 1), return_indices=True)[1] // rank.shape[2]
    along, across, radius = (value.gather(1, part)[:, 0] for value in (along, across, radius))
    shape, part = coordinates.shape[:3], part[:, 0]

    # Texture coordinates are attached to each part, and shift with the figure's yaw.
    side = (across / (radius + 1e-3)).clamp(-1, 1)
    spans = (ends[0, :, 1] - ends[0, :, 0]).norm(dim=-1).clamp(min=0.04)[part]
    uv = torch.stack([across + radius * to_tensor(body.yaw)[:, None], along * spans], -1)
    uv = (uv + to_tensor(rng.uniform(-0.2, 0.2, (len(radii), 2)))[part]).view(*shape, 2)
    material = torch.from_numpy(body.materials)[part].view(shape)
    contrasts = [0.1, 0.4, *(sample_log_uniform(rng, 0.08, 1.2) for _ in range(4))]
    atlas = torch.cat([sample_swatch(rng, *p) for p in zip(colors, contrasts, strict=True)], 2)
    u, v = (uv * sample_log_uniform(rng, 0.4, 1.5) / (pixel_size * CANVAS_SIZE) * 2).unbind(-1)
    u = (0.98 * ((u % 4 - 2).abs() - 1) + 2 * material + 1) / len(colors) - 1
    color = sample_image(atlas, torch.stack([u, v], -1))

    flutter = to_tensor(body.ends[:, 0, 0, :2] + 0.1 * body.yaw[:, None])[:, None, None]
    folds = sample_noise_at(rng, sample_log_uniform(rng, 1.5, 5) * (uv + 0.2 * flutter))
    light_direction = to_tensor(rng.normal(0, sample_log_uniform(rng, 0.08, 0.3), 2))
    light = (normal @ light_direction).gather(1, part)
    shade = (1 + light * side - rng.uniform(-0.1, 0.4) * side**2).view(shape)
    shade += sample_log_uniform(rng, 0.03, 0.22) * (folds + sample_noise_at(rng, coordinates))
    distance = depth.amax(1).view(shape) + sample_log_uniform(rng, 0.001, 0.006) * folds
    return color * shade, (0.5 + distance / pixel_size).clamp(0, 1), part.view(shape)


def sample_crop_path(
    rng: Generator, body: Figure, times: NDArray, is_close_up: bool, shape: Shape
) -> tuple[NDArray, NDArray]:
    """Return (T, 2) crop centers and sizes, interpolated linearly between the two keyframes."""
    points = body.ends[[times.searchsorted(0), times.searchsorted(1)]][..., :2]
    points = (points[:, :3] if is_close_up else points).reshape(2, -1, 2)
    pad = rng.uniform(0.07, 0.2, 4) if is_close_up else np.full(4, 0.04)
    boxes = np.concatenate([points.min(1) - pad[:2], points.max(1) + pad[2:]], 1)
    if is_close_up or rng.random() < 0.15:
        # Simulate a crop that is clamped to the frame, and therefore static.
        boxes[:] = boxes.mean(0)
    rois = compute_rois(1000 * boxes + 5000, 0.1, shape, (10_000, 10_000)) / 1000 - 5
    # A smaller crop has the pixel density of the presets with larger inputs.
    size = get_box_sizes(rois) * rng.uniform(0.62, 1.2)
    slack = (get_box_sizes(rois) - size).mean(0)
    center = get_box_centers(rois) + rng.uniform(-0.5, 0.5, 2) * slack
    return tuple(value[0] + times[:, None] * (value[1] - value[0]) for value in (center, size))


def transform_figure(
    body: Figure, path: NDArray, scale: float = 1, radius_scale: float = 1
) -> Figure:
    ends = body.ends * scale + np.pad(path, ((0, 0), (0, 1)))[:, None, None]
    return body._replace(ends=ends, radii=body.radii * scale * radius_scale)


def render_scene(
    rng: Generator, times: NDArray, speed: float, is_close_up: bool, shape: Shape
) -> tuple[Tensor, Tensor]:
    """Return (3, T, H, W) frames and the figure's (T, H, W) visible alpha."""

    def sample_path(scale: float) -> NDArray:
        velocity, bend = rng.normal(0, scale * speed, (2, 2)) * [[1, 0.3], [0.3, 0.3]]
        return velocity * (times[:, None] - 0.5) + bend * (times[:, None] - 0.5) ** 2

    path = sample_path(0 if is_close_up else rng.choice([0.02, 0.1, 0.25]))
    body, colors = transform_figure(sample_figure(rng, times, speed), path), sample_palette(rng)
    center, size = sample_crop_path(rng, body, times, is_close_up, shape)
    if rng.random() < 0.5:
        # Add camera shake, attenuated on keyframes, whose crops are centered on the person.
        shake_std = sample_log_uniform(rng, 0.003, 0.035) * min(speed, 2)
        shake = rng.normal(0, shake_std, (FRAME_COUNT, 2))
        shake[[0, -1]] *= 0.2
        center = center + size * shake.repeat(len(times) // FRAME_COUNT, 0)
    offsets = to_tensor(size)[:, None, None] * make_grid(shape)
    coordinates = to_tensor(center)[:, None, None] + offsets
    extent = float(np.sqrt(size[0].prod()))
    pixel_size = extent / np.sqrt(np.prod(shape))

    def sample_plane(parallax: float) -> Tensor:
        zoom = 1 + to_tensor(rng.normal(0, 0.2 * parallax) * speed * times)[:, None, None, None]
        origin = to_tensor(center[0] + extent * sample_path(parallax))[:, None, None]
        scaled = (coordinates - origin) * zoom * sample_log_uniform(rng, 0.45, 1.4) / extent
        return scaled + to_tensor(rng.uniform(-1, 1, 2))

    def render_surface(uv: Tensor, match_probability: float) -> Tensor:
        mean = colors[rng.integers(5)] + rng.normal(0, 0.04, 3)
        mean = mean if rng.random() < match_probability else None
        swatch = sample_swatch(rng, mean, sample_log_uniform(rng, 0.3, 1.3))
        return sample_image(swatch, uv)

    def sample_layer_alpha(uv: Tensor, level: float) -> Tensor:
        stretch = to_tensor([sample_log_uniform(rng, 0.1, 2), sample_log_uniform(rng, 0.02, 1)])
        stretch = stretch.flip(0) if rng.random() < 0.3 else stretch
        return ((sample_noise_at(rng, uv * stretch) - level) * 3 / stretch.max() + 0.5).clamp(0, 1)

    def render_distractor() -> tuple[Tensor, Tensor]:
        # A thin figure that follows the same path simulates a bicycle or a stroller.
        thin = rng.random() < 0.2
        offset = center.mean(0) * [0, 1] + rng.normal(0, 0.35, 2) * size[0] * [1, 0.5]
        follows = thin or rng.random() < 0.5
        route = offset + (path + sample_path(0.02) if follows else sample_path(0.12))
        other = sample_figure(rng, times, speed * sample_log_uniform(rng, 0.1, 1.2))
        scale = sample_log_uniform(rng, 0.5, 1.25)
        other = transform_figure(other, route, scale, 0.35 if thin else 1)
        return render_figure(rng, other, sample_palette(rng, colors), coordinates, pixel_size)[:2]

    parallax = rng.choice([0, 0, 0.03, 0.12])
    image = render_surface(sample_plane(parallax), 0.2)
    for _ in range(rng.integers(3)):
        uv = sample_plane(parallax)
        image = image.lerp(render_surface(uv, 0.4), sample_layer_alpha(uv, rng.uniform(0, 1)))
    if rng.random() < 0.35:
        image = image.lerp(*render_distractor())
    color, alpha, part = render_figure(rng, body, colors, coordinates, pixel_size)
    if rng.random() < 0.35:
        shadow = blur_images(alpha, sample_log_uniform(rng, 2, 8))
        shadow = shadow.roll(rng.integers(-16, 16, 2).tolist(), (1, 2))
        image = image * (1 - rng.uniform(0.1, 0.6) * shadow)
    image = image.lerp(color, alpha)
    if rng.random() < 0.4:
        alpha = alpha * (part < len(body.radii) - 1)
    occluders = [render_distractor()] if rng.random() < 0.2 else []
    if rng.random() < 0.2:
        uv = sample_plane(2 * parallax)
        occluders.append((render_surface(uv, 0.15), sample_layer_alpha(uv, rng.uniform(0.5, 1.4))))
    for color, occluder_alpha in occluders:
        image, alpha = image.lerp(color, occluder_alpha), alpha * (1 - occluder_alpha)
    return image, alpha


def generate_clip(rng: Generator, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return frames (T, 3, H, W), and masks (T, H, W) as fields that are positive inside."""
    is_close_up = rng.random() < 0.13
    speed_range = (0.02, 1.5) if is_close_up or rng.random() < 0.1 else (0.8, 5)
    speed = sample_log_uniform(rng, *speed_range)
    shutter = [-1, 0, 1] if speed > 1 and rng.random() < 0.3 else [0]
    times = np.linspace(0, 1, FRAME_COUNT)[:, None] + rng.uniform(0.015, 0.06) * np.array(shutter)
    image, alpha = render_scene(rng, times.ravel(), speed, is_close_up, shape)
    frames = image.unflatten(1, (FRAME_COUNT, -1)).mean(2).transpose(0, 1)
    frames = frames * to_tensor(1 + rng.normal(0, 0.015 * min(speed, 2), (FRAME_COUNT, 1, 1, 1)))
    frames = frames + to_tensor(rng.normal(0, 0.003 * min(speed, 2), (FRAME_COUNT, 3, 1, 1)))
    frames = frames + sample_log_uniform(rng, 0.002, 0.02) * torch.randn(FRAME_COUNT, 1, *shape)
    blur_radius = sample_log_uniform(rng, 1.05, 1.6)
    if rng.random() < 0.25:
        # Simulate a distant person, whose crop is upsampled.
        blur_radius = sample_log_uniform(rng, 1.3, 3.5)
        small = resize_images(frames, (int(shape[0] / blur_radius), int(shape[1] / blur_radius)))
        frames = resize_images(small, shape)
    frames = blur_images(frames, min(blur_radius, 1.5)).clamp(0, 1)

    # Interpolate small errors between the keyframes, so that the contour is continuous in time.
    first, last = (
        sample_noise_at(rng, make_grid(shape) * sample_log_uniform(rng, 0.5, 2)) for _ in range(2)
    )
    errors = first.lerp(last, torch.linspace(0, 1, FRAME_COUNT)[:, None, None])
    errors = sample_log_uniform(rng, 0.02, 0.12) * errors + rng.normal(0.03, 0.04)
    errors = errors.clamp(-0.35, 0.35)
    alpha = alpha[len(shutter) // 2 :: len(shutter)]
    masks = blur_images(alpha, blur_radius + rng.uniform(0.3, 1.2)) - 0.5 + errors
    if rng.random() < 0.08:
        # A large error, such as a missing limb, affects only one keyframe.
        missing = (2 * sample_noise_at(rng, 0.3 * make_grid(shape))[0] - 2).clamp(0, 1)
        masks[-rng.integers(2)] -= missing
    return frames, masks


def generate_clips(seed: int, count: int, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return `count` stacked results of `generate_clip`."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    clips = [generate_clip(rng, shape) for _ in range(count)]
    frames, masks = map(torch.stack, zip(*clips, strict=True))
    return compress_clips(frames, rng) if rng.random() < 0.5 else frames, masks
