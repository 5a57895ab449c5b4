"""`export=hide` from the command line."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from fake_models import FakePipeline, command_fixture, write_clip  # noqa: F401

import hvx
from hvx.results.evidence import FrameEvidence


def read_first_frame():
    with av.open("outputs/clip/hide.mp4") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb24")


def test_evidence_is_detected_once(hvx_command, monkeypatch, capsys):
    decoded_frame_counts = []

    def scan_evidence(self, read, volumes, start):
        decoded_frame_counts.append(sum(1 for _ in read(start)))
        faces = np.array([[54, 2, 62, 10, 0.99]])
        yield [FrameEvidence(n, faces, None) for n in range(start, volumes.stop)]

    monkeypatch.setattr(FakePipeline, "scan_evidence", scan_evidence)
    write_clip(Path("clip.mp4"), 8)
    assert hvx_command("input=clip.mp4", "export=[]") is None
    assert hvx_command("input=outputs/clip", "export=hide", "hide=fill", "keep=1") is None
    assert "detecting faces and people" in capsys.readouterr().err
    red, green, corner = read_first_frame()[[12, 36, 4], [4, 36, 58]].tolist()
    assert red[0] > 230 and [*green, *corner] == pytest.approx([130] * 6, abs=8)

    Path("drop.json").write_text('[{"drop": 2}]')
    assert hvx_command("input=outputs/clip", "prompts=drop.json") is None
    assert hvx.load("outputs/clip").ids == [1]
    assert read_first_frame()[[12, 36], [4, 36], 0].tolist() == pytest.approx([250, 130], abs=12)
    assert decoded_frame_counts == [8]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["export=hide", "hide=smudge"], "use blur, pixelate or fill"),
        (["export=hide", "keep=ann"], "not a list of ids"),
        (["export=hide", "keep=1,9"], "person_id=9 does not exist"),
        (["keep=1"], "add export=hide"),
        (["held_objects=false"], "add export=hide"),
        (["export=hide", "hide_region=face"], "body or head"),
        (["export=hide", "hide_boxes=[[9,9,5,20]]"], "x0 < x1"),
        (["export=hide", "hide_boxes=[[0.1,0.1,0.5,0.5]]"], "not a box in pixels"),
        (["export=hide", "hide_boxes=[[70,0,90,20]]"], "64×48 frame"),
        (["export=crops", "crop_size=225"], "even, from 16 to 4096"),
    ],
)
def test_invalid_options_are_rejected(hvx_command, overrides, message):
    write_clip(Path("clip.mp4"), 2)
    assert message in hvx_command("input=clip.mp4", *overrides)
    assert not Path("outputs/clip/hide.mp4").exists()


def apply_entries(hvx_command, *entries, extra=()):
    Path("entries.json").write_text(json.dumps(entries))
    return hvx_command("input=outputs/clip", "prompts=entries.json", *extra)


def list_visible_colors():
    """Return the colors of the people whom hide.mp4 shows, on its first and on its sixth frame."""
    with av.open("outputs/clip/hide.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return [
        "".join(
            name for name, plane in zip("rg", image.T, strict=False) if (plane > 200).sum() > 30
        )
        for image in (frames[0], frames[5])
    ]


@pytest.mark.parametrize(
    ("keep", "entry", "expected"),
    [
        ("[1,2]", {"drop": 2}, ["r", "r"]),
        ("1", {"merge": [1, 2]}, ["", ""]),
        ("[1,2]", {"merge": [2, 1]}, ["rg", "rg"]),
        ("[1,2]", {"split": 1, "frame": 4, "new_id": 7}, ["rg", "g"]),
    ],
)
def test_keep_follows_people_through_a_correction(hvx_command, keep, entry, expected):
    write_clip(Path("clip.mp4"), 8)
    assert hvx_command("input=clip.mp4", "export=hide", "hide=fill", f"keep={keep}") is None
    assert apply_entries(hvx_command, entry) is None
    assert list_visible_colors() == expected


def test_keep_does_not_follow_a_reused_id(hvx_command):
    write_clip(Path("clip.mp4"), 8)
    assert hvx_command("input=clip.mp4", "export=[]") is None
    assert apply_entries(hvx_command, {"split": 1, "frame": 4, "new_id": 3}) is None
    assert hvx_command("input=outputs/clip", "export=hide", "hide=fill", "keep=[1,3]") is None
    assert hvx_command("input=outputs/clip", "revision=0") is None
    assert list_visible_colors() == ["r", "r"]
    assert apply_entries(hvx_command, {"split": 2, "frame": 4, "new_id": 3}) is None
    assert list_visible_colors() == ["r", "r"]


def test_outdated_video_is_renamed_if_it_cannot_be_written_again(hvx_command):
    write_clip(Path("clip.mp4"), 8)
    assert hvx_command("input=clip.mp4", "export=hide", "keep=[1,2]") is None
    content = Path("outputs/clip/hide.mp4").read_bytes()
    Path("clip.mp4").rename("moved.mp4")
    assert "hide is stale" in apply_entries(hvx_command, {"drop": 2})
    assert not Path("outputs/clip/hide.mp4").exists()
    assert Path("outputs/clip/hide.outdated.mp4").read_bytes() == content
    assert hvx_command("input=outputs/clip", "source=moved.mp4") is None
    assert sorted(path.name for path in Path("outputs/clip").glob("hide*")) == [
        "hide.mp4",
        "hide_check.jpg",
    ]


def test_hide_boxes_cover_a_kept_person(hvx_command):
    write_clip(Path("clip.mp4"), 8)
    keys = "export=hide", "hide=fill", "keep=[1,2]", "hide_boxes=[0,0,64,22]"
    assert hvx_command("input=clip.mp4", *keys) is None
    assert list_visible_colors() == ["g", "g"]
