"""Write the offline review page: `review.html`, and `review/` with its scripts and frames.

A file:// page cannot call `fetch`, so frames and masks are scripts that it loads on demand.
`hvx.review` serves the same page, with `served.js` instead of `disk.js` as the backend.
"""

import json
import shutil
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

from hvx.results.run_lengths import encode_mask_rle
from hvx.results.volumes import Volumes
from hvx.review.appearance import compute_appearance
from hvx.review.proxy import GOP_SIZE, ProxyEncoder
from hvx.review.timeline import Timeline, describe_result
from hvx.video.source import VideoSource, prefetch_items

STATIC_DIRECTORY = Path(__file__).with_name("static")
_SEGMENT_FRAMES = 10 * GOP_SIZE  # Each segment is one script, reel-<index>.js.


def write_review(volumes: Volumes, output_directory: Path, video: VideoSource) -> None:
    # `copytree` would also copy the installed directory's mode.
    (directory := output_directory / "review").mkdir()
    for path in STATIC_DIRECTORY.iterdir():
        shutil.copyfile(path, directory / path.name)
    (directory / "review.html").rename(output_directory / "review.html")
    (directory / "disk.js").rename(directory / "backend.js")
    (directory / "served.js").unlink()

    encoder, state = ProxyEncoder(video), Timeline().describe_revision(volumes)
    people_by_thumbnail_frame = defaultdict(list)
    for person in state["people"]:
        people_by_thumbnail_frame[person["best"]].append(person)
    frames = prefetch_items(video.decode_frames(volumes.start, volumes.stop, sdr=True))
    for index, _ in enumerate(range(0, len(volumes), _SEGMENT_FRAMES)):
        segment = []
        for frame in islice(frames, _SEGMENT_FRAMES):
            for person in people_by_thumbnail_frame[frame.number]:
                person["look"] = compute_appearance(volumes, frame, person["id"])
            masks = encode_frame_masks(volumes, frame.number)
            segment.append({"picture": encoder.encode_frame(frame), "masks": masks})
        script = format_script(f"SEGMENTS[{index}]", segment)
        (directory / f"reel-{index}.js").write_text(script, "ascii")
    result = describe_result(volumes, video.path.name) | {"reel": _SEGMENT_FRAMES, "state": state}
    (directory / "result.js").write_text(format_script("const RESULT", result), "ascii")


def encode_frame_masks(volumes: Volumes, frame: int) -> list[dict[str, Any]]:
    people = volumes.instances(frame)
    return [{"id": item.id, **encode_mask_rle(item.mask, item.left, item.top)} for item in people]


def format_script(variable: str, value: Any) -> str:
    return f"{variable} = {json.dumps(value, separators=(',', ':'))};\n"
