"""The tracks table, fixed-size crops and the contact sheet."""

import csv

import numpy as np
import pytest
from media_files import (
    HEIGHT,
    WIDTH,
    decode_video,
    draw_numbered_images,
    make_scene_labels,
    write_video,
)
from PIL import Image
from skimage.measure import regionprops

from hvx.exports import write_export
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source


def test_tracks_csv_matches_regionprops_and_python_api(tmp_path):
    volumes = Volumes.from_labels(make_scene_labels(), 5, fps=10)
    volumes.shots = [5, 9]
    with write_export("tracks", volumes, tmp_path).open() as file:
        rows = [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
    assert rows == [row._asdict() for row in volumes.tracks()]
    regions = [
        (frame, region)
        for frame, labels in enumerate(make_scene_labels(), 5)
        for region in regionprops(labels)
    ]
    for row, (frame, region) in zip(volumes.tracks(), regions, strict=True):
        top, left, bottom, right = region.bbox
        assert row[:4] == (frame, frame / 10, frame >= 9, region.label)
        assert row[4:8] == (left, top, right - left, bottom - top)
        assert (row.centroid_y, row.centroid_x) == pytest.approx(np.add(region.centroid, 0.5), 0.01)
        assert (row.area, row.foot_y, row.truncated) == (region.area, bottom, row.id == 3)
        assert row.foot_x == (88 if row.id == 3 else 22.5 + frame - 5)
    assert [row.frame for row in volumes.select([1]).tracks(6, 8)] == [6, 7]


def test_occluded_flag_marks_the_person_behind():
    labels = np.zeros((1, 200, 300), int)
    labels[0, 40:120, 30:60], labels[0, 30:180, 50:100] = 1, 2
    labels[0, 20:180, 150:220], labels[0, 60:100, 160:190] = 3, 4
    labels[0, 20:100, 240:260] = 5
    volumes = Volumes.from_labels(labels)
    occluded = {row.id for row in volumes.tracks() if row.occluded}
    assert {1, 3} <= occluded and not {2, 5} & occluded
    assert [row.occluded for row in volumes.select([1]).tracks()] == [True]


def test_fixed_size_masked_crops_stack_and_contain_one_person(tmp_path):
    labels = make_scene_labels().repeat(4, 1).repeat(4, 2)[:4]
    images = np.array([(0, 0, 255), (255, 0, 0), (0, 0, 0), (0, 255, 0)], "B")[labels]
    video = open_source(write_video(tmp_path / "a.mkv", images, "ffv1", "bgr0"))
    options = {"crop_size": [96, 48], "crop_mask": True}
    directory = write_export("crops", Volumes.from_labels(labels), tmp_path, video, **options)
    batch = np.stack([decode_video(directory / f"{person}.mp4")[1] for person in (1, 3)])
    assert batch.shape == (2, 4, 96, 48, 3)
    assert ((batch > 128).mean((1, 2, 3)) > 0).tolist() == [[1, 0, 0], [0, 1, 0]]
    for clip, person, channel in zip(batch, (1, 3), (0, 1), strict=True):
        boxes = np.loadtxt(directory / f"{person}.csv", delimiter=",", skiprows=1)
        left, top, right, bottom = boxes[0, 1:]
        area = (clip[0, ..., channel] > 128).mean() * (right - left) * (bottom - top)
        assert area == pytest.approx((labels[0] == person).sum(), rel=0.08)


def test_contact_sheet_shows_each_person_at_several_times(tmp_path):
    labels = np.zeros((240, HEIGHT, WIDTH), int)
    labels[:20, 10:55, 10:40], labels[220:, 10:55, 50:80] = 4, 7
    images = np.zeros((*labels.shape, 3), "B")
    images[labels == 4], images[labels == 7] = (200, 0, 0), (0, 0, 200)
    images[230:][labels[230:] == 7] = (0, 120, 0)
    video = open_source(write_video(tmp_path / "a.mp4", images))
    sheet = np.asarray(
        Image.open(write_export("people", Volumes.from_labels(labels), tmp_path, video))
    )
    colors = (200, 0, 0), (0, 0, 200), (0, 120, 0)
    areas = np.array([(np.abs(sheet - np.array(rgb)).max(-1) < 30).sum() for rgb in colors])
    assert areas[0] > 40_000 and areas / areas[0] == pytest.approx([1, 0.5, 0.5], abs=0.03)


def test_contact_sheet_handles_many_narrow_masks(tmp_path):
    labels = np.zeros((1, HEIGHT, 400), int)
    labels[0, 0], labels[0, 1:, :120] = 1, np.arange(2, 122)
    video = open_source(write_video(tmp_path / "a.mp4", draw_numbered_images(1, 400)))
    sheet = Image.open(write_export("people", Volumes.from_labels(labels), tmp_path, video))
    assert 1 < sheet.width / sheet.height < 2
