"""Runs on a source with a damaged packet, or with a resolution that changes."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from fake_models import FakePipeline, command_fixture, draw_frame  # noqa: F401
from media_files import damage_packet, decode_video, find_beep_time, write_segments, write_video

import hvx
from hvx.jobs import clip
from hvx.results.store import STORE_FILENAME, Store
from hvx.video.loading import open_source
from hvx.video.source import DamagedFootage

pytestmark = pytest.mark.usefixtures("hvx_command")

RESULT = Path("outputs/clip")
OPTIONS = {"bf": "0", "sc_threshold": "0"}


def write_source(suffix, audio=None):
    """People have a checkered texture in the blue channel, which `hide` must remove."""
    images = np.stack([draw_frame(number, width=128, height=96) for number in range(40)])
    rows, columns = np.mgrid[:96, :128]
    images[..., 2] = 250 * (images[..., :2].max(-1) > 128) * ((rows // 2 + columns // 2) % 2)
    return write_video(
        Path(f"clip.{suffix}"), images, options=OPTIONS, audio=audio, beep_seconds=1.2
    )


def read_summary():
    return json.loads((RESULT / "summary.json").read_text())


def track_as_version_0_2_0(monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(clip, "open_source", lambda *_, **__: open_source(path, None, {}, "legacy"))
        hvx.extract(path, output="outputs", export=[], start=0.9 if path.suffix == ".ts" else None)
    with closing(Store(RESULT / STORE_FILENAME)) as store:
        store.metadata.lost_frames = None


def measure_texture(image):
    return np.abs(np.diff(image[..., 2].astype(int), axis=1)).max()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_run_continues_after_damage_and_names_the_lost_frames(hvx_command, suffix):
    path = write_source(suffix, audio="aac")
    expected_times = hvx.extract(path).times()
    expected_beep = find_beep_time(path) - decode_video(path)[0][0]
    damage_packet(path, 15)
    for source in (path, path, RESULT):
        error = hvx_command(f"input={source}", "export=[hide,overlay,davis]")
        [(start, stop)] = read_summary()["lost_frames"]
        assert f"lost frames {start} to 19 (at {start / 25:.2f} s)" in error and "\n" not in error
    assert 13 <= start <= 15 and stop == 20 and read_summary()["complete"] is False
    volumes = hvx.load(RESULT, partial=True)
    assert volumes.times() == expected_times
    is_lost = [start <= number < stop for number in range(40)]
    assert [not labels.any() for labels in volumes.labels()] == is_lost
    assert len(list(RESULT.glob("davis/*"))) == 40
    times, images = decode_video(RESULT / "hide.mp4")
    assert times == pytest.approx(expected_times)
    assert find_beep_time(RESULT / "hide.mp4") == pytest.approx(expected_beep, abs=0.01)
    assert [image.max() < 8 for image in images] == is_lost
    assert max(map(measure_texture, images)) < measure_texture(
        decode_video(RESULT / "overlay.mp4")[1][0]
    )


def test_resumed_run_keeps_lost_frames(hvx_command, monkeypatch):
    path, append = damage_packet(write_source("mp4"), 5), Store.append_chunk

    def append_until_disk_is_full(store, chunk, times):
        if chunk.stop > 24:
            raise OSError("disk full")
        append(store, chunk, times)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "append_chunk", append_until_disk_is_full)
        assert "disk full" in hvx_command(f"input={path}")
    assert "lost frames 5 to 9 (at 0.20 s)" in hvx_command(f"input={path}")
    assert FakePipeline.instances[-1].chunk_starts == [24, 32]
    assert read_summary()["lost_frames"] == [[5, 10]]


def test_time_range_without_lost_frames_succeeds(hvx_command):
    path = damage_packet(write_source("ts"), 15)
    assert hvx_command(f"input={path}", "start=0.8") is None
    assert [read_summary()[key] for key in ("start", "stop", "lost_frames")] == [20, 40, []]


def test_stream_yields_all_frames_before_it_raises():
    path, stops = damage_packet(write_source("mp4"), 15), []
    with pytest.raises(DamagedFootage, match="lost frames 15 to 19"):
        stops.extend(chunk.stop for chunk in hvx.Extractor().stream(path))
    assert stops[-1] == 40


def assert_masks_match_exported_frames(hvx_command):
    assert hvx_command(f"input={RESULT}", "export=frames") is None
    volumes = hvx.load(RESULT)
    frames = list(open_source(RESULT / "frames").read())
    for labels, frame in zip(volumes.labels(), frames, strict=True):
        columns = [mask.any(0).nonzero().flatten() for mask in (labels == 1, frame.pixels[0] > 160)]
        assert columns[0][0] == columns[1][0]
    return volumes


def test_old_result_keeps_its_frame_numbers_after_missing_packets(hvx_command, monkeypatch):
    images = [draw_frame(2 * number, width=128, height=96) for number in range(40)]
    path = damage_packet(write_video(Path("clip.ts"), images, options=OPTIONS), 15)
    track_as_version_0_2_0(monkeypatch, path)
    assert assert_masks_match_exported_frames(hvx_command).stop == 39


@pytest.mark.parametrize("is_old", [False, True])
def test_result_exports_at_the_size_that_it_was_tracked_at(hvx_command, monkeypatch, is_old):
    sizes = (64, 48), (128, 96), (48, 96)
    segments = [[draw_frame(8, width=width, height=height)] * 4 for width, height in sizes]
    path = write_segments(Path("clip.mkv"), segments, options=OPTIONS)
    if is_old:
        track_as_version_0_2_0(monkeypatch, path)
    else:
        assert hvx_command(f"input={path}", "export=[]") is None
    volumes = hvx.load(RESULT)
    assert (volumes.width, volumes.height) == sizes[0 if is_old else 1]
    assert hvx_command(f"input={RESULT}", "export=[frames,overlay,hide,alpha,cvat]") is None
    for labels, frame in zip(volumes.labels(), open_source(RESULT / "frames").read(), strict=True):
        is_person = frame.pixels[:2].amax(0) > 128
        assert (is_person & (labels > 0)).sum() > 0.95 * (labels > 0).sum()
    shapes = [image.shape[:2] for image in decode_video(RESULT / "hide.mp4")[1]]
    assert shapes == [(volumes.height, volumes.width)] * 12
