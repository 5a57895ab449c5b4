"""Shot boundaries inside a static border, and shots that are as short as a flash."""

from dataclasses import replace

import pytest
import torch
from cut_scenes import create_chunk, create_cut_video, create_texture_video, paste_video

from hvx.config import load_config
from hvx.pipeline.shots import detect_shots

SETTINGS = load_config().settings.shots
# The picture's left, top, width and height, in a frame of 320x180.
PICTURES = {
    "pillarbox": (110, 0, 101, 180),
    "letterbox": (0, 35, 320, 110),
    "box": (21, 9, 180, 120),
}


def find_shots(frames):
    return detect_shots(*create_chunk(frames), 0, SETTINGS)


def add_border(video, left, top, is_textured=False):
    return paste_video(create_texture_video(9, len(video)) * is_textured, video, left, top)


@pytest.mark.parametrize("is_textured", [False, True])
@pytest.mark.parametrize("name", PICTURES)
def test_cut_inside_static_border_is_detected_with_and_without_lookahead(name, is_textured):
    left, top, width, height = PICTURES[name]
    frames = add_border(create_cut_video(0, 12, 7, height, width), left, top, is_textured)
    assert find_shots(frames) == [0, 7]
    chunk, thumbnails = create_chunk(frames[:8], start=100)
    assert detect_shots(replace(chunk, start=107), thumbnails, 100, SETTINGS) == [107]


def test_border_may_start_within_the_chunk():
    bordered = add_border(create_cut_video(0, 12, 6, 180, 101), 110, 0)
    assert find_shots(torch.cat([create_texture_video(5, 6), bordered])) == [0, 6, 12]


@pytest.mark.parametrize("is_textured", [False, True])
def test_dissolve_inside_static_border_starts_one_shot(is_textured):
    weight = ((torch.arange(44) - 32) / 8 + 0.5).clamp(0, 1)[:, None, None, None]
    first, second = (create_texture_video(n, 44, 180, 101).float() for n in (0, 1))
    _, start = find_shots(add_border(first.lerp(second, weight).byte(), 110, 0, is_textured))
    assert abs(start - 32) <= 4


def test_fade_inside_bars_starts_one_shot():
    gain = ((torch.arange(24) - 8) / 30).clamp(0, 1)[:, None, None, None]
    video = (gain * create_texture_video(0, 24, 180, 101)).byte()
    assert len(find_shots(add_border(video, 110, 0))) == 2


def test_flash_and_pan_inside_bars_are_not_cuts():
    video = create_texture_video(0, 16, 180, 101, speed=20)[[0] * 10 + list(range(6))]
    video[4:6] = 255
    assert find_shots(add_border(video, 110, 0)) == [0]


def test_change_of_a_part_of_the_picture_is_not_a_shot():
    inset, tile = create_cut_video(0, 8, 4, 60, 80), create_cut_video(0, 8, 4, 180, 101)
    assert find_shots(add_border(inset, 30, 30, is_textured=True)) == [0]
    assert find_shots(paste_video(create_texture_video(9, 8, speed=2), tile, 0, 0)) == [0]


@pytest.mark.parametrize("length", [1, 2, 4])
def test_cutaway_of_two_or_more_frames_is_a_shot(length):
    frames = create_texture_video(0, 16, speed=1)
    frames[5 : 5 + length] = create_texture_video(1, length, speed=1)
    assert find_shots(frames) == ([0, 5, 5 + length] if length > 1 else [0])


def test_flash_with_its_own_shadows_is_not_a_cutaway():
    frames = create_texture_video(0, 12) // 4
    frames[5:7] += create_texture_video(1, 2) // 4 * 3
    assert find_shots(frames) == [0]
