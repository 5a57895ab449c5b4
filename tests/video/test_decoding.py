"""Common formats decode as a player displays them, and damage raises an error."""

import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import (
    FAST_X265,
    HEIGHT,
    OPEN_GOP,
    ORANGE,
    WIDTH,
    compute_mean_error,
    draw_noisy_images,
    draw_numbered_image,
    draw_numbered_images,
    encode_hlg,
    encode_pq,
    get_rgb_array,
    make_color_tag_setter,
    read_frame_number,
    read_frame_numbers,
    read_rgb_frame,
    write_video,
)
from PIL import Image

from hvx.errors import HvxError
from hvx.video.loading import open_source, parse_time
from hvx.video.source import DamagedFootage

FORMATS = [
    ("mp4", "libx264", "yuv420p", None),
    ("mp4", "libx264", "yuv420p", OPEN_GOP),
    ("mp4", "libx264", "yuv420p10le", None),
    ("mkv", "libx264", "yuv444p", OPEN_GOP),
    ("ts", "libx264", "yuv420p", OPEN_GOP),
    ("avi", "libx264", "yuv420p", OPEN_GOP),
    ("flv", "libx264", "yuv420p", None),
    ("h264", "libx264", "yuv420p", None),
    ("mov", "libx265", "yuv420p10le", FAST_X265),
    ("ts", "libx265", "yuv420p", FAST_X265),
    ("webm", "libvpx-vp9", "yuv420p", {"deadline": "realtime"}),
    ("webm", "libvpx", "yuv420p", None),
    ("mp4", "libsvtav1", "yuv420p", {"preset": "11"}),
    ("mov", "prores", "yuv422p10le", None),
    ("mov", "qtrle", "rgb24", None),
    ("avi", "mjpeg", "yuvj420p", None),
    ("avi", "mpeg4", "yuv420p", {"bf": "2"}),
    ("mpg", "mpeg2video", "yuv420p", {"bf": "2"}),
    ("mxf", "mpeg2video", "yuv420p", None),
    ("wmv", "wmv2", "yuv420p", None),
    ("gif", "gif", "rgb8", None),
]


def extract_numbers(frames):
    return [read_frame_number(get_rgb_array(frame)) for frame in frames]


def read_until_damage(video):
    frames = []
    with pytest.raises(DamagedFootage) as error:
        frames.extend(video.read())
    return frames, str(error.value)


@pytest.mark.parametrize(("suffix", "codec", "pix_fmt", "options"), FORMATS)
def test_format_decodes_and_seeks(tmp_path, suffix, codec, pix_fmt, options):
    path = write_video(
        tmp_path / f"a.{suffix}", draw_numbered_images(36), codec, pix_fmt, options=options
    )
    video = open_source(path)
    assert (video.width, video.height) == (WIDTH, HEIGHT)
    assert (video.fps, video.frame_count) == (25, 36)
    all_frames = list(video.read())
    assert [f.number for f in all_frames] == extract_numbers(all_frames) == list(range(36))
    assert [f.seconds for f in all_frames] == pytest.approx(np.arange(36) / 25)
    max_error = 16 if codec == "gif" else 5
    assert compute_mean_error(get_rgb_array(all_frames[5]), draw_numbered_image(5)) < max_error
    for start in (1, 9, 10, 11, 19, 21, 30, 34, 35, 36, 50):
        frames = list(video.read(start, start + 3))
        assert [f[:2] for f in frames] == [f[:2] for f in all_frames[start : start + 3]]
        assert all(f.pixels.equal(all_frames[f.number].pixels) for f in frames)
    times = (0, 0.4, 0.41, 1.4, 9)
    assert [video.frame_at(time) for time in times] == [0, 10, 11, 35, 36]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    video = open_source(
        write_video(tmp_path / "a.mov", draw_numbered_images(4), setup=set_rotation)
    )
    expected = np.rot90(draw_numbered_image(3), degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert (video.height, video.width) == expected.shape[:2]
    assert compute_mean_error(read_rgb_frame(video, 3), expected) < 5


def test_anamorphic_video_gets_square_pixels(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = open_source(
        write_video(tmp_path / "a.mp4", draw_numbered_images(3, 64, 64), setup=set_aspect_ratio)
    )
    assert compute_mean_error(read_rgb_frame(video, 2), draw_numbered_image(2, 96, 64)) < 5


def test_nearly_square_pixels_are_not_resampled(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(639, 640)

    video = open_source(
        write_video(tmp_path / "a.mp4", draw_numbered_images(3, 480, 64), setup=set_aspect_ratio)
    )
    assert video.width == 480


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_seek_that_omits_non_reference_frames_yields_identical_pixels(tmp_path, suffix):
    pyramid = {"x264-params": "keyint=20:bframes=5:b-adapt=0:scenecut=0:open-gop=1"}
    video = open_source(
        write_video(tmp_path / f"a.{suffix}", draw_noisy_images(40), options=pyramid)
    )
    all_frames = list(video.read())
    for start in range(40):
        for frame, expected in zip(
            video.read(start, start + 7), all_frames[start:][:7], strict=True
        ):
            assert frame[:2] == expected[:2] and frame.pixels.equal(expected.pixels)
    assert sum(frame.number < 18 for frame in video._read_coded_frames(18)) < 10


def test_grayscale_video_decodes_to_rgb(tmp_path):
    video = open_source(write_video(tmp_path / "a.mkv", draw_numbered_images(3), "ffv1", "gray"))
    gray = np.asarray(Image.fromarray(draw_numbered_image(2)).convert("L").convert("RGB"))
    assert compute_mean_error(read_rgb_frame(video, 2), gray) < 2


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_interlaced_video_is_deinterlaced(tmp_path, suffix):
    fields = np.zeros((50, HEIGHT, 256, 3), np.uint8)
    for number, field in enumerate(fields):
        field[:, 4 * number : 4 * number + 24] = 255
    interlaced = fields[::2].copy()
    interlaced[:, ::2] = fields[1::2, ::2]
    options = {"x264-params": "bff=1", "crf": "5"}
    video = open_source(write_video(tmp_path / f"a.{suffix}", interlaced, options=options))
    all_frames = list(video.read())
    assert len(all_frames) == 25
    assert (
        compute_mean_error(get_rgb_array(all_frames[10]), fields[20])
        < compute_mean_error(interlaced[10], fields[20]) / 4
    )
    assert all(f.pixels.equal(all_frames[f.number].pixels) for f in video.read(20, 23))


@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_tone_mapped_hdr_matches_sdr(tmp_path, transfer, encode):
    sdr_image = draw_numbered_image(0) * 0.8
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    light = (sdr_image / 255) ** 2.4 @ np.transpose(to_bt2020)
    light[:16, :32], light[:16, 32:64] = 1.5, 4
    codes = (65535 * encode(light)).astype(np.uint16)
    setup = make_color_tag_setter(9, 9, transfer)
    path = write_video(
        tmp_path / "a.mp4", [codes] * 2, pix_fmt="yuv420p10le", matrix="bt2020", setup=setup
    )
    actual = read_rgb_frame(open_source(path))
    assert compute_mean_error(actual[20:], sdr_image[20:]) < 3
    assert actual[48, 24] == pytest.approx(sdr_image[48, 24], abs=5)
    assert 225 < actual[8, 16, 1] < actual[8, 48, 1] - 5, "highlights are not clipped"


@pytest.mark.parametrize(
    ("size", "matrix", "setup"),
    [
        ((96, 64), "itu709", make_color_tag_setter(1, 1, 1)),
        ((96, 64), "itu601", None),
        ((1280, 64), "itu709", None),
    ],
)
def test_color_matrix_follows_tag_or_frame_size(tmp_path, size, matrix, setup):
    path = write_video(
        tmp_path / "a.mp4", draw_numbered_images(1, *size), matrix=matrix, setup=setup
    )
    (frame,) = open_source(path).read()
    assert get_rgb_array(frame)[48, 24].tolist() == pytest.approx(ORANGE, abs=3)


@pytest.mark.parametrize("suffix", ["mp4", "webm", "ts"])
def test_variable_frame_rate_keeps_timestamps(tmp_path, suffix):
    times = np.cumsum([0, *np.random.default_rng(0).choice([17, 33, 400], 29)]).tolist()
    codec = "libvpx" if suffix == "webm" else "libx264"
    video = open_source(
        write_video(tmp_path / f"a.{suffix}", draw_numbered_images(30), codec, times=times)
    )
    assert [1000 * frame.seconds for frame in video.read()] == pytest.approx(times)
    assert video.fps == pytest.approx(29_000 / times[-1])
    assert video.frame_at(times[23] / 1000) == 23
    assert read_frame_numbers(video, 23, 25) == [23, 24]


def test_avi_with_long_last_interval_is_not_damaged(tmp_path):
    path = write_video(
        tmp_path / "a.avi", draw_numbered_images(4), "mpeg4", times=[0, 30, 60, 3000]
    )
    assert read_frame_numbers(open_source(path)) == [0, 1, 2, 3]


@pytest.mark.parametrize("splice_index", [5, 8, 12])
def test_concatenated_ts_with_size_change_and_timestamp_reset(tmp_path, splice_index):
    first = write_video(tmp_path / "1.ts", draw_numbered_images(splice_index))
    second = write_video(tmp_path / "2.ts", draw_numbered_images(24, 192, 128)[splice_index:])
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    video = open_source(path)
    frames = list(video.read())
    assert extract_numbers(frames) == list(range(24))
    assert {frame.pixels.shape for frame in frames} == {(3, 128, 192)}
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(24) / 25)
    assert read_frame_numbers(video, video.frame_at(0.8), 22) == [20, 21]


def remux_video(source, path, skip_count=0, shift_seconds=0):
    with av.open(str(source)) as input_file, av.open(str(path), "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.video[0])
        for packet in [packet for packet in input_file.demux() if packet.size][skip_count:]:
            ticks = round(shift_seconds / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            output_file.mux(packet)
    return path


def test_edit_list_sets_first_frame(tmp_path):
    source = write_video(tmp_path / "a.mp4", draw_numbered_images(30))
    video = open_source(remux_video(source, tmp_path / "b.mp4", shift_seconds=-0.16))
    assert read_frame_numbers(video) == list(range(4, 30))
    assert read_frame_numbers(video, 20, 22) == [24, 25]


def test_ts_that_starts_mid_gop_begins_at_next_keyframe(tmp_path):
    source = write_video(tmp_path / "a.ts", draw_numbered_images(40), options={"sc_threshold": "0"})
    video = open_source(remux_video(source, tmp_path / "b.ts", skip_count=3))
    assert read_frame_numbers(video) == list(range(10, 40))
    assert read_frame_numbers(video, 25, 27) == [35, 36]


@pytest.mark.parametrize(
    ("suffix", "codec", "pix_fmt"),
    [
        *((suffix, "libx264", "yuv420p") for suffix in ("mp4", "mkv", "ts", "avi", "flv")),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("avi", "mjpeg", "yuvj420p"),
        ("gif", "gif", "rgb8"),
    ],
)
def test_truncated_file_raises_after_intact_frames(tmp_path, suffix, codec, pix_fmt):
    muxer = {"movflags": "faststart"} if suffix == "mp4" else None
    options = {"deadline": "realtime"} if suffix == "webm" else None
    path = tmp_path / f"a.{suffix}"
    data = write_video(
        path, draw_noisy_images(40), codec, pix_fmt, muxer=muxer, options=options
    ).read_bytes()
    for fraction in (0.55, 0.63, 0.8):
        path.write_bytes(data[: int(len(data) * fraction) | 1])
        video = open_source(path)
        frames, message = read_until_damage(video)
        assert 10 < len(frames) < 40
        assert extract_numbers(frames) == list(range(len(frames)))
        assert f"frame {len(frames)} " in message
        assert read_frame_numbers(video, 3, len(frames)) == list(range(3, len(frames)))


def test_damaged_packet_raises_and_seek_past_it_succeeds(tmp_path):
    path = write_video(tmp_path / "a.mp4", draw_noisy_images(40), options={"sc_threshold": "0"})
    with av.open(str(path)) as container:
        packet = list(container.demux())[14]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    frames, _ = read_until_damage(open_source(path))
    assert 10 <= len(frames) <= 15
    assert read_frame_numbers(open_source(path), 25) == list(range(25, 40))


@pytest.mark.parametrize("loses_whole_frame", [False, True])
@pytest.mark.parametrize(
    ("codec", "options"), [("libx264", None), ("libx265", FAST_X265), ("mpeg2video", None)]
)
def test_ts_packet_loss_is_reported(tmp_path, codec, options, loses_whole_frame):
    """Each frame, before and after a keyframe, loses its first TS packet or all of them."""
    path = write_video(tmp_path / "a.ts", draw_noisy_images(16), codec, options=options)
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    data = path.read_bytes()
    counters = [data[offset + 3] % 16 for offset in offsets]
    for lost_index in range(3, 15):
        # The 4-bit continuity counter cannot reveal the loss of a multiple of 16 packets.
        if loses_whole_frame and counters[lost_index] == counters[lost_index + 1]:
            continue
        end_offset = offsets[lost_index + 1] if loses_whole_frame else offsets[lost_index] + 188
        path.write_bytes(data[: offsets[lost_index]] + data[end_offset:])
        assert lost_index - 4 <= len(read_until_damage(open_source(path))[0]) <= lost_index


@pytest.mark.parametrize("suffix", ["ts", "m2ts"])
def test_concatenated_segments_with_continuous_timestamps_are_not_damaged(tmp_path, suffix):
    parts = [
        write_video(tmp_path / f"{n}.mp4", draw_numbered_images(18)[n : n + 9]) for n in (0, 9)
    ]
    parts = [
        remux_video(part, part.with_suffix(f".{suffix}"), shift_seconds=1 + 0.36 * n)
        for n, part in enumerate(parts)
    ]
    (path := tmp_path / f"a.{suffix}").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert read_frame_numbers(open_source(path)) == list(range(18))


def test_concurrent_reads_are_independent(tmp_path):
    video = open_source(write_video(tmp_path / "a.mp4", draw_numbered_images(40)))
    reader = video.read()
    for number in range(40):
        assert read_frame_number(get_rgb_array(next(reader))) == number
        if number % 13 == 12:
            assert read_frame_numbers(video, number - 11, number) == list(
                range(number - 11, number)
            )


def test_skipped_matroska_clusters_are_reported(tmp_path):
    muxer = {"cluster_time_limit": "1"}
    path = write_video(tmp_path / "a.mkv", draw_noisy_images(40), "mjpeg", "yuvj420p", muxer=muxer)
    with av.open(str(path)) as container:
        start, end = (packet.pos - 3 for packet in list(container.demux())[15:21:5])
    data = bytearray(path.read_bytes())
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    frames, _ = read_until_damage(open_source(path))
    assert extract_numbers(frames) == list(range(15))
    assert read_frame_numbers(open_source(path), 21) == list(range(21, 40))


def test_audio_longer_than_video_is_not_truncation(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("ffv1", 25, width=WIDTH, height=HEIGHT)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(
            video.encode(av.VideoFrame.from_ndarray(draw_numbered_image(7))) + video.encode()
        )
        container.mux(audio.encode(silence) + audio.encode())
    assert read_frame_numbers(open_source(path)) == [7]


@pytest.mark.parametrize("name", ["cam:1.mp4", "día 1 [a,b]=%03d.MP4", "no suffix"])
def test_file_name_with_special_characters_opens(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", draw_numbered_images(2)).rename(name)
    assert read_frame_numbers(open_source(name)) == [0, 1]


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mp4"])
def test_invalid_utf8_metadata_is_tolerated(tmp_path, suffix):
    tags = {"title": "cafX!", "clX!": "1"}
    path = write_video(
        tmp_path / f"a.{suffix}", draw_numbered_images(2), metadata=tags, audio="aac"
    )
    data = path.read_bytes()
    assert b"cafX!" in data
    path.write_bytes(data.replace(b"X!", b"\xe9!"))
    assert read_frame_numbers(open_source(path)) == [0, 1]


def test_unreadable_input_raises_one_line_error_with_its_path(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n" * 100)
    (tmp_path / "text.png").write_text("not an image")
    source = write_video(tmp_path / "a.mp4", draw_noisy_images(20))
    (tmp_path / "unfinished.mp4").write_bytes(source.read_bytes()[:3000])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for path in {*tmp_path.iterdir(), tmp_path / "missing.mp4"} - {source}:
        with pytest.raises(HvxError, match=path.name) as error:
            open_source(path)
        assert "\n" not in str(error.value)


def test_frame_size_limit_is_enforced(tmp_path):
    for width in (8192, 8200):
        Image.new("L", (width, 16)).save(tmp_path / f"{width}.png")
        write_video(tmp_path / f"{width}.mkv", draw_numbered_images(1, width, 16), "ffv1")
    for suffix in ("png", "mkv"):
        assert next(open_source(tmp_path / f"8192.{suffix}").read()).pixels.shape == (3, 16, 8192)
        with pytest.raises(HvxError, match="above the limit"):
            open_source(tmp_path / f"8200.{suffix}")


def save_images(directory, names):
    directory.mkdir(exist_ok=True)
    for number, name in enumerate(names):
        Image.fromarray(draw_numbered_image(number)).save(directory / name)
    return directory


@pytest.mark.parametrize(
    "names",
    [
        ["1.png", "2.png", "10.png"],
        ["Frame 9.JPG", "frame 10.jpeg", "frame 011.webp"],
        ["take2_0099.tif", "take2_0100.tif", "take10_0001.bmp"],
        ["1.25.png", "1.5.png", "10.0.png"],
        ["a.png", "B.png", "c.png"],
    ],
)
def test_images_are_read_in_natural_sort_order(tmp_path, names):
    save_images(tmp_path, names)
    for name in ("._1.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("x")
    video = open_source(tmp_path)
    assert read_frame_numbers(video) == [0, 1, 2]
    assert read_frame_numbers(video, video.frame_at(0.04), 2) == [1]


def test_unnumbered_image_is_skipped_with_warning(tmp_path, caplog):
    assert read_frame_numbers(
        open_source(save_images(tmp_path, ["f1.png", "f2.png", "cover.png"]))
    ) == [0, 1]
    assert "cover.png" in caplog.text


@pytest.mark.parametrize("names", [["1.png", "01.jpg"], ["7.png", "7_mask.png"]])
def test_duplicate_frame_numbers_are_rejected(tmp_path, names):
    with pytest.raises(HvxError, match="same number"):
        open_source(save_images(tmp_path, names))


def test_image_modes_and_exif_orientation_convert_to_rgb(tmp_path):
    image = Image.fromarray(draw_numbered_image(5))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif, quality=95)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    image.quantize().save(tmp_path / "indexed.png")
    Image.fromarray(np.dstack([image, draw_numbered_image(5)[..., 0]])).save(tmp_path / "alpha.png")
    for path in list(tmp_path.iterdir()):
        (frame,) = open_source(path).read()
        assert compute_mean_error(get_rgb_array(frame), image) < 3, path.name
    Image.fromarray(draw_numbered_image(5)[..., 1].astype(np.uint16) * 257).save(
        tmp_path / "16bit.png"
    )
    assert (
        read_rgb_frame(open_source(tmp_path / "16bit.png")) == draw_numbered_image(5)[..., 1:2]
    ).all()


@pytest.mark.parametrize("defect", ["truncated", "size"])
def test_invalid_image_raises_after_preceding_frames(tmp_path, defect):
    path = save_images(tmp_path, ["0.png", "1.png", "2.png"]) / "2.png"
    if defect == "truncated":
        path.write_bytes(path.read_bytes()[:100])
    else:
        Image.new("RGB", (8, 8)).save(path)
    frames, message = read_until_damage(open_source(tmp_path))
    assert len(frames) == 2
    assert "2.png" in message


def test_fingerprint_depends_only_on_content(tmp_path):
    fingerprint = open_source(save_images(tmp_path / "a", ["1.png", "2.png"])).get_fingerprint()
    assert (
        fingerprint
        == open_source(save_images(tmp_path / "b", ["x1.png", "x2.png"])).get_fingerprint()
    )
    assert (
        fingerprint
        != open_source(save_images(tmp_path / "c", ["2.png", "1.png"])).get_fingerprint()
    )


def test_deleted_reader_joins_its_thread(tmp_path):
    thread_count = threading.active_count()
    frames = open_source(write_video(tmp_path / "a.mp4", draw_numbered_images(20))).read()
    next(frames)
    assert threading.active_count() == thread_count + 1
    del frames
    assert threading.active_count() == thread_count


def test_parse_time_accepts_seconds_and_clock_time():
    texts = [90.5, "90.5", " 90.5s", "1:30.5", "00:01:30.500"]
    assert {parse_time(text) for text in texts} == {90.5}
    assert (parse_time(0), parse_time("1:00:00"), parse_time("75:00")) == (0, 3600, 4500)
    for invalid in ("", "-1", -1.0, "1:75", "1,5", "nan", float("inf"), "00:00:01:12", True):
        with pytest.raises(HvxError, match="not a time"):
            parse_time(invalid)
