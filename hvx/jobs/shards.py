"""Partition videos among shards deterministically, with no communication between them."""

import hashlib
import heapq
import json
from collections.abc import Sequence
from pathlib import Path

from hvx.jobs.inputs import Video, find_videos
from hvx.jobs.result_directory import hold_lock


def select_shard(videos: Sequence[Video], shard_index: int, shard_count: int) -> list[Video]:
    """Return one shard's videos. Each video, largest first, goes to the least loaded shard."""
    loads = [(0, index) for index in range(shard_count)]
    selected = []
    for video in sorted(videos, key=lambda video: (-video.size, video.path)):
        load, index = loads[0]
        # Adding 1 also distributes empty files.
        heapq.heapreplace(loads, (load + video.size + 1, index))
        if index == shard_index:
            selected.append(video)
    return sorted(selected)


def find_videos_cached(pattern: str, output_directory: Path, launch_directory: Path) -> list[Video]:
    """Call `find_videos` once for all the jobs of a launch, caching it in `launch_directory`.

    Jobs may start hours apart. If each searched separately, a file added in between would change
    the partition, and other videos would be in no shard.
    """
    key = hashlib.sha256(ascii((pattern, str(output_directory))).encode()).hexdigest()[:8]
    cache_path = launch_directory / f"videos-{key}.json"
    with hold_lock(cache_path.with_suffix(".lock")):
        if not cache_path.exists():
            staged_path = cache_path.with_suffix(".partial")
            staged_path.write_text(json.dumps(find_videos(pattern, output_directory)))
            staged_path.replace(cache_path)
    return [Video(*row) for row in json.loads(cache_path.read_text())]
