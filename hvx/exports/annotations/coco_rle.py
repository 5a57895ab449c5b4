"""COCO's RLE, which is column-major and spans the whole frame."""

from pycocotools import mask as coco_mask

from hvx.results.run_lengths import compute_run_lengths
from hvx.results.volumes import Instance


def encode_coco_rle(person: Instance, height: int, width: int, compress: bool = False) -> dict:
    """`counts` is a list of integers, or a string with `compress`."""
    columns = person.extract_region(0, height, person.left, person.slices[1].stop).T
    counts = compute_run_lengths(columns, person.left * height, height * width)
    rle: dict = {"size": [height, width], "counts": counts}
    if compress:
        rle["counts"] = coco_mask.frPyObjects(rle, height, width)["counts"].decode()
    return rle
