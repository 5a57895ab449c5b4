"""Input search, and reopening a source with the read options that its result stores."""

import json
import logging
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from fake_models import command_fixture, draw_frame, write_clip  # noqa: F401
from media_files import add_container_crop, draw_numbered_images, write_tracks, write_video
from PIL import Image

import hvx
import hvx.status
from hvx.jobs.inputs import find_videos
from hvx.video import display, video_file

pytestmark = pytest.mark.usefixtures("hvx_command")


def save_images(directory, names):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        Image.fromarray(draw_frame(number)).save(Path(directory, name))


def save_animation(path):
    first, *rest = (Image.fromarray(draw_frame(number)) for number in range(8))
    first.save(path, save_all=True, append_images=rest, duration=40)


def list_result_names(pattern):
    return [
        Path(video.result_directory).relative_to("o").as_posix()
        for video in find_videos(pattern, Path("o"))
    ]


def test_camera_directory_yields_videos_and_skips_photos(hvx_command, capsys):
    save_images("card", ["IMG_1.JPG", "IMG_2.JPG", "IMG_3.JPG"])
    for name in ("MVI_4.MP4", "MVI_5.MP4"):
        write_clip(Path("card", name), 3)
    write_clip(Path("b.ts"), 3).rename("card/b.m2t")
    Path("card/index.xml").touch()
    assert hvx_command("input=card", "export=[]") is None
    assert [len(hvx.load(f"outputs/{name}")) for name in ("MVI_4", "MVI_5", "b")] == [3, 3, 3]
    stderr = capsys.readouterr().err
    assert all(text in stderr for text in ("skipped 3", "IMG_2.JPG", "index.xml"))


def test_image_directory_is_a_video_unless_it_contains_one():
    save_images("v", ["1.jpg", "2.jpg"])
    save_images("v/masks", ["1.png", "2.png"])
    assert list_result_names("v") == ["v"]
    write_clip(Path("v/day/a.mp4"), 1)
    assert list_result_names("v") == ["day/a", "masks"]
    assert list_result_names("v/*.jpg") == ["v"]
    with pytest.raises(hvx.HvxError, match="no videos"):
        list_result_names("v/1*.jpg")


def test_animated_images_are_separate_videos():
    Path("v").mkdir()
    for name in ("1.webp", "2.png"):
        save_animation(Path("v", name))
    assert list_result_names("v") == list_result_names("v/*") == ["1", "2"]


def test_skipped_paths_are_counted_in_the_log(caplog):
    caplog.set_level(logging.INFO, "hvx")
    write_clip(Path("v/a.mp4"), 1)
    for name in [*(f"{n:02}.cr3" for n in range(30)), ".b.mp4", "old/volumes.sqlite"]:
        Path("v", name).parent.mkdir(exist_ok=True)
        Path("v", name).touch()
    assert list_result_names("v") == ["a"]
    for text in ("skipped 30", "19.cr3, 10 more (.cr3)", ".b.mp4", str(Path("v/old"))):
        assert text in caplog.text


def read_timestamps(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def test_result_keeps_its_fps(hvx_command):
    save_images("shot", [f"{n}.png" for n in range(9)])
    assert hvx_command("input=shot", "fps=30", "start=0.1", "export=[]") is None
    volumes = hvx.load("outputs/shot")
    assert (volumes.fps, volumes.start, volumes.times()[0]) == (30, 3, 0.1)
    assert hvx_command("input=outputs/shot") is None
    Path("drop.json").write_text('[{"drop": 1}]')
    assert hvx_command("input=outputs/shot", "prompts=drop.json", "fps=30") is None
    assert read_timestamps("outputs/shot/overlay.mp4") == pytest.approx(np.arange(6) / 30)
    assert "fixed" in hvx_command("input=outputs/shot", "fps=24")
    assert "fps=30, not 31" in hvx_command("input=shot", "fps=31", "start=0.09")
    assert "not a rate" in hvx_command("input=shot", "fps=0")
    assert hvx.extract("shot", fps=24).fps == 24


@pytest.mark.parametrize("export", ["coco", "ytvis", "cvat", "cvat_masks"])
def test_annotations_reject_changed_image_directory(hvx_command, export):
    save_images("shot", [f"{n}.png" for n in range(11, 19)])
    assert hvx_command("input=shot", "export=[]") is None
    save_images("shot", ["01.png"])
    assert "not the source video" in hvx_command("input=outputs/shot", f"export={export}")
    if export in ("coco", "ytvis"):
        assert "not the source video" in hvx_command(f"export={export}", main=hvx.status.main)
        shutil.rmtree("shot")
        assert hvx_command("input=outputs/shot", f"export={export}") is None
        text = json.dumps(json.loads(Path(f"outputs/shot/{export}.json").read_text()))
        assert "11.png" in text and "18.png" in text and ".jpg" not in text


@pytest.mark.parametrize("kind", ["crop", "track", "animation"])
def test_old_result_keeps_its_original_read_options(hvx_command, monkeypatch, kind):
    name = "a.webp" if kind == "animation" else "a.mov"
    if kind == "crop":
        add_container_crop(write_video(Path(name), draw_numbered_images(3)), 8, 8, 8, 8)
    elif kind == "track":
        write_tracks(name, (3, 5), 1)
    else:
        save_animation(name)
    with monkeypatch.context() as patch:
        patch.setattr(display, "read_container_crop", lambda stream: [0] * 4)
        patch.setattr(video_file, "select_video_track", lambda tracks, path: tracks[0])
        patch.setattr("hvx.video.loading.count_pages", lambda path: 1)
        assert hvx_command(f"input={name}", "export=frames") is None
    before = {file.name: file.read_bytes() for file in Path("outputs/a/frames").iterdir()}
    shutil.rmtree("outputs/a/frames")
    assert "ignored" in hvx_command(f"input={name}")
    assert hvx_command("input=outputs/a", "export=frames") is None
    assert before == {file.name: file.read_bytes() for file in Path("outputs/a/frames").iterdir()}

    assert hvx_command(f"input={name}", "output=new", "export=[]") is None
    assert hvx_command("input=new/a", "export=frames") is None
    files = list(Path("new/a/frames").iterdir())
    expected = {"crop": (3, (80, 48)), "track": (5, (96, 64)), "animation": (8, (64, 48))}[kind]
    assert (len(files), Image.open(files[0]).size) == expected


def test_detections_are_validated_against_the_video(hvx_command):
    write_clip(Path("a.mp4"), 3)
    for row, cause in [("1,1,70,5,9,9", "outside the 64×48"), ("4,1,5,5,9,9", "past the last")]:
        Path("boxes.txt").write_text(row)
        assert cause in hvx_command("input=a.mp4", "detections=boxes.txt")
