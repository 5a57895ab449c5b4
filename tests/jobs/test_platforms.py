"""Other platforms: low memory, file systems without locks, Windows and Slurm."""

import errno
import os
import sys
from pathlib import Path

import av
import pytest
import torch
from fake_models import FakePipeline, command_fixture, write_clip  # noqa: F401
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import hvx
from hvx.errors import translate_memory_errors
from hvx.results import database
from hvx.results.store import Header, Store
from hvx.settings.pipeline import CONFIG_DIRECTORY
from hvx.video.encoding.encoder import VideoEncoder

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def exhaust_torch_allocator(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_python_allocator(*_, **__):
    bytearray(2**60)


def raise_ffmpeg_enomem(*_, **__):
    av.error.err_check(-errno.ENOMEM)


def raise_enomem(*_, **__):
    """The message depends on the locale, so only the errno identifies the error."""
    raise OSError(errno.ENOMEM, "Nicht genügend Hauptspeicher verfügbar")


def raise_dlopen_error(*_, **__):
    raise ImportError("libtorch_cpu.so: failed to map segment from shared object")


def raise_thread_start_error(*_, **__):
    raise RuntimeError("can't start new thread")


def raise_openvino_allocation_error(*_, **__):
    """The message of OpenVINO's CPU plugin under `ulimit -v`."""
    raise RuntimeError(
        "Exception from src/inference/src/cpp/core.cpp:117:\n"
        "Check 'ptr' failed at src/plugins/intel_cpu/src/cpu_memory.cpp:257:\n"
        "Failed to allocate 67108864 bytes of memory\n"
    )


def raise_during_cleanup_after_memory_error(*_, **__):
    try:
        exhaust_python_allocator()
    finally:
        raise AttributeError("the buffer was not initialized")


@pytest.mark.parametrize(
    "raise_error",
    [
        *(
            exhaust_torch_allocator,
            exhaust_python_allocator,
            raise_ffmpeg_enomem,
            raise_thread_start_error,
        ),
        *(raise_enomem, raise_dlopen_error),
        *(raise_openvino_allocation_error, raise_during_cleanup_after_memory_error),
    ],
)
@pytest.mark.parametrize(
    "target",
    [(FakePipeline, "__init__"), (FakePipeline, "stream_results"), (VideoEncoder, "write_frame")],
)
def test_allocation_failure_gives_one_line_error(
    hvx_command, monkeypatch, capsys, target, raise_error
):
    clip = write_clip(Path("v/clip.mp4"), 2)
    monkeypatch.setattr(*target, raise_error)
    with pytest.raises(hvx.HvxError, match="insufficient memory"):
        hvx.extract(clip, output="api", export="overlay")
    error = hvx_command("input=v")
    assert "insufficient memory" in error
    assert "\n" not in error
    assert "Traceback" not in capsys.readouterr().err


def test_gpu_memory_error_is_detected_by_type():
    with pytest.raises(hvx.HvxError, match="use device=cpu"), translate_memory_errors("track"):
        raise torch.OutOfMemoryError


def test_errno_takes_precedence_over_the_message():
    with pytest.raises(FileNotFoundError), translate_memory_errors("track"):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), "out of memory.mp4")


def test_codec_error_gives_one_line_error(hvx_command, monkeypatch):
    """libvpx reports an allocation failure as EINVAL."""
    monkeypatch.setattr(
        VideoEncoder, "write_frame", lambda *_, **__: av.error.err_check(-errno.EINVAL)
    )
    error = hvx_command(f"input={write_clip(Path('clip.mp4'), 2)}", "export=[overlay,mot]")
    assert error.startswith("error: overlay was not made: the video codec failed (")
    assert Path("outputs/clip/mot.txt").exists()


@needs_posix
def test_run_without_lock_support_is_rejected_and_leaves_no_lock(hvx_command, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    write_clip(Path("clip.mp4"), 2)
    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", raise_enosys)
        assert "has no locks" in hvx_command("input=clip.mp4")
        assert "has no locks" in hvx_command("-m", "input=clip.mp4")
    assert hvx_command("input=clip.mp4") is None


@needs_posix
@pytest.mark.parametrize("name", [r"\\server\share\a b\v.sqlite", r"C:\50%25 ?#\v.sqlite"])
def test_windows_path_reaches_sqlite_unchanged(hvx_command, name):
    """On POSIX these are file names, which SQLite opens only if no character is altered."""
    Store.create("created", Header(4, 4, 25)).close()
    Path("created").rename(name)
    assert database._open_existing_file(name).execute(
        "SELECT count(*) FROM revisions"
    ).fetchall() == [(1,)]


def test_store_opens_path_with_two_leading_slashes(tmp_path):
    Store.create(tmp_path / "v.sqlite", Header(4, 4, 25)).close()
    assert Store(f"{os.sep * (os.name == 'posix')}{tmp_path}/v.sqlite").header.width == 4


@needs_posix
def test_slurm_script_requests_requeue(tmp_path):
    from submitit.slurm.slurm import _make_sbatch_string

    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        launcher = compose("config", ["hydra/launcher=slurm"], True).hydra.launcher
    parameters = OmegaConf.to_container(launcher.additional_parameters)
    assert "#SBATCH --requeue\n" in _make_sbatch_string(
        "x", tmp_path, additional_parameters=parameters
    )
