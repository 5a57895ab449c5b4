"""Video exports keep the source's audio tracks and projection, and log what they drop."""

import logging
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from media_files import (
    HEIGHT,
    WIDTH,
    decode_video,
    draw_numbered_images,
    make_scene_labels,
    write_video,
)

from hvx.exports import write_export
from hvx.results.volumes import Volumes
from hvx.video.encoding.audio import AudioEncoder
from hvx.video.loading import open_source

FRAME_COUNT = 12
FULL_FRAME_EXPORTS = ["overlay", "composite", "matte", "hide", "alpha", "alpha_each", "alpha_webm"]


def export_video(name, source, start=0, stop=FRAME_COUNT):
    """Return the export's first video file."""
    volumes = Volumes.from_labels(make_scene_labels()[start:stop], start)
    path = write_export(name, volumes, source.parent, open_source(source))
    return min(path.glob("*.m??")) if path.is_dir() else path


def add_audio(container, codec, samples, layout="mono", sample_rate=48000, start_sample=0):
    """Return a new stream and the frame to encode. `samples` is (sample count, channel count)."""
    stream = container.add_stream(codec, sample_rate, layout=layout)
    sample_format = {"int16": "s16", "int32": "s32", "float32": "flt"}[samples.dtype.name]
    if codec in ("flac", "alac"):
        stream.codec_context.format = sample_format + "p" * (codec == "alac")
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), sample_format, layout)
    frame.sample_rate, frame.time_base = sample_rate, Fraction(1, sample_rate)
    frame.pts = start_sample
    return stream, frame


def write_source(path, tracks, has_extras=False):
    """`tracks` are arguments of `add_audio`; the second is the default."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 25, width=WIDTH, height=HEIGHT)
        audio = [add_audio(container, *track) for track in tracks]
        for index, (stream, _) in enumerate(audio):
            stream.metadata["language"] = ["eng", "spa", "ita"][index]
            stream.disposition = Disposition(index == 1)
        if has_extras:
            subtitles = container.add_mux_stream("subrip")
            container.metadata["location"] = "+48.8577+002.2950/"
            container.set_chapters(
                [
                    {"id": n + 1, "start": n, "end": n + 1, "time_base": Fraction(1, 5)}
                    for n in (0, 1)
                ]
            )
            packet = av.Packet(b"Hello")
            packet.stream, packet.time_base = subtitles, Fraction(1, 1000)
            packet.pts, packet.dts, packet.duration = 0, 0, 100
            container.mux(packet)
        for image in draw_numbered_images(FRAME_COUNT):
            container.mux(video.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(video.encode())
        for stream, frame in audio:
            container.mux(stream.encode(frame) + stream.encode())
    return path


def make_tone(frequency, channel_count=1):
    wave = 0.3 * np.sin(2 * np.pi * frequency * np.arange(24000) / 48000)
    return np.tile(wave[:, None], channel_count).astype(np.float32)


def decode_audio(path, track_index=0):
    """Return (sample count, channel count) samples in the decoder's type."""
    with av.open(path) as container:
        frames = list(container.decode(audio=track_index))
    return np.concatenate(
        [
            frame.to_ndarray().T
            if frame.format.is_planar
            else frame.to_ndarray().reshape(frame.samples, -1)
            for frame in frames
        ]
    )


def get_loss_records(caplog):
    return [record for record in caplog.records if "does not keep" in record.message]


@pytest.mark.parametrize("name", [name for name in FULL_FRAME_EXPORTS if name != "hide"])
def test_export_keeps_all_audio_tracks_and_logs_dropped_streams_once(tmp_path, caplog, name):
    tracks = [("aac", make_tone(400)), ("ac3", make_tone(800)), ("aac", make_tone(1600))]
    path = export_video(name, write_source(tmp_path / "a.mkv", tracks, has_extras=True))
    with av.open(path) as container:
        assert [track.language for track in container.streams.audio] == ["spa", "eng", "ita"]
        defaults = [
            bool(track.disposition & Disposition.default) for track in container.streams.audio
        ]
        assert defaults == [True, False, False]
    for index, expected_frequency in enumerate([800, 400, 1600]):
        samples = decode_audio(path, index)[:, 0]
        assert len(samples) == pytest.approx(48000 * FRAME_COUNT / 25, abs=2048)
        assert np.abs(np.fft.rfft(samples, 48000)).argmax() == pytest.approx(
            expected_frequency, abs=2
        )
    [record] = get_loss_records(caplog)
    assert record.levelno == logging.WARNING
    assert record.message.endswith("a.mkv: subtitle stream 4 (srt); 2 chapters; 1 metadata tag")


def test_hide_keeps_only_the_default_audio_track_and_logs_the_others(tmp_path, caplog):
    tracks = [("aac", make_tone(400)), ("ac3", make_tone(800)), ("aac", make_tone(1600))]
    path = export_video("hide", write_source(tmp_path / "a.mkv", tracks))
    with av.open(path) as container:
        assert [track.language for track in container.streams.audio] == ["spa"]
    spectrum = np.abs(np.fft.rfft(decode_audio(path)[:, 0], 48000))
    assert spectrum.argmax() == pytest.approx(800, abs=2)
    [record] = get_loss_records(caplog)
    assert record.levelno == logging.WARNING
    assert record.message == (
        "hide.mp4 does not keep, from a.mkv: audio stream 1 (aac, eng); audio stream 3 (aac, ita)"
    )


def test_crops_log_dropped_audio_once(tmp_path, caplog):
    export_video("crops", write_source(tmp_path / "a.mp4", [("aac", make_tone(400))]))
    [record] = get_loss_records(caplog)
    assert record.message == "crops does not keep, from a.mp4: audio stream 1 (aac, eng)"


def test_export_without_losses_logs_none(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hvx")
    tags = {"timecode": "10:00:00:00"}
    source = write_video(
        tmp_path / "a.mov", draw_numbered_images(FRAME_COUNT), audio="aac", metadata=tags
    )
    export_video("alpha", source)
    assert not get_loss_records(caplog)
    export_video("overlay", source)
    [record] = get_loss_records(caplog)
    assert (record.levelno, record.message.split(": ")[1]) == (logging.INFO, "the timecode")


def test_audio_track_that_starts_after_the_range_does_not_extend_the_export(tmp_path):
    tracks = [("aac", make_tone(400), "mono", 48000, 5 * 48000), ("aac", make_tone(800))]
    with av.open(export_video("overlay", write_source(tmp_path / "a.mkv", tracks))) as container:
        assert container.duration / av.time_base == pytest.approx(FRAME_COUNT / 25, abs=0.05)


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize(
    ("codec", "suffix", "layout", "sample_rate", "expected_codec"),
    [
        ("pcm_s24le", "mov", "stereo", 48000, "pcm_s24le"),
        ("pcm_s24be", "mov", "5.1", 96000, "pcm_s24le"),
        ("pcm_s16le", "avi", "mono", 44100, "pcm_s16le"),
        ("pcm_s32le", "mov", "stereo", 48000, "pcm_s32le"),
        ("pcm_f32le", "mov", "stereo", 48000, "pcm_f32le"),
        ("pcm_s24le", "mkv", "4 channels", 48000, "pcm_s24le"),
        ("flac", "mp4", "stereo", 48000, "pcm_s24le"),
        ("alac", "mov", "stereo", 44100, "pcm_s24le"),
    ],
)
def test_alpha_keeps_lossless_audio_bit_exact(
    tmp_path, caplog, codec, suffix, layout, sample_rate, expected_codec, start
):
    shape = sample_rate // 2, av.AudioLayout(layout).nb_channels
    samples = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    if codec == "pcm_f32le":
        samples = (samples / 2**31).astype(np.float32)
    source = write_source(tmp_path / f"a.{suffix}", [(codec, samples, layout, sample_rate)])
    path = export_video("alpha", source, start, 9)
    with av.open(path) as container:
        context = container.streams.audio[0].codec_context
        assert (context.name, context.rate) == (expected_codec, sample_rate)
    first_sample = round(open_source(source).start_time * sample_rate) + start * sample_rate // 25
    expected = decode_audio(source)[first_sample:][: (9 - start) * sample_rate // 25]
    assert np.array_equal(decode_audio(path), expected)
    assert not get_loss_records(caplog)


@pytest.mark.parametrize(("name", "codec"), [("composite", "aac"), ("alpha_webm", "opus")])
def test_lossy_conversion_and_downmix_are_logged(tmp_path, caplog, name, codec):
    tracks = [("pcm_s24le", make_tone(400, 4), "quad"), ("ac3", make_tone(800, 6), "5.1(side)")]
    path = export_video(name, write_source(tmp_path / "a.mov", tracks))
    assert [decode_audio(path, index).shape[1] for index in (0, 1)] == [6, 2]
    [record] = get_loss_records(caplog)
    assert record.message.split(": ")[1].split("; ") == [
        f"the lossless coding of audio stream 1 (pcm_s24le, eng), now {codec}",
        "the 4 channels of audio stream 1 (pcm_s24le, eng), downmixed to 2",
    ]


@pytest.mark.parametrize("layout", ["9 channels", "ambisonic 1"])
def test_layout_without_a_standard_downmix_stays_audible(tmp_path, layout):
    channel_count = av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(make_tone(400, channel_count).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), 0
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        encoder = AudioEncoder(container, "aac", channel_count)
        container.mux([*encoder.encode_frame(frame), *encoder.encode_frame(None)])
    assert (decode_audio(path).std(0) > 0.1).tolist() == [True, True]


def test_packets_shorter_than_the_time_base_stay_in_sync(tmp_path):
    samples = make_tone(400)
    samples[:19200] = 0

    def add_short_packets(video):
        audio = video.container.add_stream("pcm_s16le", 48000, layout="mono")
        for start in range(0, len(samples), 40):  # the length of a TrueHD packet
            frame = av.AudioFrame.from_ndarray(samples[start : start + 40].T, "flt", "mono")
            frame.sample_rate, frame.pts = 48000, start
            video.container.mux(audio.encode(frame))

    source = write_video(
        tmp_path / "a.mkv", draw_numbered_images(FRAME_COUNT), setup=add_short_packets
    )
    onset = np.flatnonzero(decode_audio(export_video("alpha", source, 8)))[0]
    assert onset / 48000 == pytest.approx(0.4 - 8 / 25, abs=0.002)


def test_undecodable_audio_track_is_logged(tmp_path, caplog):
    source = write_source(tmp_path / "a.mov", [("ac3", make_tone(400)), ("aac", make_tone(800))])
    data = bytearray(source.read_bytes())
    with av.open(source) as container:
        for packet in container.demux(audio=0):
            if packet.size:
                data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    source.write_bytes(data)
    export_video("overlay", source)
    [record] = get_loss_records(caplog)
    assert record.message.endswith("audio stream 1 (ac3, eng), which cannot be decoded")


def pack_box(box_type, *payloads):
    return struct.pack(">I4s", 8 + sum(map(len, payloads)), box_type) + b"".join(payloads)


def write_spherical_source(path, mapping, stereo_mode=None):
    """An MP4 with the Spherical Video V2 boxes. `mapping` is an equi or cbmp box."""
    pose = pack_box(b"prhd", struct.pack(">I3i", 0, 90 << 16, -5 << 15, 1 << 16))
    boxes = pack_box(b"sv3d", pack_box(b"svhd", bytes(5)), pack_box(b"proj", pose, mapping))
    if stereo_mode:
        boxes = pack_box(b"st3d", struct.pack(">IB", 0, stereo_mode)) + boxes
    data = bytearray(write_video(path, draw_numbered_images(FRAME_COUNT), audio="aac").read_bytes())
    offset = data.rindex(b"moov")
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.index(box_type, offset)
        size = int.from_bytes(data[offset - 4 : offset])
        struct.pack_into(">I", data, offset - 4, size + len(boxes))
    offset = data.index(b"avcC", offset) - 4
    path.write_bytes(data[:offset] + boxes + data[offset:])
    return path


def read_projection_tags(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        assert not {"title", "name"} & stream.metadata.keys()
        assert (stream.sample_aspect_ratio or 1) == 1
        side_data = stream.codec_context.coded_side_data
        return side_data.get("spherical"), side_data.get("stereo_3d", b"")[:8]


EQUIRECTANGULAR = pack_box(b"equi", bytes(20))


@pytest.mark.parametrize("name", FULL_FRAME_EXPORTS)
def test_export_keeps_equirectangular_projection(tmp_path, caplog, name):
    source = write_spherical_source(tmp_path / "a.mp4", EQUIRECTANGULAR)
    path = export_video(name, source)
    assert read_projection_tags(source)[0]
    assert read_projection_tags(path) == read_projection_tags(source)
    assert len(decode_video(path)[0]) == FRAME_COUNT
    assert len(decode_audio(path)) > 20000
    assert not get_loss_records(caplog)


@pytest.mark.parametrize("name", ["overlay", "alpha", "alpha_webm"])
@pytest.mark.parametrize(
    ("mapping", "stereo_mode"),
    [
        (pack_box(b"equi", struct.pack(">5I", 0, 1 << 20, 1 << 21, 1 << 30, 1 << 29)), 2),
        (pack_box(b"cbmp", struct.pack(">3I", 0, 0, 4)), 1),
    ],
    ids=["tiled", "cubemap"],
)
def test_export_keeps_bounds_cubemap_and_stereo_mode(tmp_path, name, mapping, stereo_mode):
    source = write_spherical_source(tmp_path / "a.mp4", mapping, stereo_mode)
    assert all(read_projection_tags(source))
    assert read_projection_tags(export_video(name, source)) == read_projection_tags(source)


def test_crops_drop_and_log_the_projection(tmp_path, caplog):
    source = write_spherical_source(tmp_path / "a.mp4", EQUIRECTANGULAR)
    assert read_projection_tags(export_video("crops", source)) == (None, b"")
    [record] = get_loss_records(caplog)
    assert record.message.endswith("the projection tag")
