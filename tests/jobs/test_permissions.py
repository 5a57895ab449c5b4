"""Every file and directory in a result has the mode that the umask gives."""

import os
import stat
import sys
from pathlib import Path

import pytest
from fake_models import command_fixture, draw_frame, write_clip  # noqa: F401

import hvx
from hvx.exports import EXPORTS
from hvx.results.store import STORE_FILENAME, Header, Store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")


@pytest.fixture(params=[0o002, 0o077], ids=oct)
def umask(request):
    previous_umask = os.umask(request.param)
    yield request.param
    os.umask(previous_umask)


def find_unexpected_modes(directory, umask):
    modes = {path: stat.S_IMODE(path.stat().st_mode) & 0o777 for path in directory.rglob("*")}
    assert modes
    return {
        str(path): oct(mode)
        for path, mode in modes.items()
        if mode != (0o777 if path.is_dir() else 0o666) & ~umask
    }


def test_store_and_journal_follow_umask(tmp_path, umask):
    store = Store.create(tmp_path / STORE_FILENAME, Header(4, 4, 25))
    with store.open_transaction():
        store.metadata.finished = True
        assert (tmp_path / f"{STORE_FILENAME}-journal").exists()
        assert find_unexpected_modes(tmp_path, umask) == {}


def test_results_and_exports_follow_umask(hvx_command, umask):
    clip = write_clip(Path("clip.mp4"), 2)
    hvx.extract(clip, output="out", prompts=[{"drop": 1}])
    exports = [name for name in EXPORTS if name != "review"]
    hvx.extract(clip, output="out", seed=1, overwrite=True, export=exports)
    hvx.extract([draw_frame(0), draw_frame(1)], output="out")
    assert Path("out/clip/replaced-1").is_dir()
    assert find_unexpected_modes(Path("out"), umask) == {}


def test_review_export_follows_umask(hvx_command, umask):
    hvx.extract(write_clip(Path("clip.mp4"), 2), output="out", export="review")
    assert find_unexpected_modes(Path("out"), umask) == {}
