"""A fast fake of the pipeline, and small synthetic clips for it.

People are bright rectangles, one red and one green. Like the real pipeline, the fake reads before
and after each chunk, backtracks green into the previous chunk, and changes a tracklet's id late.
Every mask depends on the checkpointed state, so an incorrect resume changes the masks.
"""

import json
import logging
import sys
import zlib
from itertools import islice
from types import SimpleNamespace
from typing import ClassVar

import av
import numpy as np
import pytest

from hvx.results.evidence import FrameEvidence
from hvx.results.manifest import MANIFEST_DIRECTORY
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import STORE_FILENAME

CHUNK_FRAMES = 8


class FakePipeline:
    instances: ClassVar[list["FakePipeline"]] = []

    def __init__(self, settings, device="auto"):
        self.settings, self.chunk_starts = settings, []
        self.instances.append(self)

    def stream_results(self, read, *, first, fps, checkpoint=None, detections=None, reread=None):
        state = (
            json.loads(checkpoint)
            if checkpoint
            else {"stop": first, "checksum": self.settings.seed}
        )
        start = state["stop"]
        read_start = max(first, start - 2)
        frames, buffer = enumerate(read(read_start), read_start), {}
        while True:
            read_count = start + CHUNK_FRAMES + 2 - (max(buffer) + 1 if buffer else read_start)
            buffer |= {number: frame.numpy() for number, frame in islice(frames, read_count)}
            stop = min(start + CHUNK_FRAMES, max(buffer, default=-1) + 1)
            if stop <= start:
                return
            state = {
                "stop": stop,
                "checksum": zlib.crc32(buffer[start][0, 9].tobytes(), state["checksum"]),
            }
            trimmed_rows = state["checksum"] % 4
            patches = [create_patch(buffer[n], 0, 1, n, trimmed_rows) for n in range(start, stop)]
            backtracked = range(max(first, start - 2), stop - 2)
            patches += [create_patch(buffer[n], 1, 2, n, trimmed_rows) for n in backtracked]
            identities = {1: 1, 2: 5 if start == first else 2}
            shots = [start] if start == first else []
            self.chunk_starts.append(start)
            patches, checkpoint = list(filter(None, patches)), json.dumps(state).encode()
            yield ChunkResult(stop, patches, identities, shots, {"a": 1}, checkpoint)
            buffer, start = {n: buffer[n] for n in buffer if n >= stop - 2}, stop

    def describe_runtime(self):
        return {"device": "cpu", "networks": {}}

    def scan_evidence(self, read, volumes, start):
        yield [FrameEvidence(n, np.zeros((0, 5)), None) for n in range(start, volumes.stop)]


def create_patch(pixels, channel, track, frame, trimmed_rows):
    mask = pixels[channel] > 128
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if len(rows) <= trimmed_rows:
        return None
    scores = mask[rows[trimmed_rows] : rows[-1] + 1, columns[0] : columns[-1] + 1] * np.uint8(
        9 * track
    )
    return Patch(track, frame, columns[0], rows[trimmed_rows], scores, 0.5, frame % 4 == 0)


def draw_frame(number, seed=0, width=64, height=48):
    pixels = np.full((height, width, 3), 20 + seed % 80, np.uint8)
    left = (number + seed) % (width * 3 // 4)
    pixels[height // 8 : height // 2, left : left + width // 5, 0] = 250
    pixels[height // 3 : height * 7 // 8, width // 2 : width * 2 // 3, 1] = 250
    return pixels


def write_clip(path, frames=20, seed=0, width=64, height=48):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast", "g": "6", "bf": "0"})
        context = stream.codec_context
        context.width, context.height = width, height
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(draw_frame(number, seed, width, height), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    return path


def read_files(
    directory, skip=(STORE_FILENAME, f"{STORE_FILENAME}-journal", "summary.json", ".lock")
):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name not in skip)
    files = (path for path in files if MANIFEST_DIRECTORY not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(name="hvx_command")
def command_fixture(monkeypatch, tmp_path):
    """Run a command in this process, in `tmp_path` and on `FakePipeline`, and return its error."""
    import hvx.run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "hvx.pipeline", SimpleNamespace(Pipeline=FakePipeline))
    monkeypatch.setattr(FakePipeline, "instances", [])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    logger = logging.getLogger("hvx")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run_hvx(*arguments, main=hvx.run.main):
        monkeypatch.setattr(sys, "argv", ["hvx", *map(str, arguments)])
        try:
            main()
        except SystemExit as exit_request:
            return exit_request.code or None
        return None

    yield run_hvx
    logger.setLevel(logging.NOTSET)
