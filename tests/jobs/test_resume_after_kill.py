"""A run of the real networks, killed and resumed."""

import subprocess
import sys

import pytest
from skimage import color, data

import hvx
from benchmarks.synthetic import write_video
from hvx.models.weights import fetch_models
from hvx.runtime.chunks import CHUNK_FRAMES

KILL_DURING_SECOND_COMMIT = """
import os, signal
from hvx.results.store import Store
from hvx.run import main

append = Store.append_chunk

def append_and_kill(store, *chunk):
    is_second = store.stop > store.header.start
    append(store, *chunk)
    if is_second:
        os.kill(os.getpid(), signal.SIGKILL)

Store.append_chunk = append_and_kill
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_real_networks_resume_to_the_uninterrupted_result(tmp_path):
    extractor = hvx.Extractor("fast", device="cpu")
    try:
        fetch_models(extractor.config.settings)
    except hvx.HvxError as error:
        pytest.skip(str(error))
    photo = color.gray2rgb(data.camera()).transpose(2, 0, 1)
    frames = (photo[:, ::2, n : n + 400 : 2] for n in range(CHUNK_FRAMES + 10))
    video = write_video(tmp_path / "pan.mp4", frames)
    keys = f"input={video}", f"output={tmp_path}", "preset=fast", "device=cpu"
    assert subprocess.run([sys.executable, "-c", KILL_DURING_SECOND_COMMIT, *keys]).returncode == -9
    resume_frame = hvx.load(tmp_path / "pan", partial=True).stop

    resumed, uninterrupted = extractor(video, output=tmp_path), extractor(video)
    assert uninterrupted.start < resume_frame < uninterrupted.stop
    assert uninterrupted.labels(resume_frame - 1, resume_frame + 1).flatten(1).any(1).all()
    assert resumed.labels().equal(uninterrupted.labels())
