"""The `frames` export: the images that annotation files refer to."""

import json
from fractions import Fraction

import numpy as np
from media_files import (
    HEIGHT,
    WIDTH,
    compute_mean_error,
    draw_numbered_image,
    draw_numbered_images,
    read_frame_number,
    write_video,
)
from PIL import Image

from hvx.exports import write_export
from hvx.io.exports.corpus import write_corpus
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source


def export_frames(source, directory, start, stop):
    video = open_source(source)
    volumes = Volumes.from_labels(np.ones((stop - start, video.height, video.width)), start)
    volumes.source = str(source)
    write_export("frames", volumes, directory, video)
    return volumes


def test_corpus_images_exist_at_display_size(tmp_path):
    def set_anamorphic_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    source = write_video(tmp_path / "a.mp4", draw_numbered_images(8), setup=set_anamorphic_aspect)
    name = "day 2/é 100%"
    write_corpus(
        "coco", [(name, export_frames(source, tmp_path / name, 3, 6))], tmp_path / "coco.json"
    )
    entries = json.loads((tmp_path / "coco.json").read_text())["images"]
    assert [entry["frame_id"] for entry in entries] == [3, 4, 5]
    for entry in entries:
        image = Image.open(tmp_path / entry["file_name"])
        assert image.size == (entry["width"], entry["height"]) == (2 * WIDTH, HEIGHT)
        assert read_frame_number(np.asarray(image)) == entry["frame_id"]
        assert compute_mean_error(image, draw_numbered_image(entry["frame_id"], 2 * WIDTH)) < 5


def test_image_directory_keeps_filenames_and_formats(tmp_path):
    (source := tmp_path / "in").mkdir()
    for number, name in enumerate(["take 9.png", "take 10.PNG"]):
        Image.fromarray(draw_numbered_image(number)).save(source / name)
    export_frames(source, tmp_path, 1, 2)
    [file] = (tmp_path / "frames").iterdir()
    assert file.name == "take 10.PNG"
    assert np.array_equal(Image.open(file), draw_numbered_image(1))
