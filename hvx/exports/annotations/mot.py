"""MOTChallenge's text formats: boxes (MOT) and masks (MOTS). Frame numbers are 1-based."""

from pathlib import Path

from hvx.errors import HvxError
from hvx.exports.annotations.coco_rle import encode_coco_rle
from hvx.results.volumes import Volumes

PEDESTRIAN_CLASS = 2


def write_mot(volumes: Volumes, directory: Path, video: object) -> None:
    with (directory / "mot.txt").open("w", newline="\n") as file:
        for frame in range(volumes.start, volumes.stop):
            for person in volumes.instances(frame):
                height, width = person.mask.shape
                box = f"{person.left + 1},{person.top + 1},{width},{height}"
                file.write(f"{frame + 1},{person.id},{box},{person.confidence:.3f},-1,-1,-1\n")


def write_mots(volumes: Volumes, directory: Path, video: object) -> None:
    if (max_id := max(volumes.ids, default=0)) > 999:
        raise HvxError(f"mots supports ids up to 999, not {max_id}; use export=coco or people=")
    size = volumes.height, volumes.width
    with (directory / "mots.txt").open("w", newline="\n") as file:
        for frame in range(volumes.start, volumes.stop):
            for person in volumes.instances(frame):
                track_id = 1000 * PEDESTRIAN_CLASS + person.id
                counts = encode_coco_rle(person, *size, compress=True)["counts"]
                print(frame + 1, track_id, PEDESTRIAN_CLASS, *size, counts, file=file)
