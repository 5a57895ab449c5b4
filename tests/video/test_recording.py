"""Cameras and streams as input, and frames in memory with output=."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path
from threading import Event

import av
import numpy as np
import pytest
import torch
from fake_models import FakePipeline, command_fixture, draw_frame  # noqa: F401
from PIL import Image
from recording_checks import (
    assert_no_secrets,
    assert_recorded_frames,
    draw_frames,
    get_recording_path,
    get_result_directory,
    read_pixels,
)
from stream_server import encode_stream, serve_stream

import hvx
from hvx.video import capture
from hvx.video.capture import parse_live_source, recorder
from hvx.video.loading import open_source

pytestmark = pytest.mark.usefixtures("hvx_command")
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.fixture(autouse=True)
def _disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_stream_result_equals_offline_result_of_its_recording(hvx_command, capfd):
    with serve_stream(encode_stream(35, has_audio=True)) as url:
        assert hvx_command(f"input={url}", "hydra.output_subdir=.hydra") is None
    log, directory = capfd.readouterr(), get_result_directory()
    assert "http://*** has ended; recorded 35 frames, 3.5 s" in log.err
    assert Path(".hydra/overrides.yaml").exists()
    assert_no_secrets(log)
    assert_recorded_frames(range(35))
    recorded, expected = hvx.load(directory), hvx.extract(get_recording_path(directory))
    assert recorded.labels().equal(expected.labels())
    assert (recorded.fingerprint, recorded.fps) == (expected.fingerprint, 10)
    assert recorded.times() == expected.times() == pytest.approx(np.arange(35) / 10)

    shutil.move(directory, "moved")
    assert hvx.load("moved").source == str(
        Path("moved", get_recording_path(directory).name).absolute()
    )
    assert hvx_command("input=moved", "export=[hide,frames,coco]") is None
    with av.open("moved/hide.mp4") as container:
        times = [f.time for f in container.decode(audio=0) if f.to_ndarray().max() > 0.1]
    assert (times[0], times[-1]) == pytest.approx((1, 3.5), abs=0.1)


def test_tracking_can_reread_frames_of_growing_recording(hvx_command, monkeypatch):
    has_tracked, stream_results, reread_frames = Event(), FakePipeline.stream_results, {}

    def stream_and_reread(self, read, reread, **options):
        for chunk in stream_results(self, read, **options):
            has_tracked.set()
            reread_frames.setdefault(chunk.stop - 3, next(reread(chunk.stop - 3)))
            yield chunk

    monkeypatch.setattr(FakePipeline, "stream_results", stream_and_reread)
    # The second part restarts the timestamps and has a larger frame size.
    second_part = encode_stream(20, first_number=40, has_audio=True, size=(128, 96))
    with serve_stream(encode_stream(40, has_audio=True), has_tracked, second_part) as url:
        assert hvx_command(f"input={url}", "export=[]") is None
    video = open_source(get_recording_path(), read_options={"size": [64, 48]})
    frames = torch.stack([frame.pixels for frame in video.read()])
    assert (frames.shape, len(reread_frames)) == ((60, 3, 48, 64), 8)
    assert all(frame.equal(frames[number]) for number, frame in reread_frames.items())
    assert hvx.load(get_result_directory()).times() == pytest.approx(np.arange(60) / 10)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_recording_keeps_the_size_of_each_frame(hvx_command, monkeypatch, is_deferred):
    def fail_to_load(*_):
        raise hvx.HvxError("there are no weights")

    sizes = [(160, 90), (640, 360), (270, 480), (160, 90)]
    parts = [encode_stream(12, 12 * index, size=size) for index, size in enumerate(sizes)]
    with serve_stream(*parts) as url, monkeypatch.context() as patch:
        if is_deferred:
            patch.setattr(FakePipeline, "__init__", fail_to_load)
        error = hvx_command(f"input={url}")
    if is_deferred:
        error = hvx_command(f"input={get_result_directory()}")
    assert error is None
    with av.open(get_recording_path()) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert [frame.shape[1::-1] for frame in frames] == [size for size in sizes for _ in range(12)]
    for index, frame in enumerate(frames):
        assert np.abs(frame.astype(int) - draw_frame(index, 0, *sizes[index // 12])).mean() < 4
    # The portrait frames are letterboxed: the green bar stays a sixth of 9/16 of the height wide.
    volumes = hvx.load(get_result_directory())
    assert (volumes.width, volumes.height) == (640, 360)
    assert volumes.fingerprint == hvx.extract(get_recording_path()).fingerprint
    overlay = open_source(get_result_directory() / "overlay.mp4")
    assert (overlay.width, overlay.height, overlay.frame_count) == (640, 360, 48)
    bar_width = (volumes.labels()[30, volumes.height * 3 // 4] > 0).sum()
    assert bar_width == pytest.approx(volumes.height * 9 / 16 / 6, abs=3)
    video = open_source(get_recording_path())
    assert (video.width, video.height) == (640, 360)
    assert next(video.read(40)).pixels.equal(read_pixels(get_recording_path())[40])


@pytest.mark.parametrize("load_fails", [False, True])
def test_recording_continues_while_models_load(hvx_command, monkeypatch, capfd, load_fails):
    is_loading, initialize = Event(), FakePipeline.__init__

    def load_slowly(self, *arguments):
        is_loading.set()
        if load_fails:
            raise hvx.HvxError("there are no weights")
        wait_until(lambda: open_source(get_recording_path()).frame_count == 50)
        initialize(self, *arguments)

    with (
        serve_stream(encode_stream(30), is_loading, encode_stream(20, 30)) as url,
        monkeypatch.context() as patch,
    ):
        patch.setattr(FakePipeline, "__init__", load_slowly)
        error = hvx_command(f"input={url}", "seed=3", "export=[]")
    if load_fails:
        assert "still recording, but not tracking: there are no weights" in capfd.readouterr().err
        assert f"hvx input={get_result_directory()} finishes" in error
        error = hvx_command(f"input={get_result_directory()}", "export=[]")
    assert error is None
    assert_recorded_frames(range(50))
    assert (
        hvx.load(get_result_directory())
        .labels()
        .equal(hvx.extract(get_recording_path(), seed=3).labels())
    )


@pytest.mark.parametrize(
    ("parts", "cause"), [(["stall"], "sent no video frame for 2 s"), ([1, "reset"], "failed (")]
)
def test_source_failure_keeps_recorded_frames(hvx_command, monkeypatch, capfd, parts, cause):
    monkeypatch.setattr(recorder, "STALL_TIMEOUT_SECONDS", 2 if parts == ["stall"] else 10)
    with serve_stream(encode_stream(30), *parts) as url:
        error = hvx_command(f"input={url}")
    assert error.startswith(f"error: http://*** {cause}")
    assert error.endswith(
        f"the 3.0 s before that are a complete result, in {get_result_directory()}"
    )
    assert_no_secrets(error, capfd.readouterr())
    assert_recorded_frames(range(30))
    assert (
        len(hvx.load(get_result_directory()))
        == open_source(get_result_directory() / "overlay.mp4").frame_count
        == 30
    )


def test_interrupted_tracking_resumes_from_recording(hvx_command, monkeypatch, capfd):
    stream_results = FakePipeline.stream_results

    def stream_and_interrupt(self, *arguments, **options):
        yield next(stream_results(self, *arguments, **options))
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
        signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with serve_stream(encode_stream(40), "stall") as url, monkeypatch.context() as patch:
        patch.setattr(FakePipeline, "stream_results", stream_and_interrupt)
        assert hvx_command(f"input={url}") == 130
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert (
        f"stopped; hvx input={get_result_directory()} finishes the result" in capfd.readouterr().err
    )
    assert hvx_command(f"input={get_result_directory()}") is None
    assert FakePipeline.instances[-1].chunk_starts[0] == 8
    assert (
        hvx.load(get_result_directory()).labels().equal(hvx.extract(get_recording_path()).labels())
    )


def test_end_limits_recording_and_overwrite_keeps_recordings(hvx_command, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    with serve_stream(encode_stream(30), "stall") as url:
        assert hvx_command(f"input={url}", "end=1.5", "export=[]") is None
        second = hvx.extract(url, output="outputs", end=0.1, overwrite=True)
    assert (len(hvx.load("outputs/http-now")), len(second)) == (15, 1)
    assert second.folder.name == "http-now-2"
    assert_no_secrets()
    data = (path := get_recording_path(second.folder)).read_bytes()
    assert hvx_command(f"input={path}", "seed=5", "overwrite=true") is None
    assert hvx.load(second.folder).fingerprint != second.fingerprint
    assert path.read_bytes() == data


def test_recording_applies_rotation_and_sample_aspect_ratio(hvx_command):
    def set_display_geometry(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    Path("rotated.mkv").write_bytes(
        data := encode_stream(5, setup=set_display_geometry, format="matroska")
    )
    with serve_stream(data) as url:
        assert hvx_command(f"input={url}", "export=[]") is None
    recorded = read_pixels(get_recording_path()).float()
    assert recorded.shape == (5, 3, 128, 48)
    assert (recorded - read_pixels("rotated.mkv")).abs().mean() < 4


def test_frames_without_timestamps_use_arrival_time(hvx_command):
    parts = []
    for number in range(12):
        Image.fromarray(draw_frame(number)).save(jpeg := io.BytesIO(), "jpeg", quality=95)
        header = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
        parts += [header.encode() + jpeg.getvalue() + b"\r\n", 0.2]
    with serve_stream(*parts, content_type="multipart/x-mixed-replace;boundary=b") as url:
        assert hvx_command(f"input={url}", "export=[]") is None
    assert_recorded_frames(range(12))
    assert np.median(np.diff(hvx.load(get_result_directory()).times())[-5:]) == pytest.approx(
        0.2, abs=0.08
    )


def test_camera_opens_with_ffmpeg_input_format(hvx_command, monkeypatch):
    monkeypatch.setitem(capture.CAMERA_FORMATS, "lavfi", "a test")
    assert hvx_command("input=lavfi:color=red:s=65x49:r=30", "end=1") is None
    assert get_result_directory().name.startswith("camera-")
    recorded = read_pixels(get_recording_path()).float()
    assert (recorded.shape, hvx.load(get_result_directory()).fps) == ((30, 3, 50, 66), 30)
    assert recorded.mean((0, 2, 3)).tolist() == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/dev/video2?video_size=1280x720", ("v4l2", "/dev/video2", {"video_size": "1280x720"})),
        ("v4l2:/dev/door", ("v4l2", "/dev/door", {})),
        ("avfoundation:0:1", ("avfoundation", "0:1", {})),
        ("dshow:video=Integrated Camera", ("dshow", "video=Integrated Camera", {})),
        (" 'RTSP://a:b/c@d?e=f' ", (None, "rtsp://a:b/c@d?e=f", {})),
        ("C:/clips/a.mp4", None),
        ("cam:1.mp4", None),
    ],
)
def test_parse_live_source_recognizes_cameras_and_urls(text, expected):
    source = parse_live_source(text)
    assert (source and (source.format, source.address, source.options)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["input=URL"], "http://*** failed (Server returned 401"),
        (["URL"], "did you mean input=http://***"),
        (["--input=URL"], "is not a flag"),
        (["imput=URL"], "did you mean input"),
        (["input=URL", "-m", "seed=1,2"], "leave out -m"),
        (["input=URL", "start=1"], "record it first"),
        (["input=URL", "end=0"], "nothing to record"),
        (["input=URL", "export=composite", "background=URL"], "background"),
        (["input=list.txt"], "http://*** in list.txt is not a file"),
        (['input="${oc.env:CAMERA}"'], "401"),
        (
            ["input=dshow:video=x" if sys.platform != "win32" else "input=v4l2:x"],
            "is a camera address for",
        ),
    ],
)
def test_cli_errors_mask_secrets(hvx_command, monkeypatch, capfd, arguments, message):
    with serve_stream(status=401) as url:
        monkeypatch.setenv("CAMERA", url)
        Path("list.txt").write_text(url)
        error = hvx_command(*(argument.replace("URL", url) for argument in arguments))
    Path("list.txt").unlink()
    assert message in error
    assert not list(Path().glob("outputs/*"))
    assert_no_secrets(error, capfd.readouterr())


def test_api_errors_mask_secrets():
    with serve_stream(status=404) as url:
        for options, message in (({}, "output="), ({"output": "out"}, "404")):
            with pytest.raises(hvx.HvxError, match=message) as caught:
                hvx.extract(url + "x" * 300, **options)
            assert_no_secrets(caught.value, caught.value.__context__)


SUBPROCESS_SCRIPT = """
import sys, types, fake_models, hvx.run
from hvx.video.capture import recorder
sys.modules["hvx.pipeline"] = types.SimpleNamespace(Pipeline=fake_models.FakePipeline)
# On a loaded machine, the default timeout would end the recording before the signal does.
recorder.STALL_TIMEOUT_SECONDS = 50
hvx.run.main()
"""


@requires_posix
@pytest.mark.parametrize("stop_method", ["Ctrl-C", "kill"])
def test_signal_keeps_recorded_frames(hvx_command, stop_method):
    def is_tracking():
        stores = list(Path().glob("outputs/*/volumes.sqlite"))
        return stores and len(hvx.load(stores[0], partial=True)) >= 16

    with serve_stream(encode_stream(40), "stall") as url:
        process = subprocess.Popen(
            [sys.executable, "-c", SUBPROCESS_SCRIPT, f"input={url}", "seed=3"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        wait_until(is_tracking)
        os.killpg(process.pid, signal.SIGINT if stop_method == "Ctrl-C" else signal.SIGKILL)
        assert_no_secrets(process.communicate(timeout=60))
    # The sender's last few frames are in FFmpeg's parser and decoder until more follow.
    count = open_source(get_recording_path()).frame_count
    assert count >= (35 if stop_method == "Ctrl-C" else 30)
    assert_recorded_frames(range(count))
    if stop_method == "kill":
        assert hvx_command(f"input={get_result_directory()}") is None
    else:
        assert process.returncode == 0
    assert json.loads((get_result_directory() / "summary.json").read_text())["frames"] == count
    assert (
        hvx.load(get_result_directory())
        .labels()
        .equal(hvx.extract(get_recording_path(), seed=3).labels())
    )
    assert (get_result_directory() / "overlay.mp4").exists()


@pytest.mark.parametrize(
    ("fps", "count"), [(None, 12), (29.97, 12), ("1/5", 3), (2000, 9), (24, 1)]
)
def test_in_memory_frames_are_saved_losslessly(fps, count):
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (count, 3, 33, 47), generator=generator, dtype=torch.uint8)
    saved, in_memory = hvx.extract(frames, output="out", fps=fps), hvx.extract(frames, fps=fps)
    assert read_pixels(saved.source).equal(frames)
    assert saved.labels().equal(in_memory.labels())
    assert [saved.fps, *saved.times()] == pytest.approx(
        [in_memory.fps, *in_memory.times()], rel=1e-5
    )


def test_identical_frames_reuse_result_directory(hvx_command):
    extractor, frames = hvx.Extractor(output="out"), draw_frames(range(12))
    first, other = extractor(frames), extractor(frames.flip(0))
    assert extractor(iter(frames), export="mot").folder == first.folder != other.folder
    assert FakePipeline.instances[0].chunk_starts == [0, 8, 0, 8]
    assert {path.absolute() for path in Path("out").iterdir()} == {first.folder, other.folder}
    shutil.move(first.folder, "moved")
    assert hvx_command("input=moved") is None
    assert open_source("moved/overlay.mp4").frame_count == 12


def test_failing_iterator_saves_preceding_frames():
    def read_camera():
        yield from draw_frames(range(5))
        raise OSError("unplugged")

    with pytest.raises(OSError, match="unplugged") as caught:
        hvx.extract(read_camera(), output="out")
    [path] = Path("out").glob("*/*.mp4")
    assert caught.value.__notes__ == [f"the first 5 frames are saved as {path}"]
    assert read_pixels(path).equal(draw_frames(range(5)))
