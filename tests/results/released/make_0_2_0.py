"""Write 0.2.0.zip: a partly processed corpus, as hvx 0.2.0 stores it.

Run this with hvx 0.2.0 installed and its tests/ on PYTHONPATH. The release's pipeline, corrections
and exports run unchanged; its fake models, which segment by color, replace the networks.

videos/a.mp4   finished, with exports (`hide` has keep=[1]), candidates and revisions 0 to 2
videos/b.mp4   interrupted after its first chunk
labels.npz     the labels of each revision of a, as 0.2.0 reads them
expected.json  the command's overrides, and the candidates of a as 0.2.0 reads them
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
from colour_models import PAINTS, ColourDetector, ColourNetwork

import hvx
import hvx.run
import hvx.status
from hvx.jobs.progress import Progress
from hvx.jobs.worker import Worker
from hvx.pipeline import Pipeline

# Several keys of each section, none at the preset's value, so that a renamed key is detectable.
OVERRIDES = """
    preset=fast seed=7 int8=false edges=2.0 same_person=0.9
    detector.size=96 detector.stir=7 detector.faint=0.25 detector.likely=0.45 detector.certain=0.96
    keyframes.size=[192,128] keyframes.speck=0.04 keyframes.least=0.16 keyframes.wider=0.3
    keyframes.likeness_near=0.35
    tracking.patience=1.5 tracking.reach=500 tracking.sure=0.65 tracking.doubtful=0.1
    reid.views=6 reid.strangers=0.97 reid.soon=3.0 reid.unsettled=5.0
    shots.sudden=2.5 shots.unrelated=0.5 shots.blank=0.01
    clusters.forget=0.25 clusters.fewest=4 clusters.faint_touch=0.4
    templates.share=0.3 templates.iterations=4 templates.weight=0.9
    propagate.size=[64,48] propagate.margin=0.12 propagate.trust=0.9
    level_set.width=1.25 level_set.step=0.9 level_set.direction=0.15
    smooth.iterations=1 smooth.steps=2 smooth.messages=0.05
    follow.min_height=0.05 follow.top=5 follow.region=[0.0,0.0,1.0,0.95]
    corrections.patience=1.5 corrections.reach=6 corrections.sliver=0.06
""".split()  # noqa: SIM905
CORRECTIONS = [{"frame": 3, "id": 3, "box": [44, 20, 60, 44]}, {"drop": 2}]


class LowScoreDetector(ColourDetector):
    """Scores block 3 high enough for a candidate, and too low for a track."""

    def __call__(self, images):
        proposals = super().__call__(images)
        proposals.scores[:, 2] *= 0.5
        return proposals


def create_pipeline(_worker, settings):
    pipeline = Pipeline(settings, "cpu")
    pipeline.detector, pipeline.mask_model = LowScoreDetector(), ColourNetwork()
    return pipeline


def write_video(path, frame_count):
    """Block 1 moves to the right; blocks 2 and 3 are static."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, width=96, height=64)
        for index in range(frame_count):
            labels = np.zeros((64, 96), int)
            labels[12:52, 6 + index // 4 : 22 + index // 4] = 1
            labels[12:52, 70:86] = 2
            labels[20:44, 44:60] = 3
            container.mux(stream.encode(av.VideoFrame.from_ndarray(PAINTS.numpy()[labels])))
        container.mux(stream.encode())


def run_command(*arguments, main=hvx.run.main):
    sys.argv = ["hvx", *arguments]
    main()


def write_corpus():
    Path("videos").mkdir()
    write_video("videos/a.mp4", 8)
    write_video("videos/b.mp4", 72)
    exports = "export=[overlay,mot,davis,crops,coco,hide]", "keep=[1]", "hide=pixelate"
    run_command("input=videos/a.mp4", "output=out", *OVERRIDES, *exports)
    labels = [hvx.load("out/a").labels().numpy()]
    for entry in CORRECTIONS:
        Path("corrections.json").write_text(json.dumps([entry]))
        run_command("input=out/a", "prompts=corrections.json", "corrections.reach=6")
        labels.append(hvx.load("out/a").labels().numpy())
    Path("corrections.json").unlink()
    np.savez_compressed("labels.npz", *labels)
    candidates = hvx.load("out/a").store.candidates()
    assert candidates
    Path("expected.json").write_text(json.dumps({"overrides": OVERRIDES, "candidates": candidates}))
    with patch.object(Progress, "advance", side_effect=KeyboardInterrupt), suppress(SystemExit):
        run_command("input=videos/b.mp4", "output=out", *OVERRIDES)
    run_command("input=videos", "output=out", "export=coco,ytvis", main=hvx.status.main)


if __name__ == "__main__":
    assert version("hvx") == "0.2.0"
    archive = Path(__file__).resolve().with_name("0.2.0")
    with tempfile.TemporaryDirectory(prefix="hvx-") as directory:
        os.chdir(directory)
        with patch.object(Worker, "pipeline", create_pipeline):
            write_corpus()
        shutil.make_archive(str(archive), "zip")
