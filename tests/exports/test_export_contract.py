"""Every export is atomic, valid for an empty result, and uses bounded memory."""

import errno
import gc
import tracemalloc

import numpy as np
import pytest
from media_files import HEIGHT, WIDTH, draw_numbered_images, make_scene_labels, write_video

from hvx.errors import HvxError
from hvx.exports import EXPORTS, write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

EXPORT_NAMES = [name for name in EXPORTS if name != "review"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return open_source(
        write_video(tmp_path_factory.mktemp("in") / "a.mp4", draw_numbered_images(200))
    )


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "name", [name for name in EXPORT_NAMES if name != "frames"]
)  # it reads no mask
def test_failed_export_preserves_previous_files(tmp_path, monkeypatch, video, name):
    volumes = Volumes.from_labels(make_scene_labels())
    write_export(name, volumes, tmp_path, video)
    before, instances = snapshot_directory(tmp_path), volumes.instances

    def raise_disk_full(frame):
        if frame == 8:
            raise OSError(errno.ENOSPC, "No space left on device")
        return instances(frame)

    monkeypatch.setattr(volumes, "instances", raise_disk_full)
    with pytest.raises(HvxError, match="No space left"):
        write_export(name, volumes, tmp_path, video)
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_empty_export_replaces_all_previous_files(tmp_path, video, name):
    empty_result = Volumes.from_labels(np.zeros((2, HEIGHT, WIDTH)))
    write_export(name, Volumes.from_labels(make_scene_labels()), tmp_path / "a", video)
    (tmp_path / "a" / f".{EXPORTS[name].path}.partial" / "new").mkdir(parents=True)
    listings = []
    for directory in (tmp_path / "a", tmp_path / "b"):
        expected = {write_export(name, empty_result, directory, video)}
        expected |= {directory / "hide_check.jpg"} if name == "hide" else set()
        assert set(directory.glob("[!.]*")) == expected
        assert not list(directory.glob(".*.partial"))
        listings.append({path.relative_to(directory) for path in directory.rglob("*")})
    assert listings[0] == listings[1]


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_memory_does_not_grow_with_frame_count(tmp_path, video, name):
    peaks = []
    for count in (3, 20, 200):
        volumes = Volumes.from_labels(make_scene_labels()[:1].repeat(count, 0))
        gc.collect()
        # Fill CPython's tuple free lists (2000 per size), or their growth would be measured.
        [tuple(range(size)) for size in range(1, 8) for _ in range(2000)]
        tracemalloc.start()
        write_export(name, volumes, tmp_path, video)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # A mesh grows with time, up to `_MAX_TIME_SLICES`.
    max_bytes_per_frame = 60_000 if name == "volume" else 1000
    assert (peaks[2] - peaks[1]) / 180 < max_bytes_per_frame


def test_errors_name_unknown_export_and_missing_source(tmp_path):
    volumes = Volumes.from_labels(make_scene_labels())
    with pytest.raises(HvxError, match=r"'cocoa'.* coco,"):
        write_export("cocoa", volumes, tmp_path)
    with pytest.raises(HvxError, match="source="):
        write_export("alpha", volumes, tmp_path)
