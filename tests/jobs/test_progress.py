"""Progress is reported on a timer, while a stage is blocked."""

import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from fake_models import FakePipeline, command_fixture, write_clip  # noqa: F401

from hvx.exports.annotations import mot
from hvx.jobs import progress


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for name in ("_LOG_DELAY", "_LOG_INTERVAL", "_HEARTBEAT_DELAY", "_REFRESH"):
        monkeypatch.setattr(progress, f"{name}_SECONDS", 0.01)


def wait_for_stderr(capsys, text, count=3, timeout=30):
    output, deadline = "", time.monotonic() + timeout
    while output.count(text) < count:
        assert time.monotonic() < deadline, f"expected {count} × {text!r} in {output!r}"
        time.sleep(0.01)
        output += capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "attribute", "expected"),
    [
        (FakePipeline, "__init__", "clip: 0/4 frames"),
        (FakePipeline, "stream_results", "clip: 0/4 frames"),
        (mot, "write_mot", "running, 00:"),
    ],
    ids=["model_loading", "first_chunk", "export"],
)
def test_log_shows_progress_during_blocked_stage(
    hvx_command, monkeypatch, capsys, owner, attribute, expected
):
    original = getattr(owner, attribute)

    def wait_then_call(*arguments, **keys):
        wait_for_stderr(capsys, expected)
        return original(*arguments, **keys)

    monkeypatch.setattr(owner, attribute, wait_then_call)
    assert hvx_command(f"input={write_clip(Path('clip.mp4'), 4)}", "export=mot") is None


def test_terminal_bar_is_redrawn_between_chunks(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with closing(progress.Progress("clip", 0, 20, show=True)) as bar:
        bar.add_frames(8)
        wait_for_stderr(capsys, "| 8/20 frames")
