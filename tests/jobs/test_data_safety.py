"""Killed processes, full disks, concurrent runs, and inputs that change after a run."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from fake_models import FakePipeline, command_fixture, read_files, truncate_file, write_clip  # noqa: F401

import hvx
import hvx.corrections.mask_corrector  # before FakePipeline replaces hvx.pipeline
from hvx.errors import HvxError
from hvx.jobs.result_directory import lock_directory
from hvx.results.store import STORE_FILENAME, Store
from hvx.video.source import VideoSource

pytestmark = pytest.mark.usefixtures("hvx_command")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks a process with threads")

EXPORTS = ["davis", "mots", "coco"]
RESULT = Path("outputs/clip")


def run_in_child_process(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def assert_equal_results(directory, expected_directory):
    actual, expected = hvx.load(directory), hvx.load(expected_directory)
    assert actual.labels().equal(expected.labels())
    assert (actual.people, actual.shots, actual.times()) == (
        expected.people,
        expected.shots,
        expected.times(),
    )
    assert read_files(Path(directory)) == read_files(Path(expected_directory))


def count_c_calls(function, trigger_index=None, callback=None):
    """Count the C calls that hvx makes, and run `callback` at call number `trigger_index`."""
    counter, package = itertools.count(), str(Path(hvx.__file__).parent)

    def count_call(frame, event, _):
        if (
            event == "c_call"
            and frame.f_code.co_filename.startswith(package)
            and next(counter) == trigger_index
        ):
            callback()

    sys.setprofile(count_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(counter)


@needs_fork
def test_killed_runs_resume_to_the_uninterrupted_result():
    clip = write_clip(Path("clip.mp4"), 60)
    extractor = hvx.Extractor(start=0.3)
    extractor(clip, output="uninterrupted", export=EXPORTS)
    tracking_calls = count_c_calls(lambda: extractor(clip, output="counted"))
    export_calls = count_c_calls(lambda: extractor(clip, output="counted", export=EXPORTS))
    rng, stops = random.Random(0), set()
    for trial in range(20):
        output = Path(f"killed{trial}")
        call_index = (
            rng.randrange(tracking_calls)
            if trial < 14
            else tracking_calls + rng.randrange(export_calls)
        )
        # The delay lets SIGKILL arrive during an SQLite write.
        timer = threading.Timer(rng.uniform(0, 0.002), lambda: signal.raise_signal(signal.SIGKILL))

        def extract_until_killed(output=output, call_index=call_index, timer=timer):
            count_c_calls(
                lambda: extractor(clip, output=output, export=EXPORTS), call_index, timer.start
            )
            signal.raise_signal(signal.SIGKILL)

        assert run_in_child_process(extract_until_killed) == -signal.SIGKILL
        directory, stop = output / "clip", 3
        if (directory / STORE_FILENAME).exists():
            stop = hvx.load(directory, partial=True).stop
        if stop < 60:
            assert not (directory / "summary.json").exists()
            with pytest.raises(HvxError):
                hvx.load(directory)
        visible = {name: data for name, data in read_files(directory).items() if name[0] != "."}
        assert visible.items() <= read_files(Path("uninterrupted/clip")).items()
        assert len(list(directory.glob("davis/*"))) in (0, 57)

        FakePipeline.instances[0].chunk_starts.clear()
        extractor(clip, output=output, export=EXPORTS)
        assert FakePipeline.instances[0].chunk_starts == list(range(stop, 60, 8))
        assert_equal_results(directory, "uninterrupted/clip")
        stops.add(stop)
    assert len(stops) >= 4


@needs_fork
@pytest.mark.parametrize("limit", [1000, 50_000, 70_000])
def test_full_disk_gives_one_line_error_and_run_resumes(hvx_command, limit):
    import resource

    write_clip(Path("clip.mp4"), 300)
    arguments = "input=clip.mp4", "export=coco"

    def run_with_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        error = hvx_command(*arguments)
        os._exit(0 if "disk" in error and "\n" not in error else 1)

    assert run_in_child_process(run_with_file_size_limit) == 0
    assert not (RESULT / "coco.json").exists()
    assert hvx_command(*arguments) is None
    assert hvx_command(*arguments, "output=unlimited") is None
    assert_equal_results(RESULT, "unlimited/clip")


def test_transient_read_error_commits_no_truncated_chunk(monkeypatch):
    clip, read = write_clip(Path("clip.mp4"), 30), VideoSource.read

    def read_until_error(self, start, stop):
        yield from itertools.islice(read(self, start, stop), 19)
        raise OSError("the file server is unreachable")

    with monkeypatch.context() as patch, pytest.raises(HvxError, match="file server"):
        patch.setattr(VideoSource, "read", read_until_error)
        hvx.extract(clip, output="outputs")
    assert hvx.load(RESULT, partial=True).stop == 16
    assert hvx.extract(clip, output="outputs").labels().equal(hvx.extract(clip).labels())


@needs_fork
def test_result_directory_lock_excludes_second_run(hvx_command):
    write_clip(Path("clip.mp4"))
    context = multiprocessing.get_context("fork")
    lock_acquired = context.Event()

    def hold_lock():
        with lock_directory(RESULT):
            lock_acquired.set()
            signal.pause()

    other_process = context.Process(target=hold_lock, daemon=True)
    other_process.start()
    assert lock_acquired.wait(30)
    assert "another run is working" in hvx_command("input=clip.mp4")
    other_process.kill()
    other_process.join()
    assert hvx_command("input=clip.mp4") is None


def test_finished_video_is_skipped_even_after_a_move(hvx_command):
    write_clip(Path("clip.mp4"))
    hvx_command("input=clip.mp4")
    modification_times = {path: path.stat().st_mtime_ns for path in RESULT.glob("[!.]*")}
    assert hvx_command("input=clip.mp4", "device=cpu", "overwrite=true") is None
    assert modification_times == {path: path.stat().st_mtime_ns for path in RESULT.glob("[!.]*")}
    Path("moved").mkdir()
    Path("clip.mp4").rename("moved/clip.mp4")
    assert hvx_command("input=moved/clip.mp4") is None
    assert len(FakePipeline.instances) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed=0, not 1"),
        ("smooth.iterations=9", "smooth.iterations="),
        ("start=0.2", "different start="),
        ("end=1", "different end="),
        ("detections=boxes.txt", "different detections="),
        ("device=cpu", "a different source"),
    ],
)
def test_changed_run_needs_overwrite_which_removes_old_exports(hvx_command, change, message):
    clip = write_clip(Path("clip.mp4"))
    Path("boxes.txt").write_text("1,-1,5,5,10,20,1\n")
    hvx_command("input=clip.mp4", "export=[davis,mots,review]")
    (RESULT / "my notes.txt").write_text("mine")
    before = read_files(RESULT, skip=[".lock"])
    if "source" in message:
        original_stat = clip.stat()
        os.utime(
            write_clip(clip, seed=1), ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns)
        )
    assert message in hvx_command("input=clip.mp4", change)
    assert read_files(RESULT, skip=[".lock"]) == before
    assert hvx_command("input=clip.mp4", change, "overwrite=true", "export=mot") is None
    assert read_files(RESULT).keys() == {"mot.txt", "my notes.txt"}


def test_content_of_settings_file_is_part_of_the_fingerprint(hvx_command):
    write_clip(Path("clip.mp4"))
    Path("bank").write_text("one")
    assert hvx_command("input=clip.mp4", "templates.bank=bank", "export=[]") is None
    Path("bank").write_text("two")
    assert "different file as templates.bank" in hvx_command(
        "input=clip.mp4", "templates.bank=bank"
    )


def test_overwrite_that_cannot_start_keeps_the_old_result(hvx_command, monkeypatch):
    def fail_to_load(*_, **__):
        raise HvxError("cannot download the weights")

    write_clip(Path("clip.mp4"))
    hvx_command("input=clip.mp4")
    before = read_files(RESULT, skip=[".lock"])
    monkeypatch.setattr(FakePipeline, "stream_results", fail_to_load)
    assert "weights" in hvx_command("input=clip.mp4", "seed=1", "overwrite=true")
    assert read_files(RESULT, skip=[".lock"]) == before


def test_export_never_overwrites_source_or_result(hvx_command):
    write_clip(Path("clip.mp4"))
    hvx_command("input=clip.mp4", "export=davis")
    shutil.copytree(RESULT / "davis", "mine/clip/davis")
    assert "contains the input" in hvx_command("input=mine/clip/davis", "output=mine/clip")
    write_clip(Path("alpha.mp4"), 2)
    assert "reserved for an export" in hvx_command("input=alpha.mp4", f"output={RESULT}")
    assert len(list(Path("mine/clip/davis").iterdir())) == 20


def test_damaged_store_is_replaced_only_with_overwrite(hvx_command):
    write_clip(Path("clip.mp4"))
    hvx_command("input=clip.mp4", "export=[]")
    truncate_file(RESULT / STORE_FILENAME)
    assert "is damaged" in hvx_command("input=clip.mp4")
    assert hvx_command("input=clip.mp4", "overwrite=true") is None


def test_truncated_video_keeps_decoded_frames(hvx_command):
    complete = hvx.extract(write_clip(Path("clip.mkv"), 60))
    truncate_file(Path("clip.mkv"))
    for _ in range(2):
        error = hvx_command("input=clip.mkv", "export=[overlay,davis]")
        partial_result = hvx.load(RESULT, partial=True)
        assert f"at frame {partial_result.stop}" in error
    assert 20 < partial_result.stop < 60
    assert partial_result.labels(0, partial_result.stop - 8).equal(
        complete.labels(0, partial_result.stop - 8)
    )
    assert len(list(RESULT.glob("davis/*"))) == partial_result.stop
    assert json.loads((RESULT / "summary.json").read_text())["complete"] is False
    with pytest.raises(HvxError, match="partial=True"):
        hvx.load(RESULT)


def read_mot_ids():
    return {int(line.split(",")[1]) for line in (RESULT / "mot.txt").read_text().splitlines()}


def test_later_exports_load_no_model_and_verify_the_source(hvx_command):
    write_clip(Path("clip.mp4"))
    hvx_command("input=clip.mp4", "export=[]", "seed=4")
    Path("clip.mp4").rename("moved.mp4")
    assert hvx_command(f"input={RESULT}", "export=mot", "people=2") is None
    assert read_mot_ids() == {2}
    assert hvx_command(f"input={RESULT}", "export=mot") is None
    assert read_mot_ids() == {1, 2}
    assert "person_id=9" in hvx_command(f"input={RESULT}", "export=mot", "people=9")
    assert "source=" in hvx_command(f"input={RESULT}")
    write_clip(Path("clip.mp4"), seed=1)
    assert "not the source video" in hvx_command(f"input={RESULT}")
    assert hvx_command(f"input={RESULT}", "source=moved.mp4") is None
    assert hvx_command(f"input={RESULT}", "export=crops") is None
    assert "settings are fixed" in hvx_command(f"input={RESULT}", "preset=paper")
    assert "written to the result directory" in hvx_command(f"input={RESULT}", "output=elsewhere")
    assert len(FakePipeline.instances) == 1


def test_revision_change_updates_or_removes_stale_exports(hvx_command):
    write_clip(Path("clip.mp4"))
    Path("fix.json").write_text('[{"drop": 1}]')
    hvx_command("input=clip.mp4", "export=[mot,davis]")
    original = read_files(RESULT)
    assert hvx_command(f"input={RESULT}", "prompts=fix.json", "export=davis") is None
    assert read_mot_ids() == {2}
    assert [p["id"] for p in json.loads((RESULT / "summary.json").read_text())["people"]] == [2]
    hvx.extract(RESULT, revision=0)
    assert read_files(RESULT) == original
    assert hvx_command(f"input={RESULT}", "revision=1", "export=[]") is None
    assert read_files(RESULT) == {}
    with closing(Store(RESULT / STORE_FILENAME)) as store:
        assert store.get_applied_entries() == [{"drop": 1}]


def test_export_warns_if_correction_removes_selected_id(hvx_command, capsys):
    write_clip(Path("clip.mp4"))
    Path("fix.json").write_text('[{"merge": [1, 2]}]')
    hvx_command("input=clip.mp4", "export=mot", "people=2")
    assert hvx_command(f"input={RESULT}", "prompts=fix.json") is None
    assert "mot was made for people=[2], but the ids [2] no longer exist" in capsys.readouterr().err


def test_peak_memory_is_independent_of_frame_count():
    extractor, peaks = hvx.Extractor(export=["mots", "coco"]), []
    for frames in (8, 80, 800):
        clip = write_clip(Path(f"{frames}.mp4"), frames, width=160, height=120)
        tracemalloc.start()
        extractor(clip, output="outputs")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Holding each frame's mask or pixels would add megabytes.
    assert peaks[2] < peaks[1] + 300_000
