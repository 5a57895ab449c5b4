"""The command's keys and messages."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from fake_models import FakePipeline, command_fixture, read_files, write_clip  # noqa: F401
from hydra import compose, initialize_config_dir

import hvx
from hvx.config import Config, build_config, list_presets, load_config
from hvx.exports import EXPORTS
from hvx.jobs import progress
from hvx.jobs.result_directory import get_versions
from hvx.settings.pipeline import CONFIG_DIRECTORY


@pytest.mark.parametrize("preset", list_presets())
def test_load_config_matches_hydra_compose(preset):
    overrides = [f"preset={preset}", "smooth.iterations=7", "export=[mot,coco]"]
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        config = load_config(overrides=overrides)
        assert config == build_config(Config, compose("config", overrides))
    assert config == load_config(preset, {"smooth": {"iterations": 7}, "export": ["mot", "coco"]})


def test_default_run_writes_only_result_files(hvx_command, tmp_path):
    write_clip(tmp_path / "clip.mp4")
    assert hvx_command("input=clip.mp4", "start=0.5", "end=0:01.5", "seed=3") is None
    files = {path.as_posix() for path in Path().rglob("[!.]*") if ".hvx" not in path.parts}
    result_files = {
        f"outputs/clip/{name}" for name in ("overlay.mp4", "summary.json", "volumes.sqlite")
    }
    assert files == {"clip.mp4", "outputs", "outputs/clip", *result_files}
    summary = json.loads(Path("outputs/clip/summary.json").read_text())
    assert (summary["frames"], summary["width"], summary["height"]) == (10, 64, 48)
    assert summary["people"][0] == {"id": 1, "first_frame": 5, "last_frame": 14}
    assert (summary["shots"], summary["seconds"]["a"], summary["complete"]) == ([5], 2, True)
    assert summary["config"]["seed"] == 3
    assert summary["versions"]["torch"]
    assert hvx.load("outputs/clip").times() == pytest.approx([n / 10 for n in range(5, 15)])


def test_version_flag_prints_package_version(hvx_command, capsys):
    assert hvx_command("--version") is None
    assert capsys.readouterr().out == f"hvx {get_versions()['hvx']}\n"


SPECIAL_NAMES = ["my clip (1) [x], é=ü", "2024_01_02", "it's {a}#?%j", "1e3"]


@pytest.mark.parametrize("name", SPECIAL_NAMES + ['cam:1 "a" *\\'] * (sys.platform != "win32"))
def test_paths_accept_special_characters(hvx_command, tmp_path, name):
    write_clip(tmp_path / f"${{x}}{name}.mp4", 2)
    assert hvx_command(f"input=${{x}}{name}.mp4", f"output={name}", "export=mot,coco") is None
    assert (tmp_path / name / f"${{x}}{name}" / "coco.json").exists()


def test_multirun_interpolates_output_directory(hvx_command, tmp_path):
    write_clip(tmp_path / "a, b.mp4", 2)
    assert hvx_command("-m", "input=a, b.mp4", "output=o ${seed}", "seed=1,2", "export=[]") is None
    assert hvx.load("o 1/a, b").fingerprint != hvx.load("o 2/a, b").fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no input"),
        (["clip.mp4"], "did you mean input=clip.mp4"),
        (["input=my", "clip.mp4"], 'did you mean "input=my clip.mp4", in quotes'),
        (["input=clip.mp4", "people=[1,", "2]"], 'did you mean "people=[1, 2]", in quotes'),
        (["input=clip.mp4", "--export", "davis"], "write export="),
        (["input=missing.mp4"], "missing.mp4 does not exist"),
        (["input=notes.mp4"], "not a video"),
        (["input=empty"], "no videos found"),
        (["input=clip.mp4", "exprot=davis"], "did you mean export"),
        (["input=clip.mp4", "smooth.iteration=1"], "did you mean smooth.iterations"),
        (["input=clip.mp4", "smooth.iterations=many"], "smooth.iterations is invalid"),
        (["input=clip.mp4", "export=[davis,png]"], "export=png is unknown"),
        (["input=clip.mp4", "export=[davis"], "cannot read export="),
        (["input=clip.mp4", "preset=good"], "choose from balanced"),
        (["input=clip.mp4", "device=gpu"], "device=gpu"),
        (["input=clip.mp4", "people=me"], "not a list of ids"),
        (["input=clip.mp4", "shard=4", "shards=4"], "expected 0 <= shard < shards=4"),
        (["input=clip.mp4", "together=0"], "expected 1 or more"),
        (["input=clip.mp4", "revision=-1"], "expected an integer of 0 or more"),
        (["-m", "input=clip.mp4", "revision=-1"], "expected an integer of 0 or more"),
        (["input=clip.mp4", "start=soon"], "not a time"),
        (["input=clip.mp4", "start=9"], "no frames"),
        (["input=clip.mp4", "start=1", "end=0.5"], "no frames"),
        (["input=clip.mp4", "output=notes.mp4"], "cannot use notes.mp4"),
        (["input=clip.mp4", "detections=missing.txt"], "missing.txt"),
        (["input=clip.mp4", "prompts=missing.json"], "missing.json"),
        (["input=.", "detections=boxes.txt"], "is for one video"),
        (["input=clip.mp4", "hydra/launcher=slurm"], "without -m"),
    ],
)
def test_invalid_arguments_give_one_line_error_and_write_nothing(
    hvx_command, tmp_path, capfd, monkeypatch, arguments, message
):
    # A slow import of torch must not add a heartbeat line.
    monkeypatch.setattr(progress, "_HEARTBEAT_DELAY_SECONDS", 3600)
    write_clip(tmp_path / "clip.mp4")
    (tmp_path / "notes.mp4").write_text("text")
    (tmp_path / "empty").mkdir()
    error = hvx_command(*arguments)
    assert message in error
    assert "\n" not in error
    assert capfd.readouterr() == ("", "")
    assert not Path("outputs").exists()
    assert not FakePipeline.instances


@pytest.mark.parametrize("revision", [-1, -(2**70), 1, 2**70, 0.5, "0", True])
def test_invalid_revision_is_rejected_and_changes_nothing(hvx_command, revision):
    assert hvx_command(f"input={write_clip(Path('clip.mp4'), 2)}") is None
    expected = read_files(Path("outputs"), skip=())
    with pytest.raises(hvx.HvxError, match=rf"^[^\n]*revision.'?{revision}[^\n]*$"):
        hvx.extract("outputs/clip", revision=revision)
    assert read_files(Path("outputs"), skip=()) == expected


def test_exit_prints_no_leak_report_from_triton():
    """Loading a network imports Triton, where it is installed."""
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    code = "import triton, hvx.run; hvx.run.main()"
    process = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def run_in_subprocess(module, *arguments):
    """Return the completed process, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", module, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    return process, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("argument", ["--help", "exprot=davis"])
@pytest.mark.parametrize("module", ["hvx.run", "hvx.eval", "hvx.status", "hvx.templates"])
def test_help_and_invalid_key_do_not_import_torch(hvx_command, module, argument):
    process, imported = run_in_subprocess(module, argument)
    assert "hydra" in imported
    assert not imported & {"torch", "av", "numpy"}
    assert process.returncode == (argument != "--help")
    assert "Warning" not in process.stderr
    if (module, argument) == ("hvx.run", "--help"):
        assert all(word in process.stdout for word in [*EXPORTS, *list_presets()])


def test_pipeline_defers_slow_imports():
    code = "import sys, hvx.pipeline; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in imported
    assert not imported & {"torchvision", "torch._dynamo", "transformers", "skimage"}


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("module", ["hvx.run", "hvx.status"])
def test_help_exits_silently_on_broken_pipe(monkeypatch, module, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", module, "--help"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_commands_on_existing_result_do_not_import_torch(hvx_command):
    write_clip(Path("v/clip.mp4"), 3)
    assert hvx_command("input=v", "export=[]") is None
    Path("ids.json").write_text('[{"merge": [1, 2]}]')
    for command in (
        ["hvx.run", "input=v"],
        ["hvx.run", "input=outputs/clip", "export=[davis,overlay]"],
        ["hvx.run", "input=outputs/clip", "prompts=ids.json"],
        ["hvx.eval", "pred=outputs/clip", "truth=outputs/clip/davis"],
    ):
        process, imported = run_in_subprocess(*command)
        assert process.returncode == 0
        assert "numpy" in imported
        assert "torch" not in imported
