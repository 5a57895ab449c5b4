"""The overlay keeps the source's timestamps, colors and audio."""

from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import (
    ORANGE,
    compute_mean_error,
    decode_video,
    draw_numbered_image,
    draw_numbered_images,
    find_beep_time,
    get_rgb_array,
    make_color_tag_setter,
    make_scene_labels,
    read_frame_number,
    write_video,
)
from PIL import Image

from hvx.exports import write_export
from hvx.exports.palette import get_person_color
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source


def export_overlay(source, start=0, stop=None, labels=None):
    video = open_source(source)
    if labels is None:
        labels = np.zeros(((stop or video.frame_count) - start, video.height, video.width))
    volumes = Volumes.from_labels(labels, start, video.fps)
    return write_export("overlay", volumes, source.parent / "out", video)


@pytest.mark.parametrize("start", [0, 7])
def test_overlay_draws_only_on_masks(tmp_path, start):
    labels = make_scene_labels().repeat(8, 1).repeat(8, 2)[3:5]
    source = write_video(tmp_path / "a.mp4", draw_numbered_images(10, 768, 512))
    times, frames = decode_video(export_overlay(source, start, labels=labels))
    assert times == [0, 0.04]
    assert [read_frame_number(image) for image in frames] == [start, start + 1]
    assert frames[0][400, 640].tolist() == pytest.approx(get_person_color(3), abs=30)
    assert frames[1][400, 640].tolist() == pytest.approx([90] * 3, abs=4), "person 3 has left"
    tinted = [0.75 * 90 + 0.25 * value for value in get_person_color(3)]
    assert frames[0][330:500, 650:760].mean((0, 1)).tolist() == pytest.approx(tinted, abs=4)
    assert frames[0][172:190, 690:720].std((0, 1)).min() > 10, "the id is above the head"


@pytest.mark.parametrize("start", [0, 10, 80])
@pytest.mark.parametrize(
    ("suffix", "audio"),
    [("mp4", "aac"), ("ts", "aac"), ("mov", "pcm_s16le"), ("mkv", "libopus"), ("ts", "ac3")],
)
def test_audio_stays_in_sync_at_29_97_fps(tmp_path, suffix, audio, start):
    rate = Fraction(30000, 1001)
    source = write_video(
        tmp_path / f"a.{suffix}",
        draw_numbered_images(120),
        rate=rate,
        audio=audio,
        beep_seconds=3.2,
    )
    path = export_overlay(source, start, 110)
    source_times, output_times = np.array(decode_video(source)[0]), decode_video(path)[0]
    assert output_times == pytest.approx(source_times[start:110] - source_times[start], abs=1e-6)
    assert find_beep_time(path) == pytest.approx(
        find_beep_time(source) - source_times[start], abs=0.003
    )
    with av.open(str(path)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"
        assert container.duration / 1e6 == pytest.approx((110 - start) / rate, abs=0.05)


def test_audio_stays_in_sync_at_variable_frame_rate(tmp_path):
    times = np.cumsum([0, *np.random.default_rng(1).choice([17, 33, 200], 29)]).tolist()
    path = export_overlay(
        write_video(
            tmp_path / "a.mp4", draw_numbered_images(30), times=times, audio="aac", beep_seconds=1
        ),
        4,
    )
    assert decode_video(path)[0] == pytest.approx((np.array(times[4:]) - times[4]) / 1000)
    assert find_beep_time(path) == pytest.approx(1 - times[4] / 1000, abs=0.003)


@pytest.mark.parametrize(
    "encoding",
    [
        {"matrix": "itu709", "setup": make_color_tag_setter(1, 1, 1)},
        {"matrix": "itu601", "setup": make_color_tag_setter(6, 6, 6)},
        {},
        {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
        {"codec": "qtrle", "pix_fmt": "rgb24"},
        {"codec": "prores", "pix_fmt": "yuv422p10le"},
    ],
)
def test_colors_are_preserved_in_a_browser_compatible_format(tmp_path, encoding):
    path = export_overlay(write_video(tmp_path / "a.mov", draw_numbered_images(2), **encoding))
    image = decode_video(path)[1][1]
    assert image[48, 24].tolist() == pytest.approx(ORANGE, abs=4)
    assert image[8, [6, 40], 1].tolist() == pytest.approx([255, 0], abs=4)
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_gray_source_tagged_as_rgb_stays_gray(tmp_path):
    source = write_video(tmp_path / "a.mov", draw_numbered_images(2), "png", "gray")
    assert compute_mean_error(decode_video(export_overlay(source))[1], decode_video(source)[1]) < 1


def test_hdr_is_tone_mapped_to_sdr(tmp_path):
    hdr = {"pix_fmt": "yuv420p10le", "matrix": "bt2020", "setup": make_color_tag_setter(9, 9, 18)}
    source = write_video(tmp_path / "a.mp4", draw_numbered_images(2), **hdr)
    path = export_overlay(source)
    assert (
        compute_mean_error(
            decode_video(path)[1][0], get_rgb_array(next(open_source(source).read()))
        )
        < 4
    )
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.color_trc == 1


def test_display_rotation_is_applied(tmp_path):
    rotated = [np.rot90(image) for image in draw_numbered_images(3)]
    source = write_video(tmp_path / "a.mp4", rotated, setup=lambda s: s.set_display_rotation(-90))
    path = export_overlay(source)
    assert compute_mean_error(decode_video(path)[1][2], draw_numbered_image(2)) < 5
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).rotation == 0


@pytest.mark.parametrize(("width", "height"), [(95, 63), (5, 3), (1, 1)])
def test_odd_size_image_with_full_frame_mask_is_padded(tmp_path, width, height):
    Image.new("RGB", (width, height)).save(source := tmp_path / "a.png")
    (image,) = decode_video(export_overlay(source, labels=np.full((1, height, width), 300)))[1]
    assert image.shape == (height + 1, width + 1, 3)
    assert image.max() > 40
