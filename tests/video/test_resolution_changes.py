"""A stream that changes resolution is read at its largest size, with each aspect ratio kept."""

from fractions import Fraction

import numpy as np
import pytest
from media_files import (
    FAST_X265,
    ORANGE,
    compute_mean_error,
    draw_numbered_image,
    draw_numbered_images,
    get_rgb_array,
    write_segments,
    write_video,
)

from hvx.video import video_file
from hvx.video.loading import open_source
from hvx.video.packet_index import build_packet_index

SIZES = (160, 90), (640, 360), (270, 480)
NO_B_FRAMES = {"bf": "0", "preset": "ultrafast"}


def create_segments(sizes=SIZES):
    return [
        [draw_numbered_image(3 * index + n, *size) for n in range(3)]
        for index, size in enumerate(sizes)
    ]


@pytest.mark.parametrize(
    ("suffix", "codec", "pix_fmt", "options"),
    [
        *((suffix, "libx264", "yuv420p", NO_B_FRAMES) for suffix in ("mp4", "mkv", "ts")),
        *((suffix, "libx265", "yuv420p", FAST_X265) for suffix in ("mkv", "ts")),
        ("ts", "mpeg2video", "yuv420p", None),
        ("webm", "libvpx", "yuv420p", {"deadline": "realtime"}),
        ("webm", "libvpx-vp9", "yuv420p", {"deadline": "realtime"}),
        ("mkv", "libsvtav1", "yuv420p", {"preset": "11"}),
        ("mkv", "mjpeg", "yuvj420p", None),
        ("mkv", "prores", "yuv422p10le", None),
        ("mov", "png", "rgb24", None),
    ],
)
def test_frames_are_letterboxed_into_the_largest_size(tmp_path, suffix, codec, pix_fmt, options):
    path = write_segments(tmp_path / f"a.{suffix}", create_segments(), codec, pix_fmt, options)
    video = open_source(path)
    assert (video.width, video.height, video.read_options) == (640, 360, {"size": [640, 360]})
    frames = list(video.read())
    assert [frame.number for frame in frames] == list(range(9))
    for frame in frames:
        actual, expected = get_rgb_array(frame), draw_numbered_image(frame.number, 640, 360)
        if frame.number >= 6:
            expected = np.pad(
                draw_numbered_image(frame.number, 202, 360), [(0, 0), (218, 220), (0, 0)]
            )
            assert max(actual[:, :216].max(), actual[:, 424:].max()) <= 1
        assert compute_mean_error(actual, expected) < 5
        assert next(video.read(frame.number)).pixels.equal(frame.pixels)


def test_each_segment_keeps_its_sample_aspect_ratio(tmp_path):
    def set_anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    first = write_video(tmp_path / "1.ts", draw_numbered_images(3, 96, 64))
    second = write_video(tmp_path / "2.ts", draw_numbered_images(3, 96, 128), setup=set_anamorphic)
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    frames = list(open_source(path).read())
    assert len(frames) == 6
    assert all(
        compute_mean_error(get_rgb_array(f), draw_numbered_image(f.number % 3, 192, 128)) < 5
        for f in frames
    )


def test_untagged_segments_keep_their_color_matrices(tmp_path):
    first = write_video(tmp_path / "1.ts", draw_numbered_images(2, 640, 32), matrix="itu601")
    second = write_video(tmp_path / "2.ts", draw_numbered_images(2, 1280, 64), matrix="itu709")
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    colors = [get_rgb_array(frame)[48, 24] for frame in open_source(path).read()]
    assert np.abs(np.subtract(colors, ORANGE)).max() <= 6, "the other matrix is off by 10"


def test_read_options_without_a_size_stretch_to_the_first_size(tmp_path):
    path = write_segments(tmp_path / "a.ts", create_segments(), options=NO_B_FRAMES)
    frames = list(open_source(path, read_options={}).read())
    assert len(frames) == 9
    assert all(
        compute_mean_error(get_rgb_array(f), draw_numbered_image(f.number, 160, 90)) < 6
        for f in frames
    )


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_constant_resolution_decodes_no_keyframe_while_indexing(tmp_path, suffix, monkeypatch):
    path = write_video(tmp_path / f"a.{suffix}", draw_numbered_images(30))
    with monkeypatch.context() as patch:
        patch.setattr(
            video_file,
            "build_packet_index",
            lambda *_: pytest.fail("opening must not index packets"),
        )
        video = open_source(path)
    assert video.read_options == {}
    assert build_packet_index(path, 0).aspect_ratios == {}
