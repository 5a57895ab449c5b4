"""YouTube-VIS: one annotation per person, with an entry for every frame."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

from hvx.exports.annotations.coco import HEADER, get_xywh_box
from hvx.exports.annotations.coco_rle import encode_coco_rle
from hvx.exports.annotations.source_info import create_frame_namer, get_video_name
from hvx.exports.annotations.spool import Spool, write_json
from hvx.results.volumes import Volumes


def write_ytvis(volumes: Volumes, directory: Path, video: object) -> None:
    write_dataset([(get_video_name(volumes), volumes)], directory / "ytvis.json", "frames/{file}")


def write_dataset(results: Iterable[tuple[str, Volumes]], path: Path, template: str) -> None:
    """The arguments are those of `coco.write_dataset`."""

    def generate_annotations(videos: Spool) -> Iterator[dict]:
        id_offset = 0
        for video_id, (name, volumes) in enumerate(results, 1):
            size = {"width": volumes.width, "height": volumes.height, "length": len(volumes)}
            frames, get_filename = range(volumes.start, volumes.stop), create_frame_namer(volumes)
            files = [template.format(name=name, file=get_filename(frame)) for frame in frames]
            video = {"id": video_id, **size, "start_frame": volumes.start, "file_names": files}
            videos.add_value(0, video_id, video)
            with Spool(path.parent) as masks:
                for person_id, score in _spool_masks(volumes, masks).items():
                    yield {
                        "id": id_offset + person_id,
                        "person_id": person_id,
                        "video_id": video_id,
                        "category_id": 1,
                        "iscrowd": 0,
                        "score": round(score, 3),
                        **size,
                        "segmentations": _read_column(masks, person_id, 0, frames),
                        "bboxes": _read_column(masks, person_id, 1, frames),
                        "areas": _read_column(masks, person_id, 2, frames),
                    }
            id_offset += max(volumes.ids, default=0)

    with Spool(path.parent) as videos, path.open("w") as file:
        lists = {"annotations": generate_annotations(videos), "videos": videos.read_values(0)}
        write_json(file, HEADER | lists)


def _spool_masks(volumes: Volumes, masks: Spool) -> dict[int, float]:
    """Add a row (RLE, box, area) per mask to `masks`, and return the mean confidence by id."""
    mask_counts: Counter[int] = Counter()
    confidence_sums = dict.fromkeys(volumes.ids, 0.0)
    for frame in range(volumes.start, volumes.stop):
        for person in volumes.instances(frame):
            # Uncompressed, as in the original dataset: trackeval cannot read compressed RLE here.
            rle = encode_coco_rle(person, volumes.height, volumes.width)
            masks.add_value(person.id, frame, [rle, get_xywh_box(person), int(person.mask.sum())])
            mask_counts[person.id] += 1
            confidence_sums[person.id] += person.confidence
    return {id_: confidence_sums[id_] / count for id_, count in sorted(mask_counts.items())}


def _read_column(masks: Spool, person_id: int, column: int, frames: range) -> Iterator[object]:
    """Yield a value for each of `frames`; None where the person has no mask."""
    next_frame = frames.start
    for frame, row in masks.read_items(person_id):
        yield from repeat(None, frame - next_frame)
        yield row[column]
        next_frame = frame + 1
    yield from repeat(None, frames.stop - next_frame)
