"""The matting exports: backgrounds, the luma matte, choke, feather and per-person videos."""

from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import (
    HEIGHT,
    WIDTH,
    compute_mean_error,
    decode_video,
    draw_numbered_image,
    draw_numbered_images,
    find_beep_time,
    make_color_tag_setter,
    make_scene_labels,
    read_frame_number,
    write_video,
)
from PIL import Image, ImageFilter
from scipy.ndimage import distance_transform_edt, gaussian_filter, grey_erosion

from hvx.config import load_config
from hvx.errors import HvxError
from hvx.exports import write_export
from hvx.exports.cutout.layers import CutoutExtractor
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

RED, GREEN = np.array([170, 40, 40]), np.array([30, 220, 60])
_Y, _X = np.mgrid[:HEIGHT, :WIDTH]
SIGNED_DISTANCE = 18 - np.hypot(_X - 60, _Y - 36)
VIDEO_EXPORTS = ["alpha", "alpha_each", "alpha_webm", "matte", "composite"]


def write_green_screen(directory, edge_width=5, count=3):
    """Return a video of a red disc on green, its alpha, and masks dilated by one pixel."""
    alpha = (0.5 + SIGNED_DISTANCE / edge_width).clip(0, 1)[..., None]
    image = np.uint8(alpha * RED + (1 - alpha) * GREEN + 0.5)
    source = write_video(directory / "a.mkv", [image] * count, "ffv1", "bgr0")
    return source, alpha, np.array([SIGNED_DISTANCE > -1] * count)


def run_export(name, source, labels, start=0, **options):
    video = open_source(source)
    volumes = Volumes.from_labels(labels, start, video.fps)
    path = write_export(name, volumes, source.parent, video, **options)
    return next(path.iterdir()) if name in ("alpha", "alpha_each") else path


def export_cutout(source, labels, **options):
    return np.asarray(Image.open(run_export("alpha_png", source, labels, **options) / "00002.png"))


@pytest.mark.parametrize(("name", "color"), [("white", 255), ("#102080", (16, 32, 128))])
def test_composite_removes_the_original_background(tmp_path, name, color):
    source, alpha, labels = write_green_screen(tmp_path)
    frame = decode_video(run_export("composite", source, labels, background=name))[1][-1]
    expected, edge = alpha * RED + (1 - alpha) * np.array(color), abs(SIGNED_DISTANCE) < 4
    assert compute_mean_error(frame, expected) < 3
    # Pasting the source through the true alpha leaves a green fringe.
    pasted = alpha * (alpha * RED + (1 - alpha) * GREEN) + (1 - alpha) * np.array(color)
    assert (
        compute_mean_error(frame[edge, 1], expected[edge, 1])
        < 0.5 * abs(pasted - expected)[edge, 1].mean()
    )


def test_blurred_background_has_no_foreground_halo(tmp_path):
    source, _, labels = write_green_screen(tmp_path, edge_width=1)
    frame = decode_video(run_export("composite", source, labels, background="blur"))[1][-1]
    ring = (SIGNED_DISTANCE < -2) & (SIGNED_DISTANCE > -4)
    assert compute_mean_error(frame[ring], GREEN) < 4
    assert compute_mean_error(frame[SIGNED_DISTANCE > 3], RED) < 3


def test_blur_removes_only_background_detail(tmp_path):
    checkerboard = np.uint8(60 + 120 * ((_X // 2 + _Y // 2) % 2))[..., None].repeat(3, 2)
    source = write_video(tmp_path / "a.mkv", [checkerboard] * 2, "ffv1", "bgr0")
    frame = decode_video(run_export("composite", source, [SIGNED_DISTANCE > 0] * 2), "gray")[1][-1]
    assert frame[SIGNED_DISTANCE < -8].std() < 8
    assert frame[SIGNED_DISTANCE > 8].std() > 55


@pytest.mark.parametrize("tags", [(1, 1, 1), (6, 6, 6), (2, 2, 2), (1, 12, 1), (9, 9, 18)])
def test_background_color_is_independent_of_source_tags(tmp_path, tags):
    source = write_video(
        tmp_path / "a.mp4", draw_numbered_images(2), setup=make_color_tag_setter(*tags)
    )
    path = run_export("composite", source, np.zeros((2, HEIGHT, WIDTH)), background="#20c040")
    assert compute_mean_error(decode_video(path)[1], (32, 192, 64)) < 2
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).color_primaries in (1, 2, 6)


@pytest.mark.parametrize("margins", [((0, 0), (50, 50)), ((70, 70), (0, 0))])
def test_background_image_is_center_cropped(tmp_path, margins):
    padded = np.pad(draw_numbered_image(77, 2 * WIDTH, 2 * HEIGHT), (*margins, (0, 0)))
    Image.fromarray(padded).save(image := tmp_path / "beach 1.png")
    source = write_video(tmp_path / "a.mp4", draw_numbered_images(3))
    path = run_export("composite", source, np.zeros((3, HEIGHT, WIDTH)), background=str(image))
    assert compute_mean_error(decode_video(path)[1], draw_numbered_image(77)) < 4


@pytest.mark.parametrize("rate", [10, 50])
def test_background_video_keeps_its_rate_and_loops(tmp_path, rate):
    background = write_video(tmp_path / "b.mp4", draw_numbered_images(4), rate=rate)
    source = write_video(tmp_path / "a.mp4", draw_numbered_images(20))
    path = run_export(
        "composite", source, np.zeros((15, HEIGHT, WIDTH)), 5, background=str(background)
    )
    assert list(map(read_frame_number, decode_video(path)[1])) == [
        n * rate // 25 % 4 for n in range(15)
    ]


@pytest.mark.parametrize("name", VIDEO_EXPORTS)
@pytest.mark.parametrize(("codec", "suffix"), [("aac", "mp4"), ("pcm_s16le", "mov")])
def test_video_export_keeps_timestamps_and_audio_sync(tmp_path, name, codec, suffix):
    times = [0, 40, 80, 200, 240, 400, 520, 560, 700, 800]
    source = write_video(
        tmp_path / f"a.{suffix}", draw_numbered_images(10), times=times, audio=codec
    )
    path = run_export(name, source, [SIGNED_DISTANCE > 0] * 7, 3)
    actual_times = np.array(decode_video(path)[0])
    assert actual_times - actual_times[0] == pytest.approx(np.array(times[3:]) / 1000 - 0.2)
    assert find_beep_time(path) - actual_times[0] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("name", ["matte", "composite"])
def test_odd_size_is_padded_to_even(tmp_path, name):
    source = write_video(tmp_path / "a.mkv", draw_numbered_images(2, 95, 63), "ffv1", "bgr0")
    frame = decode_video(run_export(name, source, np.ones((2, 63, 95))))[1][1]
    assert frame.shape == (64, 96, 3)
    assert (
        compute_mean_error(
            frame[:63, :95], 255 if name == "matte" else draw_numbered_image(1, 95, 63)
        )
        < 4
    )


def test_cutout_formats_have_the_same_alpha(tmp_path):
    source, alpha, labels = write_green_screen(tmp_path)
    png = export_cutout(source, labels)
    assert compute_mean_error(png[..., 3:], 255 * alpha) < 2
    assert compute_mean_error(png[png[..., 3] > 30, :3], RED) < 4
    matte = decode_video(run_export("matte", source, labels))[1][-1]
    assert compute_mean_error(matte, png[..., 3:]) < 1
    assert (matte[0, 0].tolist(), matte[36, 60].tolist()) == ([0] * 3, [255] * 3)
    prores = decode_video(run_export("alpha", source, labels), "rgba")[1][-1]
    assert compute_mean_error(prores[..., 3], png[..., 3]) < 1
    assert compute_mean_error(prores[png[..., 3] > 60, :3], RED) < 4


@pytest.mark.parametrize("choke", [0.5, 2, 7])
def test_choke_erodes_the_edge_by_its_radius(tmp_path, choke):
    source, _, labels = write_green_screen(tmp_path, edge_width=1.5)
    areas = [
        export_cutout(source, labels, choke=pixels)[..., 3].sum() / 255 for pixels in (0, choke)
    ]
    assert -np.diff(np.sqrt(np.divide(areas, np.pi))) == pytest.approx(choke, rel=0.15)


@pytest.mark.parametrize("feather", [3, 16])
def test_feather_softens_the_edge_with_foreground_color(tmp_path, feather):
    source, _, labels = write_green_screen(tmp_path, edge_width=1)
    cutout = export_cutout(source, labels, feather=feather)
    distances = distance_transform_edt(SIGNED_DISTANCE < 0)[cutout[..., 3] > 5]
    assert distances.max() == pytest.approx(feather, rel=0.3)
    assert compute_mean_error(cutout[(cutout[..., 3] > 0) & (SIGNED_DISTANCE < 0), :3], RED) < 10


@pytest.mark.parametrize(("feather", "max_value"), [(0, 255), (2.5, 1023), (9, 255)])
def test_choke_and_feather_leave_no_seam_between_tiles(feather, max_value):
    mask = gaussian_filter(np.random.default_rng(0).normal(size=(300, 420)), 30) > 0
    planes = np.where(mask, RED[:, None, None], GREEN[:, None, None]) * (max_value // 255)
    extractor = CutoutExtractor(Volumes.from_labels(mask[None]), 1, feather, max_value, is_rgb=True)
    cutout = extractor.extract_cutout(0, list(planes.astype(np.min_scalar_type(max_value))))
    eroded = grey_erosion(
        cutout.raw_alpha, footprint=[[0, 1, 0], [1, 1, 1], [0, 1, 0]], mode="nearest"
    )
    expected = Image.fromarray(eroded).filter(ImageFilter.GaussianBlur(feather / 2))
    assert np.array_equal(cutout.alpha, expected)
    extended_colors = cutout.foreground[:, (cutout.alpha > 0) & (cutout.raw_alpha == 0)].T / (
        max_value // 255
    )
    assert (len(extended_colors) > 0) == (feather > 0)
    assert abs(extended_colors - RED).max(initial=0) < 12


def test_frame_border_is_not_choked_or_feathered(tmp_path):
    source, _, labels = write_green_screen(tmp_path)
    assert export_cutout(source, np.ones_like(labels), choke=3, feather=5)[..., 3].min() == 255


def test_adjacent_people_have_no_seam(tmp_path):
    source, _, labels = write_green_screen(tmp_path)
    assert np.array_equal(
        export_cutout(source, labels * (1 + (_X > 60))), export_cutout(source, labels)
    )


def test_matting_state_resets_at_a_cut(tmp_path):
    source, _, labels = write_green_screen(tmp_path)
    labels[:2] = SIGNED_DISTANCE > 3
    volumes, video = Volumes.from_labels(labels), open_source(source)
    volumes.shots = [0, 2]
    actual = Image.open(write_export("alpha_png", volumes, tmp_path / "b", video) / "00002.png")
    assert np.array_equal(actual, export_cutout(source, labels[2:], start=2))


def test_alpha_each_writes_each_persons_frame_range(tmp_path):
    labels = make_scene_labels()
    labels[:3][labels[:3] == 3] = labels[9:][labels[9:] == 3] = 0
    source = write_video(
        tmp_path / "a.mov", draw_numbered_images(12), metadata={"timecode": "01:00:00:00"}
    )
    directory = run_export("alpha_each", source, labels).parent
    assert sorted(path.name for path in directory.glob("[!.]*")) == ["1.mov", "3.mov"]
    for person, first, last in [(1, 0, 11), (3, 3, 8)]:
        alpha = np.array(decode_video(directory / f"{person}.mov", "rgba")[1])[..., 3] > 127
        masks = labels[first : last + 1] == person
        assert (alpha & masks).sum() > 0.75 * (alpha | masks).sum()
        with av.open(str(directory / f"{person}.mov")) as container:
            stream = container.streams.video[0]
            assert stream.metadata["timecode"] == f"01:00:00:{first:02d}"
            assert stream.average_rate == Fraction(25)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("background=gren", "background=gren is neither"),
        ("background=#12345", "neither a color nor a file"),
        ("background=rgb(300,0,0)", "neither a color nor a file"),
        (f"background={__file__}", "is not a video"),
        ("choke=-1", r"choke=-1\.0 is invalid"),
        ("feather=nan", "feather=nan is invalid"),
        ("feather=101", "from 0 to 100"),
    ],
)
def test_invalid_option_is_rejected_when_the_config_loads(argument, message):
    with pytest.raises(HvxError, match=message):
        load_config(overrides=["export=composite", argument])


@pytest.mark.parametrize("color", ["#00b140", "000000", "rgb(0, 177, 64)", "White"])
def test_background_color_is_passed_verbatim(color):
    config = load_config(overrides=["export=composite", f"background={color}", "choke=1.5"])
    assert config.get_export_options("composite") == {"background": color, "choke": 1.5}
