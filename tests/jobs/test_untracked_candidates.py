"""A run warns if many candidate detections have no mask."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from fake_models import FakePipeline, command_fixture, write_clip  # noqa: F401

from hvx.results.records import Candidate


@pytest.mark.parametrize(
    ("counts", "preset", "expected", "expects_warning"),
    [
        (None, "balanced", None, False),
        ([], "balanced", (0, 0, 0), False),
        ([1, 1], "balanced", (2, 1, 2), False),
        ([1, 1, 9], "balanced", (3, 1, 2), True),
        ([4], "best", (1, 4, 2), True),
    ],
)
def test_summary_and_log_report_untracked_people(
    hvx_command, monkeypatch, capsys, counts, preset, expected, expects_warning
):
    stream = FakePipeline.stream_results
    boxes = [Candidate(t, 0, 0, 5, 9, 0.8) for t, n in enumerate(counts or ()) for _ in range(n)]

    def stream_with_candidates(*arguments, **keys):
        for chunk in stream(*arguments, **keys):
            yield replace(chunk, candidates=None if counts is None else boxes)

    monkeypatch.setattr(FakePipeline, "stream_results", stream_with_candidates)
    write_clip(Path("clip.mp4"), 8)
    assert hvx_command("input=clip.mp4", f"preset={preset}", "export=[]") is None
    actual = json.loads(Path("outputs/clip/summary.json").read_text())["left_out"]
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert (actual and (actual["frames"], actual["people"], actual["tracked"])) == expected
    assert bool(actual and actual["warning"]) == ("hvx.review" in last_line) == expects_warning
    assert ("preset=best" in last_line) == (expects_warning and preset != "best")
