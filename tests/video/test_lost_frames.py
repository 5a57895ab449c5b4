"""Decoding resumes after damage, with the source's frame numbers and timestamps."""

import av
import numpy as np
import pytest
from fake_models import command_fixture  # noqa: F401
from media_files import FAST_X265, OPEN_GOP, damage_packet, draw_noisy_images, write_video

from hvx.video.loading import open_source
from hvx.video.lost_frames import describe_lost_frames
from hvx.video.source import DamagedFootage

FRAME_COUNT = 36
CLOSED_GOP = {"sc_threshold": "0", "bf": "3", "b_strategy": "0"}
FORMATS = [
    *(
        (suffix, "libx264", options)
        for suffix in ("mp4", "mkv", "ts")
        for options in (CLOSED_GOP, OPEN_GOP)
    ),
    ("mp4", "libx265", FAST_X265),
    ("ts", "mpeg2video", {"bf": "2"}),
    ("webm", "libvpx-vp9", {"deadline": "realtime"}),
    ("webm", "libvpx", None),
    ("avi", "libx264", CLOSED_GOP),
    ("avi", "mpeg4", None),
]


def decode_frames(video, start=0, stop=None):
    return [
        (frame.number, frame.seconds, frame.image.to_ndarray(format="rgb24").tobytes())
        for frame in video.decode_frames(start, stop, sdr=True)
    ]


def assert_recovers(path, expected, max_lost_count=15):
    """Each frame is exact or black, in order and after a seek. Returns the lost frames."""
    video = open_source(path, on_damage="fill")
    actual = decode_frames(video)
    lost_frames = set(video.lost_frames)
    assert 0 < len(lost_frames) <= max_lost_count
    assert video.frame_count == len(expected)
    assert actual == [
        (number, seconds, bytes(len(image)) if number in lost_frames else image)
        for number, seconds, image in expected
    ]
    for start in range(max(min(lost_frames) - 1, 0), max(lost_frames) + 4, 2):
        assert decode_frames(video, start, start + 2) == actual[start : start + 2]
    assert video.lost_frames == lost_frames
    return lost_frames


@pytest.mark.parametrize(("suffix", "codec", "options"), FORMATS)
def test_decoding_resumes_after_a_damaged_packet(tmp_path, suffix, codec, options):
    path = write_video(
        tmp_path / f"a.{suffix}", draw_noisy_images(FRAME_COUNT), codec, options=options
    )
    original, expected = path.read_bytes(), decode_frames(open_source(path))
    for packet_index in (3, 9, 10, 11, 14, 33):
        path.write_bytes(original)
        assert_recovers(damage_packet(path, packet_index), expected)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_decoding_resumes_after_each_of_two_damaged_packets(tmp_path, suffix):
    path = write_video(
        tmp_path / f"a.{suffix}", draw_noisy_images(50), options={**CLOSED_GOP, "bf": "0"}
    )
    expected = decode_frames(open_source(path))
    lost_frames = assert_recovers(damage_packet(damage_packet(path, 37), 17), expected)
    assert {17, 18, 19, 37, 38, 39} <= lost_frames <= {*range(15, 20), *range(35, 40)}


@pytest.mark.parametrize("options", [CLOSED_GOP, OPEN_GOP])
def test_frames_predicted_from_a_concealed_frame_are_lost(tmp_path, options):
    path = write_video(tmp_path / "a.mp4", draw_noisy_images(FRAME_COUNT), options=options)
    original, expected = path.read_bytes(), decode_frames(open_source(path))
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()][8:18]
    lost_counts = []
    for position, size in packets:
        # The slice is valid up to the zeros, so the decoder conceals it and reports no error.
        data = bytearray(original)
        data[position + size // 4 : position + size] = bytes(size - size // 4)
        path.write_bytes(data)
        lost_counts.append(len(assert_recovers(path, expected)))
    assert min(lost_counts) == 1, "a non-reference frame loses no other frame"


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv"])
def test_mpeg4_b_frames_are_exact_or_lost_after_a_concealed_frame(tmp_path, suffix):
    path = write_video(
        tmp_path / f"a.{suffix}", draw_noisy_images(30), "mpeg4", options={"bf": "2"}
    )
    original, expected = path.read_bytes(), decode_frames(open_source(path))
    with av.open(str(path)) as container:
        packets = [(packet.pos, bytes(packet)) for packet in container.demux()][7:14]
    for position, payload in packets:
        data, start = bytearray(original), original.index(payload, position)
        kept_size = len(payload) // 3
        data[start + kept_size : start + len(payload)] = bytes(len(payload) - kept_size)
        path.write_bytes(data)
        assert_recovers(path, expected)


def test_interlaced_video_recovers_identically_after_a_seek(tmp_path):
    options = {"x264-params": "tff=1:scenecut=0"}
    path = damage_packet(
        write_video(tmp_path / "a.mp4", draw_noisy_images(30), options=options), 14
    )
    video = open_source(path, on_damage="fill")
    frames = decode_frames(video)
    assert [frame[0] for frame in frames] == list(range(30))
    assert 19 in video.lost_frames and 20 not in video.lost_frames
    assert [decode_frames(video, start, start + 1)[0] for start in range(30)] == frames


def test_raw_stream_counts_lost_frames_by_packets(tmp_path):
    path = write_video(tmp_path / "a.h264", draw_noisy_images(FRAME_COUNT), options=CLOSED_GOP)
    expected = decode_frames(open_source(path))
    assert max(assert_recovers(damage_packet(path, 14), expected)) == 19


@pytest.mark.parametrize("fill_byte", [b"\0", b"\xff"])
@pytest.mark.parametrize("options", [CLOSED_GOP, {**CLOSED_GOP, "bf": "0"}])
def test_raw_stream_reports_a_destroyed_keyframe(tmp_path, options, fill_byte):
    path = write_video(tmp_path / "a.h264", draw_noisy_images(FRAME_COUNT), options=options)
    expected = [image for *_, image in decode_frames(open_source(path))]
    with av.open(str(path)) as container:
        start, stop = (packet.pos for packet in list(container.demux())[10:12])
    data = path.read_bytes()
    path.write_bytes(data[: start + 5] + fill_byte * (stop - start - 5) + data[stop:])
    video = open_source(path, on_damage="fill")
    actual = [image for *_, image in decode_frames(video)]
    first_lost = min(video.lost_frames)
    assert 8 <= first_lost <= 10
    # The keyframe's packet no longer exists, so it cannot be counted.
    black_images = [bytes(len(expected[0]))] * (19 - first_lost)
    assert actual == expected[:first_lost] + black_images + expected[20:]
    with pytest.raises(DamagedFootage, match=f"at frame {first_lost} "):
        decode_frames(open_source(path))
    assert len(decode_frames(open_source(path, None, {}, "legacy"))) > 25


def test_command_fails_and_lists_frames_lost_with_a_raw_keyframe(hvx_command, tmp_path):
    options = {**CLOSED_GOP, "bf": "0"}
    path = write_video(tmp_path / "a.h264", draw_noisy_images(FRAME_COUNT), options=options)
    error = hvx_command(f"input={damage_packet(path, 10)}", "export=[]")
    assert "lost frames 10 to 18 " in error


@pytest.mark.parametrize(
    "parameters",
    [
        "keyint=40:bframes=0",
        "keyint=40:bframes=5:b-adapt=0:b-pyramid=normal:slices=3",
        "keyint=12:bframes=3:b-adapt=0:open-gop=1",
        "keyint=12:intra-refresh=1",
        "keyint=40:tff=1",
        "keyint=40:cqm4iy=" + ",".join(map(str, [*range(20, 12, -1), *range(14, 22)])),
    ],
    ids=["no_b_frames", "pyramid", "open_gop", "intra_refresh", "interlaced", "scaling_list"],
)
def test_intact_raw_stream_has_no_frame_num_gap(tmp_path, parameters):
    options = {"x264-params": f"{parameters}:scenecut=0"}
    path = write_video(tmp_path / "a.h264", draw_noisy_images(45), options=options)
    assert len(decode_frames(open_source(path))) == 45


def test_concatenated_recordings_recover(tmp_path):
    first = write_video(tmp_path / "1.ts", draw_noisy_images(10), options=CLOSED_GOP)
    second = write_video(tmp_path / "2.ts", draw_noisy_images(30), options=CLOSED_GOP)
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    expected = decode_frames(open_source(path))
    video = open_source(damage_packet(path, 24), on_damage="fill")
    actual = decode_frames(video)
    assert [frame[:2] for frame in actual] == [frame[:2] for frame in expected]
    assert actual[30:] == expected[30:] and max(video.lost_frames) == 29


def test_missing_matroska_clusters_keep_their_frame_numbers(tmp_path):
    muxer = {"cluster_time_limit": "1"}
    path = write_video(tmp_path / "a.mkv", draw_noisy_images(30), "mjpeg", "yuvj420p", muxer=muxer)
    expected = decode_frames(open_source(path))
    with av.open(str(path)) as container:
        start, stop = (packet.pos - 3 for packet in list(container.demux())[15:21:5])
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    assert assert_recovers(path, expected) == set(range(15, 21))


def test_variable_frame_rate_keeps_the_timestamps_of_lost_frames(tmp_path):
    times = np.cumsum([0, *np.random.default_rng(0).choice([17, 33, 400], 29)]).tolist()
    path = write_video(tmp_path / "a.mp4", draw_noisy_images(30), times=times, options=CLOSED_GOP)
    expected = decode_frames(open_source(path))
    assert_recovers(damage_packet(path, 14), expected)


def test_default_reader_raises_at_a_lost_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", draw_noisy_images(30), options={**CLOSED_GOP, "bf": "0"})
    video = open_source(damage_packet(path, 14))
    for start in (0, 14, 17):
        with pytest.raises(DamagedFootage, match=f"at frame {max(start, 14)} "):
            decode_frames(video, start)
    assert len(decode_frames(video, 0, 14)) == 14 and len(decode_frames(video, 20)) == 10


def test_description_lists_ranges():
    assert describe_lost_frames({3: 0.12}).startswith("lost frame 3 (at 0.12 s):")
    description = describe_lost_frames({n: n / 25 for n in (3, 4, 5, *range(10, 30, 2))})
    assert "frames 3 to 5 (at 0.12 s), 10 (at 0.40 s)" in description
    assert "and 3 more ranges" in description
