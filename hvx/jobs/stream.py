"""Yield a clip's result chunk by chunk, each as a separate in-memory `Volumes`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from hvx.jobs.clip import Clip
from hvx.results.records import ChunkResult, Patch
from hvx.results.volumes import Volumes, create_chunk_volumes
from hvx.video.source import DamagedFootage

if TYPE_CHECKING:
    from hvx.pipeline import Pipeline


def stream_volumes(clip: Clip, pipeline: "Pipeline") -> Iterator[Volumes]:
    """Each chunk is delayed until the next has added its backtracked patches."""
    header = clip.build_header(clip.compute_fingerprint())
    identities: dict[int, int] = {}

    def build_volumes(chunk: ChunkResult, times: list[float], backtracked: list[Patch]) -> Volumes:
        frames = range(chunk.stop - len(times), chunk.stop)
        patches = [patch for patch in chunk.patches + backtracked if patch.frame in frames]
        ids = {patch.track: identities[patch.track] for patch in patches}
        chunk = replace(chunk, patches=patches, identities=ids, checkpoint=b"")
        return create_chunk_volumes(replace(header, start=frames.start), chunk, times)

    previous = None
    # No masks can be added to a chunk that has been yielded.
    with closing(clip.run_pipeline(pipeline.stream_results, reread=False)) as chunks:
        for chunk, times in chunks:
            identities |= chunk.identities
            if previous:
                yield build_volumes(*previous, chunk.patches)
            previous = (chunk, times) if times else None
    if previous:
        yield build_volumes(*previous, [])
    if clip.damage:
        raise DamagedFootage(clip.damage)
