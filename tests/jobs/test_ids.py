"""A new result's ids have no gaps, and a stored result's never change."""

from pathlib import Path

import numpy as np
import pytest
from fake_models import FakePipeline, command_fixture, write_clip  # noqa: F401

import hvx
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import Store

# Track 2 is withdrawn, 4 has only unassigned masks, and 6 is re-identified as 3.
IDENTITIES_BY_FRAME = [{1: 1, 2: 2, 3: 3, 4: 4, -4: 0}, {2: 0, 5: 7, 6: 3, 7: 9}]
TRACKS_BY_FRAME = [(1, 2, 3, -4), (5, 6, 7)]


@pytest.fixture(autouse=True)
def pipeline_with_id_gaps(monkeypatch, hvx_command):
    def stream_results(self, read, first, checkpoint, **_):
        list(read(first))
        for frame in range(1 if checkpoint else 0, 2):
            scores = np.ones((1, 1), np.uint8)
            patches = [
                Patch(track, frame, abs(track), 0, scores, 1, True)
                for track in TRACKS_BY_FRAME[frame]
            ]
            yield ChunkResult(frame + 1, patches, IDENTITIES_BY_FRAME[frame], [], {}, b"next")

    monkeypatch.setattr(FakePipeline, "stream_results", stream_results)
    write_clip(Path("clip.mp4"), 2)


def get_ids_by_track(volumes):
    return volumes.labels().amax(0)[0, 1:8].tolist()


@pytest.mark.parametrize("output", [None, "out"])
def test_ids_are_consecutive_from_one(output):
    volumes = hvx.extract("clip.mp4", output=output)
    assert (volumes.ids, get_ids_by_track(volumes)) == ([1, 2, 3, 4], [1, 0, 2, 0, 3, 2, 4])
    assert [patch.track for patch in volumes.store.get_unassigned_patches(0, 0)] == [-4, 2]
    assert volumes.store.get_next_person_id() == 5


def test_external_ids_are_kept_and_new_ids_follow_them():
    Path("boxes.txt").write_text("1,3,1,1,9,9\n1,1,20,1,9,9\n")
    assert get_ids_by_track(hvx.extract("clip.mp4", detections="boxes.txt")) == [
        1,
        0,
        3,
        0,
        4,
        3,
        5,
    ]


def test_interrupted_finish_compacts_ids_once(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "mark_finished", raise_interrupt)
        hvx.extract("clip.mp4", output="out")
    assert hvx.load("out/clip", partial=True).ids == [1, 3, 7, 9]
    monkeypatch.setattr(FakePipeline, "stream_results", lambda *_, **__: iter(()))
    assert get_ids_by_track(hvx.extract("clip.mp4", output="out")) == [1, 0, 2, 0, 3, 2, 4]


def test_corrections_use_final_ids_and_keep_gaps():
    assert hvx.extract("clip.mp4", output="out", prompts=[{"drop": 2}]).ids == [1, 3, 4]
    assert get_ids_by_track(hvx.extract("clip.mp4", output="out")) == [1, 0, 0, 0, 3, 0, 4]


def test_stored_result_keeps_id_gaps(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Store, "compact_person_ids", lambda *_: None)
        hvx.extract("clip.mp4", output="out")
    for source in ("clip.mp4", "out/clip"):
        assert hvx.extract(source, output="out", export="mot").ids == [1, 3, 7, 9]
