"""A corpus whose short clips are tracked together, on the real pipeline with fake networks."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from color_models import PALETTE, ColorDetector, create_color_pipeline

import hvx
from benchmarks.synthetic import write_video
from hvx.config import load_config
from hvx.errors import HvxError
from hvx.jobs import corpus, short_clips
from hvx.jobs.worker import Worker

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
FRAME_COUNTS = {"a": 20, "b": 110, "c": 60, "d": 30}


def write_moving_box(path, frame_count, color_index=1):
    frames = torch.full((frame_count, 3, 96, 192), 90, dtype=torch.uint8)
    for t, frame in enumerate(frames):
        frame[:, 20:70, 10 + t : 30 + t] = PALETTE[color_index, :, None, None]
    return write_video(path, frames)


def run_corpus(videos, output, together, on_batch=lambda crops: None):
    """Run the corpus, and call `on_batch` with the crops of each tracking batch."""
    pipeline = create_color_pipeline()
    network = pipeline.mask_model
    segment = network.segment_from_memories
    network.segment_from_memories = lambda crops, memories: (
        on_batch(crops) or segment(crops, memories)
    )
    keys = {"input": str(videos), "output": str(output), "export": [], "together": together}
    with patch.object(Worker, "get_pipeline", lambda *_: pipeline):
        corpus.process_shard(load_config("balanced", keys | {"device": "cpu"}))


def assert_equal_labels(output, sequential_output):
    for name in FRAME_COUNTS:
        labels = hvx.load(output / name).labels()
        assert labels.flatten(1).any(1).all()
        assert labels.equal(hvx.load(sequential_output / name).labels())


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for n, (name, frame_count) in enumerate(FRAME_COUNTS.items()):
        write_moving_box(directory / f"{name}.mp4", frame_count, color_index=1 + n % 3)
    return directory


@pytest.fixture(scope="module")
def sequential_output(videos, tmp_path_factory):
    output, batch_sizes = tmp_path_factory.mktemp("alone"), []
    run_corpus(videos, output, 1, lambda crops: batch_sizes.append(len(crops)))
    assert set(batch_sizes) == {1}
    return output


def test_clips_are_batched_and_failures_are_isolated(videos, sequential_output, tmp_path):
    failing = write_moving_box(tmp_path / "failing.mp4", 60, color_index=4)
    truncated = write_moving_box(tmp_path / "truncated.mkv", 60)
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size * 3 // 4])
    (tmp_path / "text.mp4").write_text("text")
    paths = [failing, truncated, tmp_path / "text.mp4", *videos.iterdir()]
    (tmp_path / "all.txt").write_text("\n".join(map(str, paths)))
    batch_sizes = []

    def fail_on_fourth_color(crops):
        if ColorDetector()(crops).scores[:, 3].any():
            raise RuntimeError("the fourth color")
        batch_sizes.append(len(crops))

    with pytest.raises(HvxError, match="3 of 7 videos failed"):
        run_corpus(tmp_path / "all.txt", tmp_path / "out", 4, fail_on_fourth_color)
    assert max(batch_sizes) > 1
    assert_equal_labels(tmp_path / "out", sequential_output)
    assert "the fourth color" in (tmp_path / "out/failing/failure.txt").read_text()
    assert 0 < len(hvx.load(tmp_path / "out/truncated", partial=True)) < 60


def test_long_video_is_stored_chunk_by_chunk(videos, sequential_output, tmp_path):
    stops = set()

    def record_stop(_):
        if store_path.exists():
            stops.add(hvx.load(store_path, partial=True).stop)

    store_path = tmp_path / "b/volumes.sqlite"
    with patch.object(short_clips, "_MAX_FRAMES", 100):
        run_corpus(videos, tmp_path, 4, record_stop)
    assert stops >= {49, 97}
    assert_equal_labels(tmp_path, sequential_output)


def run_until_signal(signal_number, videos, output):
    """Run the corpus, and send this process a signal during its first shared batch."""
    sent_signals = []

    def send_signal(crops):
        if len(crops) > 1 and not sent_signals:
            sent_signals.append(signal_number)
            os.kill(os.getpid(), signal_number)

    run_corpus(videos, output, 4, send_signal)


@needs_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR2"])
def test_run_resumes_after_sigint_or_preemption(name, videos, sequential_output, tmp_path):
    # submitit's handler requeues the job, and exits.
    old_handler = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(1))
    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit):
        run_until_signal(signal.Signals[name], videos, tmp_path)
    signal.signal(signal.SIGUSR2, old_handler)
    assert not Path(tmp_path, "b/summary.json").exists()
    run_corpus(videos, tmp_path, 4)
    assert_equal_labels(tmp_path, sequential_output)


@needs_signals
def test_run_resumes_after_sigterm(videos, sequential_output, tmp_path):
    arguments = signal.SIGTERM, videos, tmp_path
    child = multiprocessing.get_context("spawn").Process(target=run_until_signal, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    run_corpus(videos, tmp_path, 4)
    assert_equal_labels(tmp_path, sequential_output)
