"""Round-trip each annotation format through its reference reader."""

import json
import sys
from fractions import Fraction
from xml.etree import ElementTree

import av
import numpy as np
import pytest
import trackeval
import trimesh
from datumaro.plugins.data_formats.cvat.base import CvatBase
from media_files import (
    HEIGHT,
    WIDTH,
    add_container_crop,
    draw_numbered_images,
    make_scene_labels,
    write_video,
)
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy.ndimage import gaussian_filter

from hvx.errors import HvxError
from hvx.exports import write_export
from hvx.exports.annotations.polygon import fit_polygon
from hvx.io.exports.corpus import write_corpus
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

# pycocotools decodes through an array protocol that numpy 2 warns about.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def compose_labels(frame_count, masks, shape=(HEIGHT, WIDTH)):
    """Return label images from (frame, id, mask) tuples, which must not overlap."""
    labels = np.zeros((frame_count, *shape), int)
    for frame, person, mask in masks:
        assert not labels[frame][mask > 0].any()
        labels[frame][mask > 0] = person
    return labels


def read_davis(path, frame_count):
    labels = np.zeros((frame_count, HEIGHT, WIDTH), int)
    for file in path.iterdir():
        labels[int(file.stem)] = Image.open(file)
    return labels


def read_mot_challenge(dataset_class, path, frame_count):
    dataset = dataset_class(
        {
            "SEQ_INFO": {path.stem: frame_count},
            "GT_LOC_FORMAT": str(path),
            "TRACKERS_FOLDER": str(path.parent),
            "TRACKERS_TO_EVAL": [""],
            "TRACKER_SUB_FOLDER": "",
            "SKIP_SPLIT_FOL": True,
            "PRINT_CONFIG": False,
        }
    )
    return dataset._load_raw_file("", path.stem, is_gt=False)


def read_mots(path, frame_count):
    data = read_mot_challenge(trackeval.datasets.MOTSChallenge, path, frame_count)
    assert set(np.concatenate(data["tracker_classes"])) <= {2}
    return compose_labels(
        frame_count,
        (
            (frame, track - 2000, coco_mask.decode(mask))
            for frame in range(frame_count)
            for track, mask in zip(
                data["tracker_ids"][frame], data["tracker_dets"][frame], strict=True
            )
        ),
    )


def read_coco(path, frame_count, video=1):
    coco = COCO(path)
    masks = []
    for entry in coco.anns.values():
        assert entry["bbox"] == coco_mask.toBbox(coco.annToRLE(entry)).tolist()
        assert entry["area"] == coco_mask.area(coco.annToRLE(entry))
        if (image := coco.imgs[entry["image_id"]])["video_id"] == video:
            assert image["file_name"].endswith(f"{image['frame_id']:05d}.jpg")
            masks.append((image["frame_id"], entry["person_id"], coco.annToMask(entry)))
    return compose_labels(frame_count, masks)


def read_ytvis(path, frame_count, video=1):
    (truth := path.parent / f"{video}" / "youtube_vis_all").mkdir(parents=True)
    (truth / path.name).write_bytes(path.read_bytes())
    config = {"GT_FOLDER": f"{truth.parent}/", "SPLIT_TO_EVAL": "all", "TRACKERS_TO_EVAL": []}
    dataset = trackeval.datasets.YouTubeVIS(config | {"PRINT_CONFIG": False})
    data = dataset._load_raw_file(None, dataset.seq_list[video - 1], is_gt=True)
    people = {entry["id"]: entry["person_id"] for entry in dataset.gt_data["annotations"]}
    start = dataset.gt_data["videos"][video - 1]["start_frame"]
    assert start + data["num_timesteps"] == frame_count
    return compose_labels(
        frame_count,
        (
            (start + frame, people[track], coco_mask.decode(mask))
            for frame in range(frame_count - start)
            for track, mask in zip(data["gt_ids"][frame], data["gt_dets"][frame], strict=True)
        ),
    )


def read_cvat_shapes(path):
    # Datumaro requires each image file to exist, although it does not open them.
    (path.parent / "images").mkdir()
    for image in ElementTree.parse(path).iter("image"):
        (path.parent / "images" / image.get("name")).touch()
    items = CvatBase(str(path))
    return [(item.attributes["frame"], shape) for item in items for shape in item.annotations]


def read_cvat_masks(path, frame_count):
    return compose_labels(
        frame_count,
        ((frame, shape.attributes["id"], shape.image) for frame, shape in read_cvat_shapes(path)),
    )


READERS = {
    "davis": read_davis,
    "mots": read_mots,
    "coco": read_coco,
    "ytvis": read_ytvis,
    "cvat_masks": read_cvat_masks,
}


def make_crowd_labels(count=300):
    labels = np.zeros((2, HEIGHT * WIDTH), int)
    labels[:, : 4 * count] = np.arange(1, count + 1).repeat(4)
    return labels.reshape(2, HEIGHT, WIDTH)


CASES = {
    "people": make_scene_labels(),
    "empty": 0 * make_scene_labels(),
    "crowd": make_crowd_labels(),
    "full frame": np.ones((1, HEIGHT, WIDTH), int),
    "noise": np.random.default_rng(0).integers(0, 3, (2, HEIGHT, WIDTH)),
}


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", READERS)
def test_masks_round_trip_exactly(tmp_path, name, case, start):
    volumes = Volumes.from_labels(CASES[case], start)
    labels = READERS[name](write_export(name, volumes, tmp_path), volumes.stop)
    assert not labels[:start].any()
    assert (labels[start:] == CASES[case]).all()


@pytest.mark.parametrize("name", READERS)
def test_export_contains_only_selected_people(tmp_path, name):
    path = write_export(name, Volumes.from_labels(make_scene_labels()).select([3]), tmp_path)
    assert (READERS[name](path, 12) == 3 * (make_scene_labels() == 3)).all()


def test_davis_is_indexed_until_an_id_equals_the_void_label(tmp_path):
    for count, mode in ((254, "P"), (255, "I;16")):
        labels = make_crowd_labels(count)
        labels[1] = 0
        path = write_export("davis", Volumes.from_labels(labels, 3), tmp_path / mode[0])
        assert sorted(file.name for file in path.iterdir()) == ["00003.png", "00004.png"]
        assert {Image.open(file).mode for file in path.iterdir()} == {mode}
    palette = Image.open(tmp_path / "P/davis/00003.png").getpalette()
    assert palette[:15] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]
    assert palette[-3:] == [224, 224, 192]


@pytest.mark.parametrize(("name", "person"), [("mots", 1000), ("davis", 65536)])
def test_id_above_the_format_limit_raises(tmp_path, name, person):
    with pytest.raises(HvxError, match=f"not {person}"):
        write_export(name, Volumes.from_labels(np.full((1, 2, 2), person)), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("start", [0, 7])
def test_mot_frames_and_boxes_are_one_based(tmp_path, start):
    path = write_export("mot", Volumes.from_labels(make_scene_labels(), start), tmp_path)
    data = read_mot_challenge(trackeval.datasets.MotChallenge2DBox, path, start + 12)
    for frame, labels in enumerate(make_scene_labels(), start):
        people = np.unique(labels)[1:]
        assert data["tracker_ids"][frame].tolist() == people.tolist()
        for person, box in zip(people, data["tracker_dets"][frame], strict=True):
            y, x = np.nonzero(labels == person)
            assert box.tolist() == [x.min() + 1, y.min() + 1, np.ptp(x) + 1, np.ptp(y) + 1]


@pytest.mark.parametrize("name", ["coco", "ytvis"])
def test_corpus_ids_are_unique(tmp_path, name):
    clips = {
        "a": make_scene_labels(),
        "é": 0 * make_scene_labels(),
        "c": make_scene_labels()[:, ::-1],
    }
    results = ((key, Volumes.from_labels(labels, 2)) for key, labels in clips.items())
    write_corpus(name, results, path := tmp_path / "all.json")
    data = json.loads(path.read_text())
    for table in ("videos", "annotations", "images"):
        ids = [row["id"] for row in data.get(table, [])]
        assert len(ids) == len(set(ids))
    assert len({entry.get("track_id", entry["id"]) for entry in data["annotations"]}) == 4
    assert json.dumps("é/frames/00002.jpg") in path.read_text()
    for video, labels in enumerate(clips.values(), 1):
        assert (READERS[name](path, 14, video)[2:] == labels).all()


def test_nested_corpus_has_distinct_videos_and_valid_frame_paths(tmp_path):
    video = open_source(write_video(tmp_path / "a.mp4", draw_numbered_images(6)))
    volumes, names = (
        Volumes.from_labels(make_scene_labels()[:3], 2),
        ["day/a", "day/b", "day-a", "x/day/a"],
    )
    for name in names:
        write_export("frames", volumes, tmp_path / name, video)
    write_corpus("ytvis", ((name, volumes) for name in names), path := tmp_path / "all.json")
    for number, video in enumerate(json.loads(path.read_text())["videos"]):
        files = [(tmp_path / file).resolve(strict=True) for file in video["file_names"]]
        assert files == sorted((tmp_path / names[number] / "frames").iterdir())
    (truth := tmp_path / "gt" / "youtube_vis_all").mkdir(parents=True)
    path.rename(truth / path.name)
    config = {"GT_FOLDER": f"{truth.parent}/", "SPLIT_TO_EVAL": "all", "TRACKERS_TO_EVAL": []}
    assert len(trackeval.datasets.YouTubeVIS(config).seq_name_to_seq_id) == 4


@pytest.mark.parametrize("name", ["coco.json", "a/coco_train.json"])
def test_coco_train_loads_in_detr_and_torchvision(tmp_path, name):
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
    from transformers import DetrImageProcessor

    video = open_source(write_video(tmp_path / "a.mp4", draw_numbered_images(2)))
    volumes = Volumes.from_labels(make_scene_labels()[:2])
    write_export("frames", volumes, tmp_path / "a", video)
    write_corpus("coco", [("a", volumes)], tmp_path / "coco.json")
    write_export("coco_train", volumes, tmp_path / "a")
    dataset = CocoDetection((tmp_path / name).parent, tmp_path / name)
    image, annotations = dataset[1]
    processor = DetrImageProcessor(do_resize=False, do_pad=False)
    target = {"image_id": 2, "annotations": annotations}
    [detr] = processor(image, annotations=target, return_segmentation_masks=True)["labels"]
    _, vision = wrap_dataset_for_transforms_v2(dataset, target_keys=["masks"])[1]
    for masks in (detr["masks"], vision["masks"]):
        assert np.array_equal(masks, [make_scene_labels()[1] == 1, make_scene_labels()[1] == 3])


@pytest.mark.parametrize(
    ("pixel_aspect", "degrees", "mirrored", "crop"),
    [(2, 0, False, 0), (1, 90, False, 0), (2, 270, False, 8), (1, 0, True, 0), (1, 90, True, 8)],
)
def test_cvat_masks_match_cvat_display_geometry(tmp_path, pixel_aspect, degrees, mirrored, crop):
    def set_display_transform(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        stream.set_display_rotation(degrees, hflip=mirrored)

    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    image[10:30, 20:36] = 255
    source = write_video(tmp_path / "a.mov", [image], setup=set_display_transform)
    add_container_crop(source, crop, 0, 2 * crop, 0)
    [frame] = open_source(source).read()
    volumes = Volumes.from_labels(5 * (frame.pixels[:1] > 127))
    volumes.source = str(source)
    with av.open(source) as container:
        stored = next(container.decode(video=0))
        expected = np.rot90(stored.to_ndarray(format="gray") > 127, stored.rotation // 90)
    [(_, mask)] = read_cvat_shapes(write_export("cvat_masks", volumes, tmp_path / "masks"))
    assert mask.attributes["id"] == 5 and compute_iou(mask.image > 0, expected) > 0.99
    [(_, polygon)] = read_cvat_shapes(write_export("cvat", volumes, tmp_path / "tracks"))
    (polygon_rle,) = coco_mask.frPyObjects([list(polygon.points)], *expected.shape)
    assert compute_iou(coco_mask.decode(polygon_rle) > 0, expected) > 0.95


def test_cvat_indexes_images_in_lexicographic_order(tmp_path):
    (source := tmp_path / "in").mkdir()
    for number in (1, 2, 10):
        Image.new("RGB", (WIDTH, HEIGHT)).save(source / f"{number}.png")
    volumes = Volumes.from_labels(
        np.array([1, 2, 10])[:, None, None] * (make_scene_labels()[:3] == 3)
    )
    volumes.source = str(source)
    shapes = read_cvat_shapes(write_export("cvat", volumes, tmp_path))
    visible = {
        frame: shape.attributes["id"] for frame, shape in shapes if not shape.attributes["outside"]
    }
    assert visible == {0: 1, 1: 10, 2: 2}
    images = ElementTree.parse(write_export("cvat_masks", volumes, tmp_path)).iter("image")
    actual = [
        (entry.get("id"), entry.get("name"), entry.findtext(".//attribute")) for entry in images
    ]
    assert actual == [("0", "1.png", "1"), ("1", "10.png", "10"), ("2", "2.png", "2")]


def test_source_image_filenames_are_preserved(tmp_path):
    (source := tmp_path / "a <&> b").mkdir()
    names = ["R&D 'é' 9.png", "R&D 'é' 10.png"]
    for name in names:
        Image.new("RGB", (WIDTH, HEIGHT)).save(source / name)
    volumes = Volumes.from_labels(make_scene_labels()[:2])
    volumes.source = str(source)
    coco = COCO(write_export("coco", volumes, tmp_path))
    assert [image["file_name"] for image in coco.imgs.values()] == names
    xml = ElementTree.parse(write_export("cvat_masks", volumes, tmp_path))
    assert [image.get("name") for image in xml.iter("image")] == sorted(names)
    assert xml.findtext("meta/task/name") == source.name


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse these names")
def test_names_with_control_characters_give_well_formed_files(tmp_path):
    (source := tmp_path / "in\x1b\uffff").mkdir()
    names = ["a\x01.png", "a\x02.png", "b\t\n.png", "c\udce9.png", "d\ufffe.png"]
    for name in names:
        Image.new("RGB", (WIDTH, HEIGHT)).save(source / name)
    volumes = Volumes.from_labels(make_scene_labels()[: len(names)])
    volumes.source = str(source)
    for export_name in ("cvat", "cvat_masks"):
        xml = ElementTree.parse(write_export(export_name, volumes, tmp_path))
        assert xml.findtext("meta/task/name") == "in%1B%EF%BF%BF"
    expected = ["a%01.png", "a%02.png", "b\t\n.png", "c%E9.png", "d%EF%BF%BE.png"]
    assert [image.get("name") for image in xml.iter("image")] == expected
    coco = json.loads(write_export("coco", volumes, tmp_path).read_bytes())
    assert [image["file_name"] for image in coco["images"]] == names
    [video] = json.loads(write_export("ytvis", volumes, tmp_path).read_bytes())["videos"]
    assert video["file_names"] == [f"frames/{name}" for name in names]


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("start", [0, 7])
def test_cvat_tracks_are_compact_accurate_and_terminated(tmp_path, start):
    labels = make_scene_labels().repeat(4, 1).repeat(4, 2)
    shapes = read_cvat_shapes(write_export("cvat", Volumes.from_labels(labels, start), tmp_path))
    visible, terminated = set(), set()
    for frame, shape in shapes:
        person = shape.attributes["track_id"]
        assert shape.attributes["id"] == person
        (terminated if shape.attributes["outside"] else visible).add((frame - start, person))
        if not shape.attributes["outside"]:
            (polygon_rle,) = coco_mask.frPyObjects([list(shape.points)], *labels.shape[1:])
            assert (
                compute_iou(coco_mask.decode(polygon_rle) > 0, labels[frame - start] == person)
                >= 0.95
            )
            assert len(shape.points) / 2 <= 60
    assert visible == {
        (frame, id_) for frame in range(12) for id_ in (1, 3) if id_ in labels[frame]
    }
    assert terminated == {(4, 3), (10, 1), (10, 3)}


def test_cvat_tracks_terminate_at_the_end_of_a_partial_range(tmp_path):
    volumes = Volumes.from_labels(make_scene_labels()[:3])
    volumes.source = str(write_video(tmp_path / "a.mp4", draw_numbered_images(5)))
    shapes = read_cvat_shapes(write_export("cvat", volumes, tmp_path))
    assert [frame for frame, shape in shapes if shape.attributes["outside"]] == [3, 3]


@pytest.mark.parametrize("seed", range(40))
def test_polygon_of_random_mask_reaches_min_iou(seed):
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=rng.integers(1, 70, 2)), rng.uniform(0, 6))
    mask = field >= np.quantile(field, rng.uniform(0.2, 1))
    vertices = fit_polygon(mask)
    (polygon_rle,) = coco_mask.frPyObjects([vertices.ravel().tolist()], *mask.shape)
    assert compute_iou(coco_mask.decode(polygon_rle) > 0, mask) >= 0.95


def read_meshes(path):
    scene = trimesh.load_scene(path)
    return {int(mesh.metadata["name"].removeprefix("person_")): mesh for mesh in scene.dump()}


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize("scale", [1, 5])
def test_volume_mesh_is_watertight_and_matches_the_voxels(tmp_path, start, scale):
    labels = make_scene_labels().repeat(scale, 1).repeat(scale, 2)
    actual = read_meshes(write_export("volume", Volumes.from_labels(labels, start), tmp_path))
    assert sorted(actual) == [1, 3]
    height = HEIGHT * scale
    for person, mesh in actual.items():
        mesh.apply_scale([height, height, 25])
        t, y, x = np.nonzero(labels == person)
        voxels = np.column_stack([x + 0.5, height - y - 0.5, t + start])
        assert mesh.is_watertight
        assert mesh.volume == pytest.approx(len(voxels), rel=0.06)
        assert mesh.center_mass == pytest.approx(voxels.mean(0), abs=0.3 * scale)
        assert mesh.bounds[:, 2] == pytest.approx([start - 0.5, start + 11.5], abs=0.01)


def test_volume_export_handles_empty_tiny_and_long_tracks(tmp_path):
    assert not read_meshes(
        write_export("volume", Volumes.from_labels(0 * make_scene_labels()), tmp_path)
    )
    assert (
        len(read_meshes(write_export("volume", Volumes.from_labels(make_crowd_labels()), tmp_path)))
        == 300
    )
    (long_mesh,) = read_meshes(
        write_export("volume", Volumes.from_labels(np.ones((1500, 4, 4))), tmp_path)
    ).values()
    assert long_mesh.bounds[1, 2] == pytest.approx(60, abs=0.1)
    assert len(np.unique(long_mesh.vertices[:, 2])) < 610
