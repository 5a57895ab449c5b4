"""An export whose last write is short fails, and leaves no partial file."""

from contextlib import contextmanager

import numpy as np
import pytest
from media_files import make_scene_labels, write_video
from PIL import Image

from hvx.errors import HvxError
from hvx.exports import EXPORTS, write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

resource = pytest.importorskip("resource")
NOISE = np.random.default_rng(0).integers(0, 256, (3, 64, 96, 3), np.uint8)


@contextmanager
def limit_file_size(byte_count):
    """Like `ulimit -f`. Python ignores SIGXFSZ, so a write past the limit is short or fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_short_write_fails(name, source, directory):
    video, volumes = open_source(source), Volumes.from_labels(make_scene_labels()[:3])
    volumes.source = str(source)
    write_export(name, volumes, directory / "complete", video)
    files = [path for path in directory.glob("complete/**/*") if ".hvx" not in path.parts]
    largest_size = max(path.stat().st_size for path in files if path.is_file())
    for missing_bytes in (1, largest_size // 10):
        size_limit = largest_size - missing_bytes
        with pytest.raises(HvxError, match="cannot write") as error, limit_file_size(size_limit):
            write_export(name, volumes, directory / "limited", video)
        assert "\n" not in str(error.value)
        assert not list((directory / "limited").iterdir())


@pytest.mark.parametrize("name", EXPORTS)
def test_export_fails_on_short_write(tmp_path, name):
    assert_short_write_fails(name, write_video(tmp_path / "a.mp4", NOISE, audio="aac"), tmp_path)


@pytest.mark.parametrize("suffix", ["JPG", "png", "bmp", "tif", "webp"])
def test_frames_of_each_image_type_fail_on_short_write(tmp_path, suffix):
    (source := tmp_path / "images").mkdir()
    for index, pixels in enumerate(NOISE):
        Image.fromarray(pixels).save(source / f"{index}.{suffix}")
    assert_short_write_fails("frames", source, tmp_path)
