"""Textured videos for the tests of cut detection."""

import torch

from hvx.ops.filters import resize_images
from hvx.runtime.chunks import Chunk
from hvx.runtime.thumbnails import Thumbnails


def create_texture_video(seed, length, height=180, width=320, speed=0):
    """Return uint8 (T, 3, H, W) frames of smooth color noise that pans `speed` pixels a frame."""
    generator, total_width = torch.Generator().manual_seed(seed), width + speed * length
    noise = torch.rand(3, height // 14, total_width // 14, generator=generator)
    image = (20 + 200 * resize_images(noise, (height, total_width))).byte()
    return torch.stack([image[..., t * speed : t * speed + width] for t in range(length)])


def create_cut_video(seed, length, frame, *size, speed=1):
    """Return a video whose second shot starts at `frame`."""
    first, second = (create_texture_video(seed + n, length, *size, speed=speed) for n in (0, 1))
    return torch.cat([first[:frame], second[frame:]])


def paste_video(background, video, left, top):
    frames = background.clone()
    frames[..., top : top + video.shape[2], left : left + video.shape[3]] = video
    return frames


def create_chunk(frames, start=0):
    """Return a chunk of all of `frames`, numbered from `start`, and its thumbnails."""
    chunk = Chunk(list(frames), start, start, start + len(frames), start, 25, True)
    return chunk, Thumbnails(chunk)
