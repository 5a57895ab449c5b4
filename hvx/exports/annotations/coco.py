"""COCO instance segmentation: one image per frame, and one annotation per mask."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from hvx.exports.annotations.coco_rle import encode_coco_rle
from hvx.exports.annotations.source_info import create_frame_namer, get_video_name
from hvx.exports.annotations.spool import Spool, write_json
from hvx.results.volumes import Instance, Volumes

# Some readers require all three keys.
HEADER = {
    "info": {"description": "People, model-labelled by hvx"},
    "licenses": [],
    "categories": [{"id": 1, "name": "person", "supercategory": "person"}],
}


def write_coco(volumes: Volumes, directory: Path, video: object) -> None:
    write_dataset([(get_video_name(volumes), volumes)], directory / "coco.json", "{file}", True)


def write_coco_train(volumes: Volumes, directory: Path, video: object) -> None:
    path = directory / "coco_train.json"
    write_dataset([(get_video_name(volumes), volumes)], path, "frames/{file}")


def write_dataset(
    results: Iterable[tuple[str, Volumes]], path: Path, template: str, compress: bool = False
) -> None:
    """Write (video name, result) pairs to one file, with one result in memory at a time.

    `template` formats an image's path from the video's `{name}` and the frame's `{file}`.
    Training code passes each mask to `frPyObjects`, which rejects the RLE of `compress`.
    """
    videos = []
    image_ids, annotation_ids = count(1), count(1)

    def generate_annotations(images: Spool) -> Iterator[dict]:
        id_offset = 0
        for video_id, (name, volumes) in enumerate(results, 1):
            videos.append({"id": video_id, "name": name})
            height, width, get_filename = volumes.height, volumes.width, create_frame_namer(volumes)
            for frame, image_id in zip(range(volumes.start, volumes.stop), image_ids, strict=False):
                filename = template.format(name=name, file=get_filename(frame))
                image = {"id": image_id, "file_name": filename, "width": width, "height": height}
                images.add_value(0, image_id, image | {"video_id": video_id, "frame_id": frame})
                for person in volumes.instances(frame):
                    yield {
                        "id": next(annotation_ids),
                        "image_id": image_id,
                        "category_id": 1,
                        "track_id": id_offset + person.id,
                        "person_id": person.id,
                        "segmentation": encode_coco_rle(person, height, width, compress),
                        "bbox": get_xywh_box(person),
                        "area": int(person.mask.sum()),
                        "iscrowd": 0,
                        "score": round(person.confidence, 3),
                    }
            id_offset += max(volumes.ids, default=0)

    with Spool(path.parent) as images, path.open("w") as file:
        # `images` and `videos` are populated while the annotations are written.
        lists = {"annotations": generate_annotations(images), "images": images.read_values(0)}
        write_json(file, HEADER | lists | {"videos": videos})


def get_xywh_box(person: Instance) -> list[int]:
    return [person.left, person.top, *person.mask.shape[::-1]]
