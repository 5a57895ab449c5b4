"""The alpha and crops exports."""

from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import (
    HEIGHT,
    WIDTH,
    compute_mean_error,
    decode_video,
    draw_numbered_images,
    make_color_tag_setter,
    make_scene_labels,
    write_video,
)
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion

from hvx.exports import crops, write_export
from hvx.results.volumes import Volumes
from hvx.video.encoding.timecode import advance_timecode
from hvx.video.loading import open_source

NTSC = Fraction(30000, 1001)


def run_export(name, source, labels, start=0, people=None):
    video = open_source(source)
    volumes = Volumes.from_labels(labels, start, video.fps)
    return write_export(name, volumes.select(people or volumes.ids), source.parent, video)


def read_prores(path):
    return decode_video(path / "alpha.mov", "rgba")[1]


def read_webm(path):
    # FFmpeg's own VP9 decoder drops alpha.
    decoder = av.CodecContext.create("libvpx-vp9", "r")
    with av.open(str(path)) as container:
        return [f.to_ndarray(format="rgba") for p in container.demux() for f in decoder.decode(p)]


def read_pngs(path):
    return [np.asarray(Image.open(file)) for file in sorted(path.iterdir())]


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize(
    ("name", "read_frames"),
    [("alpha", read_prores), ("alpha_webm", read_webm), ("alpha_png", read_pngs)],
)
def test_cutout_contains_only_the_selected_person(tmp_path, name, read_frames, start):
    images = np.array(draw_numbered_images(20))
    images[start : start + 12][make_scene_labels() == 3] = (150, 190, 240)
    source = write_video(tmp_path / "a.mp4", images, options={"crf": "10"})
    frames = read_frames(run_export(name, source, make_scene_labels(), start, people=[3]))
    source_frames = decode_video(source)[1][start : start + 12]
    for frame, source_frame, mask in zip(
        frames, source_frames, make_scene_labels() == 3, strict=True
    ):
        dilated = binary_dilation(mask, iterations=3)
        assert frame[~dilated, 3].max() <= (12 if name == "alpha_webm" else 3)
        assert frame[~dilated, :3].mean() < 1
        assert ((frame[..., 3] > 127) != mask).sum() <= 0.05 * mask.sum()
        if mask.any():
            eroded = binary_erosion(mask, iterations=2)
            assert frame[eroded, 3].min() > 240
            assert compute_mean_error(frame[eroded, :3], source_frame[eroded]) < 3


@pytest.mark.parametrize("tags", [(1, 1, 1), (9, 9, 18)])
@pytest.mark.parametrize(("start", "timecode"), [(0, "01:00:59;25"), (7, "01:01:00;04")])
def test_prores_keeps_source_timecode_rate_and_color_tags(tmp_path, tags, start, timecode):
    source = write_video(
        tmp_path / "a.mov",
        draw_numbered_images(12),
        pix_fmt="yuv444p10le",
        rate=NTSC,
        setup=make_color_tag_setter(*tags),
        metadata={"timecode": "01:00:59;25"},
    )
    path = run_export("alpha", source, np.ones((12 - start, HEIGHT, WIDTH)), start) / "alpha.mov"
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        context = stream.codec_context
        assert (context.codec_tag, context.width, context.height) == ("ap4h", WIDTH, HEIGHT)
        assert (stream.average_rate, stream.metadata["timecode"]) == (NTSC, timecode)
        first = next(container.decode(stream))
        assert (first.colorspace, first.color_primaries, first.color_trc) == tags
    (times, cutouts), (_, source_frames) = decode_video(path), decode_video(source)
    assert times == pytest.approx(np.arange(12 - start) / float(NTSC))
    assert compute_mean_error(cutouts, source_frames[start:]) < 1


def test_prores_keeps_variable_frame_rate_and_odd_size(tmp_path):
    times = [0, 33, 50, 400, 433]
    source = write_video(
        tmp_path / "a.mkv", draw_numbered_images(5, 95, 63), "ffv1", "bgr0", times=times
    )
    actual_times, frames = decode_video(
        run_export("alpha", source, np.ones((4, 63, 95)), 1) / "alpha.mov"
    )
    assert actual_times == pytest.approx([0, 0.017, 0.367, 0.4])
    assert compute_mean_error(frames, draw_numbered_images(5, 95, 63)[1:]) < 2


@pytest.mark.parametrize(
    ("name", "read_frames"), [("alpha_webm", read_webm), ("alpha_png", read_pngs)]
)
def test_odd_size_cutout_includes_last_row_and_column(tmp_path, name, read_frames):
    source = write_video(tmp_path / "a.mkv", draw_numbered_images(2, 95, 63), "ffv1", "bgr0")
    labels = np.zeros((2, 63, 95))
    labels[:, 41:, 61:] = 1
    frames = np.array(read_frames(run_export(name, source, labels)))
    assert ((frames[..., 3] > 127) != labels).sum() <= 2
    assert compute_mean_error(frames[:, 44:, 64:, :3], 90) < 3


@pytest.mark.parametrize(("nominal", "drop"), [(24, 0), (30, 2), (60, 4)])
def test_timecode_matches_enumerated_labels(nominal, drop):
    labels = [
        f"00:{minute:02d}:{second:02d}{';' if drop else ':'}{frame:02d}"
        for minute in range(12)
        for second in range(60)
        for frame in range(drop if second == 0 and minute % 10 else 0, nominal)
    ]
    for first in (0, 1799, 1800, 5000):
        for offset in range(0, len(labels) - first, 7):
            assert (
                advance_timecode(labels[first], offset, nominal / 1.001) == labels[first + offset]
            )
    assert advance_timecode(None, 0, 25) is None
    assert advance_timecode(None, 26, 25) == "00:00:01:01"


def make_walking_labels(count):
    """A mask that moves right, and whose box width alternates by 12 pixels."""
    labels = np.zeros((count, 160, 320), int)
    for number, frame in enumerate(labels):
        frame[50:110, 60 + 2 * number : 80 + 2 * number] = 1
        frame[60:64, 80 + 2 * number : 80 + 2 * number + 12 * (number % 2)] = 1
    return labels


@pytest.mark.parametrize("start", [0, 7])
def test_crop_is_stable_and_contains_the_person(tmp_path, start):
    labels = make_walking_labels(70)
    source = write_video(tmp_path / "a.mp4", np.uint8(255 * labels)[..., None].repeat(3, 3))
    path = run_export("crops", source, labels[start:], start)
    times, frames = decode_video(path / "1.mp4", "gray")
    table = np.loadtxt(path / "1.csv", delimiter=",", skiprows=1)
    assert table[:, 0].tolist() == list(range(start, 70))
    assert times == pytest.approx(np.arange(70 - start) / 25)
    assert np.abs(np.diff(table[:, 1:], 2, axis=0)).max() < 0.6, "the box jumps by 12"
    for frame, mask, (_, *box) in zip(frames, labels[start:], table, strict=True):
        scale = (box[3] - box[1]) / len(frame)
        points = (np.argwhere(frame > 127)[:, ::-1] + 0.5) * scale + box[:2]
        assert points.mean(0) == pytest.approx(np.argwhere(mask)[:, ::-1].mean(0) + 0.5, abs=0.7)
        assert len(points) * scale**2 == pytest.approx(mask.sum(), rel=0.06)


@pytest.mark.parametrize("max_open_clips", [1, 12])
def test_crops_skip_gaps_in_any_number_of_passes(tmp_path, monkeypatch, max_open_clips):
    monkeypatch.setattr(crops, "_MAX_OPEN_CLIPS", max_open_clips)
    path = run_export(
        "crops", write_video(tmp_path / "a.mp4", draw_numbered_images(12)), make_scene_labels()
    )
    for person in (1, 3):
        visible_frames = np.flatnonzero((make_scene_labels() == person).any((1, 2)))
        table = np.loadtxt(path / f"{person}.csv", delimiter=",", skiprows=1)
        assert table[:, 0].tolist() == visible_frames.tolist()
        assert decode_video(path / f"{person}.mp4")[0] == pytest.approx(
            np.arange(len(visible_frames)) / 25
        )
