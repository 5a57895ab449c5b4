"""Write 0.1.0.zip: a half-done corpus as hvx 0.1.0 left it. Run this with that version of hvx.

videos/a.mp4 is finished, and has exports and two revisions. videos/b.mp4 was stopped after its
first chunk. labels.npz holds each of a's revisions as 0.1.0 read it.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np

import hvx
import hvx.run
import hvx.status
from hvx.jobs.progress import Progress

KEYS = ["output=out", "preset=fast", "detections=boxes", "smooth.iterations=1"]


def film(name, length):
    """A red block walks past a green one."""
    lines = []
    with av.open(f"videos/{name}.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=96, height=64)
        for frame in range(length):
            pixels = np.full((64, 96, 3), 40, np.uint8)
            for person, left in enumerate([6 + frame // 2, 70]):
                pixels[12:52, left : left + 16, person] = 240
                lines.append(f"{frame + 1},{person + 1},{left + 1},13,16,40,1\n")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    Path(f"boxes/{name}.txt").write_text("".join(lines))


def run(*arguments):
    sys.argv = ["hvx", *arguments]
    hvx.run.main()


def main():
    for folder in ("videos", "boxes"):
        Path(folder).mkdir()
    film("a", 8)
    film("b", 72)
    run("input=videos/a.mp4", *KEYS, "export=[overlay,mot,davis,crops,coco]")
    labels = [hvx.load("out/a").labels().numpy()]
    for entry in ({"frame": 3, "id": 3, "box": [40, 20, 60, 44]}, {"drop": 2}):
        Path("fix.json").write_text(json.dumps([entry]))
        run("input=out/a", "prompts=fix.json")
        labels.append(hvx.load("out/a").labels().numpy())
    Path("fix.json").unlink()
    np.savez_compressed("labels.npz", *labels)
    with patch.object(Progress, "advance", side_effect=KeyboardInterrupt), suppress(SystemExit):
        run("input=videos/b.mp4", *KEYS)
    sys.argv = ["hvx", "input=videos", "output=out", "export=coco,ytvis"]
    hvx.status.main()


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("0.1.0")
    with tempfile.TemporaryDirectory(prefix="hvx-") as folder:
        os.chdir(folder)
        main()
        shutil.make_archive(str(archive), "zip")
