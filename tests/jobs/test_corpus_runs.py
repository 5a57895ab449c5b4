"""Directories, globs and lists of videos; shards; the status command."""

import csv
import gc
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from fake_models import FakePipeline, command_fixture, draw_frame, truncate_file, write_clip  # noqa: F401
from PIL import Image

import hvx
from hvx import status
from hvx.exports.annotations import mot
from hvx.jobs.hydra_job import assign_device, ignore_repeated_signal
from hvx.jobs.inputs import Video, find_videos
from hvx.jobs.result_directory import ResultConflictError, lock_directory
from hvx.jobs.shards import find_videos_cached, select_shard
from hvx.video.source import Frame

pytestmark = pytest.mark.usefixtures("hvx_command")


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def get_result_names(pattern):
    videos = find_videos(pattern, Path("out"))
    return {
        Path(v.path).as_posix(): Path(v.result_directory).relative_to("out").as_posix()
        for v in videos
    }


def test_search_keeps_relative_paths_and_skips_other_files():
    create_files("v [1]/a.MP4", "v [1]/day 2/a.mov", "v [1]/frames/1.png", "v [1]/notes.txt")
    create_files("v [1]/._a.mp4", "v [1]/.cache/b.mp4")
    create_files("v [1]/o/a/volumes.sqlite", "v [1]/o/a/overlay.mp4")
    expected = {"v [1]/a.MP4": "a", "v [1]/day 2/a.mov": "day 2/a", "v [1]/frames": "frames"}
    assert (
        get_result_names("v [1]")
        == get_result_names("v [1]/*")
        == get_result_names("v [1]/**/*")
        == expected
    )
    assert get_result_names("v [1]/*/*.mov") == {"v [1]/day 2/a.mov": "day 2/a"}
    assert get_result_names("v [1]/frames/") == {"v [1]/frames": "frames"}
    assert find_videos("v [1]/o", Path("out")) == [Video(*[str(Path("v [1]/o/a"))] * 2, 0, True)]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_search_follows_symlinks_without_cycles():
    create_files("disk/a.mp4", "v/b.mp4")
    Path("v/linked").symlink_to("../disk")
    Path("v/again").symlink_to(".")
    assert get_result_names("v") == {"v/linked/a.mp4": "linked/a", "v/b.mp4": "b"}


def test_list_file_accepts_bom_crlf_quotes_and_comments():
    create_files("lists/near.mp4", "v/a b.mp4", "v/#1.mp4", "cam1/x.mp4", "cam2/x.mp4")
    lines = ["# mine", "near.mp4 ", "", '"v/a b.mp4"', "../v/a b.mp4", "v/#1.mp4", "missing.mp4"]
    text = "\r\n".join([*lines, "cam1/x.mp4", "cam2/x.mp4"])
    Path("lists/all.txt").write_bytes(text.encode("utf-8-sig"))
    actual = get_result_names("lists/all.txt")
    assert len({actual.pop("cam1/x.mp4"), actual.pop("cam2/x.mp4"), "x"}) == 3
    assert actual == {
        "lists/near.mp4": "near",
        "v/a b.mp4": "a b",
        "v/#1.mp4": "#1",
        "lists/missing.mp4": "missing",
    }
    Path("lists/all.txt").write_bytes(text.encode("utf-16"))
    with pytest.raises(hvx.HvxError, match="save it as UTF-8"):
        get_result_names("lists/all.txt")


def test_result_names_are_unique_and_stable(hvx_command):
    write_clip(Path("v/a.mp4"), 2)
    hvx_command("input=v", "output=out", "export=[]")
    for seed, name in enumerate(["a.mkv", "b.mkv", "b.mp4", "c.mp4", "c/davis.mp4", "d.mp4.mkv"]):
        write_clip(Path("v", name), 2, seed)
    expected = {"v/a.mp4": "a", "v/c/davis.mp4": "c/davis", "v/d.mp4.mkv": "d.mp4"}
    expected |= {f"v/{name}": name for name in ("a.mkv", "b.mkv", "b.mp4", "c.mp4")}
    assert get_result_names("v") == expected
    assert hvx_command("input=v", "output=out", "export=[]") is None
    Path("v/b.mkv").unlink()
    del expected["v/b.mkv"]
    assert get_result_names("v") == expected


@pytest.mark.parametrize("seed", range(5))
def test_shards_are_balanced_and_partition_the_videos(seed):
    rng = random.Random(seed)
    videos = [Video(f"{n}", "", int(rng.lognormvariate(5, 2))) for n in range(200)]
    count = rng.randint(2, 9)
    shards = [select_shard(rng.sample(videos, 200), shard, count) for shard in range(count)]
    assert sorted(video for shard in shards for video in shard) == sorted(videos)
    loads = [sum(video.size + 1 for video in shard) for shard in shards]
    largest_shard = shards[loads.index(max(loads))]
    assert max(loads) - min(loads) <= min(video.size + 1 for video in largest_shard)


def test_jobs_of_one_launch_use_the_same_video_list(tmp_path):
    create_files("v/a.mp4")
    first = find_videos_cached("v", Path("out"), tmp_path)
    create_files("v/b.mp4")
    assert find_videos_cached("v", Path("out"), tmp_path) == first != find_videos("v", Path("out"))


def test_each_video_is_tracked_once_when_shards_and_inputs_change(hvx_command):
    for n in range(6):
        write_clip(Path(f"v/{n}.mp4"), 2 + n, n)
    arguments = "input=v", "output=v/out", "export=overlay"
    assert hvx_command(*arguments, "shard=1", "shards=2") is None
    write_clip(Path("v/new.mp4"), 5)
    assert hvx_command("-m", *arguments, "shard=range(3)", "shards=3") is None
    assert sum(len(pipeline.chunk_starts) for pipeline in FakePipeline.instances) == 7
    assert len(list(Path("v/out").glob("*/summary.json"))) == 7


def test_failed_videos_are_reported_and_do_not_stop_others(hvx_command, capsys):
    truncate_file(write_clip(Path("v/a cut.mkv"), 60))
    Path("v/b.mp4").write_text("text")
    write_clip(Path("v/=c.mp4"), 9)
    Path("v/d").mkdir()
    for n in range(3):
        Image.fromarray(draw_frame(n)).save(f"v/d/{n}.png")
    assert "2 of 4 videos failed" in hvx_command("input=v", "output=out", "export=mot")
    assert len(FakePipeline.instances) == 1
    assert "\r" not in capsys.readouterr().err
    write_clip(Path("v/e.mp4"), 2)

    assert hvx_command("input=v", "output=out", "export=coco,ytvis", main=status.main) is None
    stdout = capsys.readouterr().out
    assert "2 done, 2 failed, 1 pending" in stdout
    assert "12 frames in" in stdout
    with Path("out/index.csv").open(encoding="utf-8-sig") as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    states = {"'=c": "done", "a cut": "failed", "b": "failed", "d": "done", "e": "pending"}
    assert {name: row["state"] for name, row in rows.items()} == states
    assert "truncated at frame" in rows["a cut"]["cause"]
    assert "not a video" in rows["b"]["cause"]
    coco = json.loads(Path("out/coco.json").read_text())
    assert len({image["id"] for image in coco["images"]}) == 12
    assert len(json.loads(Path("out/ytvis.json").read_text())["videos"]) == 2

    write_clip(Path("v/b.mp4"), 2)
    assert "1 of 5 videos failed" in hvx_command("input=v", "output=out", "export=mot")
    assert FakePipeline.instances[1].chunk_starts == [0, 0]
    hvx_command("output=out", main=status.main)
    assert "4 done, 1 failed, 0 pending" in capsys.readouterr().out


def test_exports_are_written_under_lock_while_the_next_video_is_tracked(hvx_command, monkeypatch):
    stream, write = FakePipeline.stream_results, mot.write_mot
    call_counter, barrier = itertools.count(), threading.Barrier(2, timeout=30)

    def stream_during_export(*arguments, **keys):
        if next(call_counter):
            barrier.wait()
            with pytest.raises(ResultConflictError), lock_directory(Path("out/a")):
                pass
            assert not Path("out/a/summary.json").exists()
            barrier.wait()
        return stream(*arguments, **keys)

    def write_during_tracking(volumes, directory, source):
        if "a" in directory.parts:
            barrier.wait()
            barrier.wait()
        write(volumes, directory, source)

    monkeypatch.setattr(FakePipeline, "stream_results", stream_during_export)
    monkeypatch.setattr(mot, "write_mot", write_during_tracking)
    for name in "ab":
        write_clip(Path(f"v/{name}.mp4"))
    assert hvx_command("input=v", "output=out", "export=mot") is None
    assert Path("out/a/mot.txt").read_text() == Path("out/b/mot.txt").read_text() != ""
    with lock_directory(Path("out/a")):
        pass


def test_video_that_kills_the_process_does_not_block_others(hvx_command, monkeypatch):
    stream = FakePipeline.stream_results

    def exit_on_small_frame(self, read, **keys):
        if next(read(0)).shape[1] == 32:
            sys.exit("killed")
        return stream(self, read, **keys)

    monkeypatch.setattr(FakePipeline, "stream_results", exit_on_small_frame)
    for name, height in zip("abc", (32, 48, 48), strict=True):
        write_clip(Path(f"v/{name}.mp4"), height=height)
    before = set(threading.enumerate())
    for _ in range(3):
        assert hvx_command("input=v", "output=out", "export=[]") == "killed"
        for thread in set(threading.enumerate()) - before:
            thread.join(1)
    assert {path.parent.name for path in Path("out").glob("*/summary.json")} == {"b", "c"}


def test_corpus_run_leaks_no_frames_threads_or_file_descriptors(hvx_command):
    def count_open_resources():
        gc.collect()
        frames = sum(type(item) is Frame for item in gc.get_objects())
        files = os.listdir("/dev/fd") if os.name == "posix" else []  # noqa: PTH208
        return frames, threading.active_count(), len(files)

    for n in range(8):
        write_clip(Path(f"v/{n}.mp4"), 60, n)
    create_files("out/3/summary.json")
    before = count_open_resources()
    assert "conflicts with an output" in hvx_command("input=v", "output=out", "export=[]")
    assert all(
        actual <= initial for actual, initial in zip(count_open_resources(), before, strict=True)
    )


def test_repeated_signal_does_not_interrupt_requeue():
    calls = []

    def requeue_job(*_):
        calls.append(1)
        if len(calls) == 1:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, requeue_job)
    ignore_repeated_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
    assert calls == [1]


def test_detections_directory_is_matched_by_video_name(hvx_command):
    Path("boxes/day").mkdir(parents=True)
    for n, name in enumerate(["a.1", "day/a.1", "b"]):
        write_clip(Path(f"v/{name}.mp4"), 2)
        if name != "b":
            Path(f"boxes/{name}.txt").write_text(f"1,-1,{n + 1},5,10,20,1")
    assert "b.txt" in hvx_command("input=v", "detections=boxes", "export=[]")
    assert hvx.load("outputs/a.1").fingerprint != hvx.load("outputs/day/a.1").fingerprint


@pytest.mark.parametrize("visible", [None, "2,3"])
def test_local_jobs_use_visible_gpus_round_robin(monkeypatch, visible):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    devices = []
    for job, device in enumerate(["auto", "cuda", "auto", "cpu"]):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        devices.append(assign_device(device, job, visible))
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
    assert devices == ["cuda:0", "cuda:1", "cuda:0", "cpu"]


@pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX signals")
def test_local_launcher_runs_real_pipeline_and_reports_invalid_video():
    write_clip(Path("my videos/a.mp4"), 4)
    Path("my videos/b.mp4").write_text("text")
    keys = ["input=my videos", "output=o [1]", "preset=paper", "detector.model=null", "export=[]"]
    launch = ["-m", "shards=2", "shard=range(2)", "hydra/launcher=local"]
    command = [sys.executable, "-m", "hvx.run", *launch, *keys]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "b.mp4 is not a video" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
    assert len(hvx.load("o [1]/a")) == 4
    job_logs = [path.read_text() for path in Path("o [1]/.logs").rglob("*.out")]
    assert len(job_logs) == 2
    assert "Warning" not in "".join([process.stderr, *job_logs])


FAKE_SLURM_COMMANDS = {
    "sbatch": 'SLURM_JOB_ID=7 bash "$1" > job.log 2>&1 & echo Submitted batch job 7',
    "srun": 'while [ "$2" != -u ]; do shift; done; exec "$@"',
    "sacct": r"printf 'JobID|State|NodeList\n7|COMPLETED|node\n'",
}


@pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX signals")
@pytest.mark.parametrize("launcher", ["basic", "slurm"])
def test_multirun_prints_no_warning(hvx_command, monkeypatch, tmp_path, launcher):
    assert hvx_command(f"input={write_clip(Path('a.mp4'), 2)}", "export=[]") is None
    for name, script in FAKE_SLURM_COMMANDS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONWARNINGS", "default::DeprecationWarning")
    arguments = ["-m", "input=outputs/a", "export=mot", f"hydra/launcher={launcher}"]
    command = [sys.executable, "-m", "hvx.run", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    output = process.stderr + (Path("job.log").read_text() if launcher == "slurm" else "")
    assert "wrote mot.txt" in output
    assert "Warning" not in output


def test_status_escapes_name_that_is_not_utf8(hvx_command, capsys):
    create_files(os.fsdecode(b"out/caf\xe9/.lock"))
    assert hvx_command("output=out", main=status.main) is None
    assert "pending caf\\udce9" in capsys.readouterr().out
