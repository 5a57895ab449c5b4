"""With the real pipeline, `hide` covers people on the frames next to lost ones."""

import numpy as np
import pytest
from color_models import create_color_pipeline
from media_files import damage_packet, decode_video, write_video
from synthetic_scenes import create_trajectory, render_scene

import hvx
from hvx.jobs.worker import Worker
from hvx.video.source import DamagedFootage


@pytest.mark.parametrize("packet_index", [19, 17, 11, 10])
def test_hide_covers_people_around_lost_frames(tmp_path, monkeypatch, packet_index):
    def appear_after_damage(frame):
        return (150, 30, 20, 50) if frame >= 20 else None

    frames, truth = render_scene(32, create_trajectory(10, 2), appear_after_damage)
    options = {"bf": "0", "sc_threshold": "0", "crf": "5"}
    images = frames.permute(0, 2, 3, 1).numpy()
    path = write_video(tmp_path / "clip.mp4", images, pix_fmt="yuv444p", options=options)
    monkeypatch.setattr(Worker, "get_pipeline", lambda *_: create_color_pipeline())
    with pytest.raises(DamagedFootage, match=f"lost frames? {packet_index} "):
        hvx.extract(
            damage_packet(path, packet_index), output=tmp_path, export=["hide"], hide="fill"
        )
    hidden = np.stack(decode_video(tmp_path / "clip" / "hide.mp4")[1])
    # The background and the fill are gray, and people are saturated colors.
    is_visible = (np.ptp(hidden, axis=-1) > 60) & (truth.numpy() > 0)
    assert np.flatnonzero(is_visible.any((1, 2))).tolist() == []
    is_black = np.median(hidden, axis=(1, 2, 3)) < 8
    assert np.flatnonzero(is_black).tolist() == list(range(packet_index, 20))
