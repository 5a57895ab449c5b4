"""Video exports keep the timecode, frame rate and audio sync of irregular sources."""

from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import HEIGHT, WIDTH, decode_video, draw_numbered_images, write_video

from hvx.exports import write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source


def run_export(name, source, start=0):
    video = open_source(source)
    volumes = Volumes.from_labels(np.zeros((video.frame_count - start, HEIGHT, WIDTH)), start)
    return write_export(name, volumes, source.parent, video)


@pytest.mark.parametrize("jitter", [0, 9])
@pytest.mark.parametrize("suffix", ["mov", "mkv"])
def test_timecode_counts_dropped_frames(tmp_path, suffix, jitter):
    slots = np.delete(np.arange(60), np.s_[5:25])
    times = 40 * slots + np.random.default_rng(0).integers(0, jitter + 1, len(slots)) * (slots > 0)
    tags = {"timecode": "10:00:00:00"}
    source = write_video(
        tmp_path / f"a.{suffix}", draw_numbered_images(40), times=[*times.tolist()], metadata=tags
    )
    with av.open(path := run_export("alpha", source, 15) / "alpha.mov") as container:
        assert container.streams.video[0].metadata["timecode"] == "10:00:01:10"
    assert decode_video(path)[0] == pytest.approx((times[15:] - times[15]) / 1000)


@pytest.mark.parametrize("rate", [Fraction(30), Fraction(24000, 1001), Fraction(60000, 1001)])
def test_matroska_rounded_timestamps_become_a_constant_rate(tmp_path, rate):
    source = write_video(tmp_path / "a.mkv", draw_numbered_images(20), rate=rate)
    with av.open(run_export("alpha", source, 2) / "alpha.mov") as container:
        stream = container.streams.video[0]
        assert stream.average_rate == rate
        packets = [packet for packet in container.demux(stream) if packet.size]
        assert {packet.duration * packet.time_base for packet in packets} == {1 / rate}


def write_broadcast(path, segments):
    """Write 0.5 s of silence and 0.5 s of tone for each (layout, sample rate) in `segments`."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 25, width=WIDTH, height=HEIGHT)
        audio = container.add_stream("ac3", segments[0][1], layout=segments[0][0])
        for image in draw_numbered_images(25 * len(segments)):
            container.mux(video.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(video.encode())
        for second, (layout, rate) in enumerate(segments):
            encoder = av.CodecContext.create("ac3", "w")
            encoder.sample_rate, encoder.layout, encoder.format = rate, layout, "fltp"
            times = np.arange(rate // 1536 * 1536 - 1536) / rate
            wave = 0.5 * np.sin(2000 * np.pi * times) * (times >= 0.5)
            waves = np.tile(wave.astype("f"), (av.AudioLayout(layout).nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(waves, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, second * rate, Fraction(1, rate)
            for packet in encoder.encode(frame) + encoder.encode():
                packet.stream = audio
                container.mux(packet)
    return path


def test_audio_stays_in_sync_across_layout_and_rate_changes(tmp_path):
    segments = [("stereo", 48000), ("5.1", 48000), ("mono", 32000), ("stereo", 48000)]
    with av.open(run_export("overlay", write_broadcast(tmp_path / "a.ts", segments))) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    loud_times = np.flatnonzero(np.abs(samples) > 0.15) / 48000
    onsets = loud_times[np.diff(loud_times, prepend=-1) > 0.1]
    assert onsets == pytest.approx([0.5, 1.5, 2.5, 3.5], abs=0.02)


def test_default_audio_track_is_first(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        video = container.add_stream("ffv1", 25, width=WIDTH, height=HEIGHT)
        tracks = [container.add_stream("aac", rate, layout="mono") for rate in (16000, 32000)]
        tracks[1].disposition = av.stream.Disposition.default
        container.mux(
            video.encode(av.VideoFrame.from_ndarray(draw_numbered_images(1)[0])) + video.encode()
        )
        for track in tracks:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), "f"), "fltp", "mono")
            frame.sample_rate, frame.pts = track.codec_context.rate, 0
            container.mux(track.encode(frame) + track.encode())
    with av.open(run_export("overlay", path)) as container:
        assert [track.codec_context.rate for track in container.streams.audio] == [32000, 16000]
