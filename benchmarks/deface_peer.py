"""The deface peer. Its detector, CenterFace, also labels the faces that hvx is scored on."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from benchmarks.peer_environment import install_peer
from hvx.video.loading import open_source

REQUIREMENT = "deface==1.5.0"
# deface's defaults: its score threshold, and how far it grows a box on each side.
_MIN_SCORE, _BOX_MARGIN = 0.2, 0.3
_PROGRAM = f"""
import json, sys, numpy
from deface.centerface import CenterFace
detect = CenterFace()
print(json.dumps([detect(frame, {_MIN_SCORE})[0].tolist() for frame in numpy.load(sys.argv[1])]))
"""


class DefacePeer:
    def __init__(self, cache: Path) -> None:
        self._cache, self._python = cache, install_peer(REQUIREMENT, cache / "deface")

    def detect_faces(self, source: Path) -> list[NDArray]:
        """Return each frame's (N, 5) boxes and scores. They are cached under the source's name."""
        if not (path := self._cache / f"faces-{source.stem}.json").exists():
            frames = [frame.pixels.permute(1, 2, 0).numpy() for frame in open_source(source).read()]
            with tempfile.TemporaryDirectory() as directory:
                np.save(frames_path := Path(directory, "frames.npy"), np.stack(frames))
                command = [str(self._python), "-I", "-c", _PROGRAM, str(frames_path)]
                path.write_bytes(subprocess.check_output(command).splitlines()[-1])
        return [np.reshape(rows, (-1, 5)) for rows in json.loads(path.read_bytes())]

    def time_command(self, source: Path) -> float:
        """Return the seconds of the `deface` command on a video."""
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            command = [
                str(self._python.with_name("deface")),
                str(source),
                "-o",
                f"{directory}/out.mp4",
            ]
            subprocess.run(command, check=True, capture_output=True)
            return time.perf_counter() - start


def draw_coverage(faces: NDArray, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return the pixels that deface blurs for a frame's detections."""
    image = Image.new("1", (shape[1], shape[0]))
    for box in faces[:, :4]:
        margin = _BOX_MARGIN * (box[2:] - box[:2])
        ImageDraw.Draw(image).ellipse([*(box[:2] - margin), *(box[2:] + margin)], 1)
    return np.asarray(image)
