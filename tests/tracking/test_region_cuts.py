"""Cuts in a part of the frame."""

import numpy as np
import pytest
import torch
from cut_scenes import create_chunk, create_cut_video, create_texture_video, paste_video

from hvx.tracking.region_cuts import detect_region_cuts

LENGTH, START = 10, 100
BACKGROUND = create_texture_video(9, LENGTH, speed=1)


def find_cuts(frames, is_causal):
    """Return (frame index, box) pairs. With `is_causal`, each frame is the last of its chunk."""
    calls = [(t, t + 1) for t in range(len(frames))] if is_causal else [(0, len(frames))]
    return [
        (cut.frame - START, cut.box)
        for start, stop in calls
        for cut in detect_region_cuts(
            *create_chunk(frames[:stop], START), range(START + start, START + stop)
        )
    ]


pytestmark = pytest.mark.parametrize("is_causal", [False, True])


@pytest.mark.parametrize(
    ("frame", "box"),
    [
        (1, (41, 33, 130, 101)),
        (4, (0, 0, 160, 180)),
        (6, (275, 140, 320, 180)),
        (9, (9, 71, 300, 170)),
    ],
)
def test_region_cut_has_its_frame_and_box(frame, box, is_causal):
    left, top, right, bottom = box
    video = create_cut_video(0, LENGTH, frame, bottom - top, right - left)
    [(actual_frame, actual_box)] = find_cuts(paste_video(BACKGROUND, video, left, top), is_causal)
    assert actual_frame == frame
    np.testing.assert_allclose(actual_box, box, atol=4)


@pytest.mark.parametrize("swapped", [(0, 1), (0, 3), (0, 5)])
def test_only_swapped_tiles_are_covered(swapped, is_causal):
    tiles = torch.stack([create_texture_video(n, LENGTH, 84, 100, speed=1) for n in range(6)])
    tiles[list(swapped), 5:] = tiles[list(swapped[::-1]), 5:]
    frames, corners = (
        torch.zeros_like(BACKGROUND),
        [(4 + n % 3 * 106, 3 + n // 3 * 90) for n in range(6)],
    )
    for tile, corner in zip(tiles, corners, strict=True):
        frames = paste_video(frames, tile, *corner)
    cuts, centers = find_cuts(frames, is_causal), np.add(corners, (50, 42))
    assert {frame for frame, _ in cuts} == {5}
    is_covered = np.any([((b[:2] < centers) & (centers < b[2:])).all(1) for _, b in cuts], 0)
    assert tuple(np.flatnonzero(is_covered)) == swapped


@pytest.mark.parametrize("speed", [30, 90])
def test_fast_rectangular_occluder_is_not_a_cut(speed, is_causal):
    frames, occluder = BACKGROUND.clone(), create_texture_video(0, 1, 120, 70)[0]
    for t in range(3, LENGTH):
        left = (t - 2) * speed - 70
        visible = frames[t, :, 30:150, max(left, 0) : left + 70]
        visible[:] = occluder[..., max(-left, 0) :][..., : visible.shape[2]]
    assert find_cuts(frames, is_causal) == []


def test_pan_flash_and_time_lapse_in_a_tile_are_not_cuts(is_causal):
    pan = create_texture_video(0, LENGTH, 90, 120, speed=25)[[0] * 4 + list(range(6))]
    flashes = create_texture_video(0, LENGTH, 90, 120)
    flashes[3], flashes[7:9] = flashes[3] // 2 + 120, 255
    time_lapse = torch.cat([create_texture_video(n, 1, 90, 120) for n in range(LENGTH)])
    for video in (pan, flashes, time_lapse):
        cuts = find_cuts(paste_video(BACKGROUND, video, 50, 40), is_causal)
        # Without lookahead, frame 1 of a time-lapse has no step to be compared with.
        assert [frame for frame, _ in cuts] == [1] * (is_causal and video is time_lapse)


def test_whole_frame_cut_is_not_a_region_cut(is_causal):
    assert find_cuts(create_cut_video(0, LENGTH, 5), is_causal) == []


@pytest.mark.parametrize("size", [(1, 1), (8, 200), (12, 12), (13, 40)])
def test_tiny_frames_have_no_region_cuts(size, is_causal):
    assert find_cuts(create_cut_video(0, 4, 2)[..., : size[0], : size[1]], is_causal) == []
