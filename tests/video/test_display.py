"""Track selection, container crops, animations, high bit depths and color conversion."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile
from media_files import (
    HEIGHT,
    WIDTH,
    add_container_crop,
    compute_mean_error,
    decode_video,
    draw_numbered_image,
    draw_numbered_images,
    encode_hlg,
    encode_pq,
    get_rgb_array,
    make_color_tag_setter,
    read_frame_number,
    read_frame_numbers,
    read_rgb_frame,
    write_tracks,
    write_video,
)
from PIL import Image, ImageCms

from hvx.errors import HvxError
from hvx.exports import write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source, parse_rate
from hvx.video.source import DamagedFootage

# Matrices from linear BT.709, derived as in SMPTE RP 177.
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
FROM_709 = {1: np.eye(3), 12: TO_P3}


def write_animation(path, count=8):
    first, *rest = map(Image.fromarray, draw_numbered_images(count))
    first.save(path, save_all=True, append_images=rest, duration=50, lossless=True)
    return path


@pytest.mark.parametrize("suffix", ["webp", "png", "avif", "tif"])
def test_animation_yields_every_frame(tmp_path, suffix):
    video = open_source(write_animation(tmp_path / f"a.{suffix}"))
    assert (video.frame_count, video.fps) == (8, 25 if suffix == "tif" else 20)
    assert read_frame_numbers(video) == list(range(8))
    assert read_frame_numbers(video, 5, 7) == [5, 6]


def test_animation_in_image_sequence_is_rejected(tmp_path):
    Image.fromarray(draw_numbered_image(0)).save(tmp_path / "1.png")
    write_animation(tmp_path / "2.png")
    with pytest.raises(DamagedFootage, match=r"2\.png .* several frames"):
        read_frame_numbers(open_source(tmp_path))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("counts", "default", "expected_track"),
    [((1, 5), 1, 1), ((1, 5), 0, 1), ((1, 5), None, 1), ((5, 5), 1, 1), ((5, 9), None, 0)],
)
def test_default_non_thumbnail_track_is_selected(tmp_path, suffix, counts, default, expected_track):
    video = open_source(write_tracks(tmp_path / f"a.{suffix}", counts, default))
    assert read_frame_numbers(video) == list(range(100 * expected_track, 100 * expected_track + 5))


@pytest.mark.parametrize("degrees", [0, 90])
def test_container_crop_is_applied(tmp_path, degrees):
    def set_rotation(stream):
        stream.set_display_rotation(degrees)

    path = add_container_crop(
        write_video(tmp_path / "a.mov", draw_numbered_images(3), setup=set_rotation), 4, 10, 6, 20
    )
    video = open_source(path)
    expected = np.rot90(draw_numbered_image(2)[4:-10, 6:-20], degrees // 90)
    assert compute_mean_error(read_rgb_frame(video, 2), expected) < 5
    empty_volumes = Volumes.from_labels(np.zeros((3, *expected.shape[:2])))
    _, overlay = decode_video(write_export("overlay", empty_volumes, tmp_path, video))
    assert compute_mean_error(overlay[2], expected) < 6


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white_level"),
    [
        *(("png", "uint16", white_level) for white_level in (255, 1023, 4095, 65535)),
        *(("tif", "uint16", white_level) for white_level in (4095, 16383)),
        *(("tif", dtype, 1) for dtype in ("float16", "float32", "float64")),
        ("tif", "float32", 255),
    ],
)
def test_high_bit_depth_images_match_8_bit_images(tmp_path, suffix, dtype, white_level, is_color):
    images = [draw_numbered_image(1) // 8, draw_numbered_image(2)]
    images = images if is_color else [image[..., 1:2] for image in images]
    for number, image in enumerate(images):
        pixels = (image.squeeze() * (white_level / 255)).astype(dtype)
        path = tmp_path / f"{number}.{suffix}"
        if suffix == "tif":
            tifffile.imwrite(path, pixels, photometric="rgb" if is_color else "minisblack")
        elif is_color:
            png = av.CodecContext.create("png", "w")
            png.width, png.height, png.pix_fmt = WIDTH, HEIGHT, "rgb48be"
            frame = av.VideoFrame.from_ndarray(pixels, "rgb48be")
            path.write_bytes((png.encode(frame) + png.encode())[0])
        else:
            Image.fromarray(pixels).save(path)
    for frame, image in zip(open_source(tmp_path).read(), images, strict=True):
        assert compute_mean_error(get_rgb_array(frame), image) <= 1


def test_high_bit_depth_image_applies_exif_orientation(tmp_path):
    rotated = np.rot90(draw_numbered_image(5))
    for name, values in [("a", rotated / np.float32(255)), ("b", rotated * np.uint16(16))]:
        tifffile.imwrite(
            tmp_path / f"{name}.tif", values, photometric="rgb", extratags=[(274, "H", 1, 6)]
        )
        assert read_frame_numbers(open_source(tmp_path / f"{name}.tif")) == [5]


def create_display_p3_profile():
    """Return the sRGB ICC profile with P3's primaries, adapted to D50."""
    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = (0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
    for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", data, data.index(name) + 4)
        struct.pack_into(">3i", data, offset + 8, *(round(65536 * value) for value in xyz))
    return bytes(data).replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_display_p3_image_converts_to_srgb(tmp_path, suffix):
    light = ((draw_numbered_image(0) / 255 + 0.055) / 1.055) ** 2.4 @ TO_P3.T
    image = Image.fromarray(np.rint(255 * (1.055 * light ** (1 / 2.4) - 0.055)).astype("B"))
    assert compute_mean_error(np.asarray(image)[48, 24], draw_numbered_image(0)[48, 24]) > 10
    image.save(
        path := tmp_path / f"a.{suffix}", icc_profile=create_display_p3_profile(), quality=98
    )
    actual = read_rgb_frame(open_source(path))
    assert compute_mean_error(actual[48, 24], draw_numbered_image(0)[48, 24]) < 2
    image.save(path, icc_profile=b"broken")
    assert read_frame_numbers(open_source(path)) == [0]


@pytest.mark.parametrize("primaries", FROM_709)
@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_hdr_conversion_uses_tagged_primaries(tmp_path, transfer, encode, primaries):
    sdr_image = draw_numbered_image(0) * 0.8
    codes = (65535 * encode((sdr_image / 255) ** 2.4 @ FROM_709[primaries].T)).astype(np.uint16)
    options = {
        "pix_fmt": "yuv420p10le",
        "matrix": "itu709",
        "setup": make_color_tag_setter(1, primaries, transfer),
    }
    [frame] = open_source(write_video(tmp_path / "a.mp4", [codes], **options)).read()
    assert get_rgb_array(frame)[48, 24] == pytest.approx(sdr_image[48, 24], abs=5)


def test_display_p3_video_is_converted_in_image_exports_and_tagged_in_videos(tmp_path):
    p3_image = np.rint(255 * ((draw_numbered_image(0) / 255) ** 2.4 @ TO_P3.T) ** (1 / 2.4)).astype(
        "B"
    )
    source = write_video(
        tmp_path / "a.mp4", [p3_image], matrix="itu709", setup=make_color_tag_setter(1, 12, 1)
    )
    video, volumes = open_source(source), Volumes.from_labels(np.ones((1, HEIGHT, WIDTH)))
    image = np.asarray(Image.open(write_export("frames", volumes, tmp_path, video) / "00000.jpg"))
    assert read_frame_number(image) == 0
    assert compute_mean_error(image[48, 24], draw_numbered_image(0)[48, 24]) < 3
    with av.open(write_export("crops", volumes, tmp_path, video) / "1.mp4") as container:
        assert next(container.decode(video=0)).color_primaries == 12


def test_parse_rate_accepts_decimals_and_fractions():
    assert {parse_rate(rate) for rate in (29.97, "29.97", "30000/1001")} == {Fraction(30000, 1001)}
    assert parse_rate(23.98) == parse_rate(23.976) == Fraction(24000, 1001)
    assert [parse_rate(rate) for rate in (30, 12.5, "1/5", 1)] == [30, 12.5, Fraction(1, 5), 1]
    for invalid in (0, -1, "fast", "1/0", float("nan"), float("inf"), True, 1e9):
        with pytest.raises(HvxError, match="not a rate"):
            parse_rate(invalid)
