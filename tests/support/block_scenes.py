"""Scenes with colored blocks as people, their stored results, and a worker with fake models."""

import sqlite3
from contextlib import closing

import av
import numpy as np
import torch
from color_models import PALETTE, create_color_pipeline

from hvx.config import load_config
from hvx.jobs.worker import Worker
from hvx.results.recorded_source import describe_source, save_source_record
from hvx.results.store import STORE_FILENAME
from hvx.results.volumes import Volumes
from hvx.review.results import ResultCatalog
from hvx.video.loading import open_source


def create_block_scene():
    """Return (frames, labels). Person 1 moves right, 2 is static, and 3 enters on frame 10."""
    labels = torch.zeros(40, 96, 192, dtype=torch.int32)
    for t in range(40):
        labels[t, 10:58, 10 + t : 30 + t] = 1
        labels[t, 30:80, 100:120] = 2
        labels[t, 40:88, 170 - t : 190 - t] = 3 * (t >= 10)
    return PALETTE[labels].permute(0, 3, 1, 2), labels


def compute_frame_ious(volumes, true_labels, person_id, true_id=None):
    actual, expected = volumes.masks(person_id), true_labels == (true_id or person_id)
    return ((actual & expected).sum((1, 2)) + 1e-6) / ((actual | expected).sum((1, 2)) + 1e-6)


def write_result(directory, frames, labels, *sql_statements, start=0, candidates=()):
    """Write a finished result, modified by `sql_statements`, and its video next to `directory`."""
    directory.mkdir(parents=True)
    with av.open(video_path := directory.with_name(f"{directory.name}.mp4"), "w") as container:
        stream = container.add_stream("libx264rgb", 25, {"qp": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = frames.shape[2:], "rgb24"
        for frame in np.asarray(frames).transpose(0, 2, 3, 1).copy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    store = Volumes.from_labels(np.asarray(labels), start).store
    save_source_record(store, describe_source(open_source(video_path)))
    store.metadata.wall_seconds = 1
    store.add_candidates(candidates)
    for statement in ("UPDATE patches SET confidence = 0.9", *sql_statements):
        store._execute_query(statement)
    with closing(sqlite3.connect(directory / STORE_FILENAME)) as connection:
        store._db.backup(connection)
    return directory


class ColorWorker(Worker):
    def __init__(self):
        super().__init__("cpu")
        self.color_pipeline = create_color_pipeline()

    def get_pipeline(self, settings):
        return self.color_pipeline

    def run_command(self, directory, *overrides):
        """Run the equivalent of `hvx input=directory export=null *overrides`."""
        return self.process_result(directory, load_config(overrides=["export=null", *overrides]))


def create_catalog(root, worker=None):
    return ResultCatalog(root, load_config(overrides=["export=null"]), worker or ColorWorker())
