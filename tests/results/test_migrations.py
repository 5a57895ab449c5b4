"""Results of hvx 0.1.0, opened by a version with other defaults and keys."""

import json
import shutil
import sys
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import pytest
from color_models import create_color_pipeline
from fake_models import FakePipeline, command_fixture, read_files, write_clip  # noqa: F401

import hvx
import hvx.corrections.mask_corrector  # Import it before the fixture replaces hvx.pipeline.
from hvx import status
from hvx.config import loading
from hvx.jobs import config_overrides, migration
from hvx.jobs.result_directory import get_versions
from hvx.results.store import STORE_FILENAME, Store

# The command in released/make_0_1_0.py.
OVERRIDES = "output=out", "preset=fast", "detections=boxes", "smooth.iterations=1"
RESULT = Path("out/a")


@pytest.fixture(autouse=True)
def released_corpus(hvx_command):
    shutil.unpack_archive(Path(__file__).with_name("released") / "0.1.0.zip")


@pytest.fixture
def set_defaults(monkeypatch):
    """A function that changes every preset's defaults, as a later version may."""
    load_layers = loading._load_layers

    def apply_defaults(**values):
        monkeypatch.setattr(loading, "_load_layers", lambda p: [*load_layers(p), deepcopy(values)])
        config_overrides._load_defaults.cache_clear()

    yield apply_defaults
    config_overrides._load_defaults.cache_clear()


def edit_stored_settings(directory, modify_settings):
    with closing(Store(directory / STORE_FILENAME)) as store:
        header = store.metadata.header
        modify_settings(header["identity"]["settings"])
        store.metadata.header = header


def rerun_extraction(**keys):
    keys = {"preset": "fast", "smooth": {"iterations": 1}, "detections": "boxes/a.txt"} | keys
    return hvx.extract("videos/a.mp4", output="out", **{k: v for k, v in keys.items() if v})


def test_partial_corpus_tracks_only_unfinished_video(hvx_command):
    before, stopped_at = read_files(RESULT), hvx.load("out/b", partial=True).stop
    assert hvx_command("input=videos", *OVERRIDES) is None
    assert 0 < stopped_at < 72
    assert [pipeline.chunk_starts for pipeline in FakePipeline.instances] == [list(range(0, 72, 8))]
    assert (hvx.load(RESULT).revision, read_files(RESULT)) == (2, before)
    assert hvx_command("input=videos", "output=out", "export=coco,ytvis", main=status.main) is None
    assert len(json.loads(Path("out/coco.json").read_text())["videos"]) == 2
    assert len(json.loads(Path("out/older-exports-1/coco.json").read_text())["videos"]) == 1


def test_original_command_matches_after_defaults_and_keys_change(set_defaults):
    set_defaults(seed=5, follow={"min_height": 0.01})
    edit_stored_settings(RESULT, lambda old: (old.pop("follow"), old.update(retired=1)))
    assert rerun_extraction().revision == hvx.extract(RESULT).revision == 2
    for keys, cause in [
        ({"seed": 5}, "seed=0, not 5"),
        ({"preset": "best"}, "preset=fast, not best"),
        ({"smooth": {"iterations": 3}}, "smooth.iterations=1, not 3"),
        ({"follow": {"top": 1}}, "before there was a key follow.top"),
    ]:
        with pytest.raises(hvx.HvxError, match=cause):
            rerun_extraction(**keys)
        with pytest.raises(hvx.HvxError, match="settings are fixed"):
            hvx.extract(RESULT, **keys)
    with pytest.raises(hvx.HvxError, match=r"smooth\.iterations=1, not 4"):
        set_defaults(smooth={"iterations": 4})
        rerun_extraction(smooth=None)
    assert not FakePipeline.instances


def test_overwrite_tracks_once_and_retains_corrections():
    assert (
        rerun_extraction(overwrite=True).revision == rerun_extraction(overwrite=True).revision == 0
    )
    assert len(FakePipeline.instances) == 1
    assert hvx.load(RESULT / "replaced-1").revision == 2
    assert not (RESULT / "davis").exists()


def test_explicit_default_counts_as_override(hvx_command):
    edit_stored_settings(RESULT, lambda old: old.update(seed=3))
    assert "seed=3, not 0" in hvx_command("input=videos", *OVERRIDES, "seed=0")
    assert "settings are fixed" in hvx_command(f"input={RESULT}", "seed=0")
    assert "settings are fixed" in hvx_command(f"input={RESULT}", "preset=balanced")


def test_current_result_matches_after_defaults_change(set_defaults):
    clip = write_clip(Path("clip.mp4"))
    volumes = hvx.extract(clip, output="out", smooth={"iterations": 1})
    set_defaults(seed=5)
    assert (
        hvx.extract(clip, output="out", smooth={"iterations": 1}).labels().equal(volumes.labels())
    )
    assert len(FakePipeline.instances) == 1


def test_corrections_use_current_defaults_and_valid_overrides(set_defaults, monkeypatch):
    pipeline, actual_settings = create_color_pipeline("balanced", "cpu", None), []
    monkeypatch.setattr(
        sys.modules["hvx.pipeline"],
        "Pipeline",
        lambda value, _: actual_settings.append(value) or pipeline,
    )
    set_defaults(seed=5)
    edit_stored_settings(RESULT, lambda old: (old.update(retired=1), old["follow"].update(top=-1)))
    click = {"frame": 4, "id": 9, "points": [[78, 30]]}
    volumes = hvx.extract(RESULT, source="videos/a.mp4", prompts=[click])
    keys = {
        "smooth.iterations": 1,
        "seed": 5,
        "keyframes.size": [384, 256],
        "keyframes.memories": 3,
    }
    assert actual_settings == [loading.load_config("fast", keys).settings]
    assert (volumes.revision, volumes.ids) == (3, [1, 3, 9])
    assert volumes.masks(9)[4, 14:50, 72:84].all()


@pytest.mark.parametrize("change", ["format", "version", "defaults", None])
def test_resuming_requires_same_build(monkeypatch, set_defaults, change):
    clip, stream = write_clip(Path("clip.mp4")), FakePipeline.stream_results

    def stream_first_chunk(*arguments, **keys):
        yield next(stream(*arguments, **keys))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FakePipeline, "stream_results", stream_first_chunk)
        hvx.extract(clip, output="out")
    if change == "format":
        monkeypatch.setattr(migration, "CHECKPOINT_FORMAT", -1)
    elif change == "version":
        monkeypatch.setitem(get_versions(), "hvx", "99")
    elif change:
        set_defaults(seed=5)
    volumes = hvx.extract(clip, output="out")
    assert FakePipeline.instances[1].chunk_starts == [0, 8, 16][change is None :]
    assert volumes.labels().equal(hvx.extract(clip).labels())


def test_exports_without_manifest_are_backed_up_before_replacement(capsys, hvx_command):
    (RESULT / "davis/notes.txt").write_text("user data")
    (RESULT / "mots.txt").write_text("user data")
    (RESULT / "davis/00001.png").write_text("repainted")
    notes = json.loads((RESULT / "summary.json").read_text()) | {"notes": "user data"}
    (RESULT / "summary.json").write_text(json.dumps(notes))
    before = read_files(RESULT, skip=[STORE_FILENAME])
    assert hvx_command(f"input={RESULT}", "source=videos/a.mp4", "revision=0") is None
    after = read_files(RESULT, skip=[STORE_FILENAME])
    assert set(before.values()) <= set(after.values())
    assert after["davis/notes.txt"] == after["mots.txt"] == b"user data"
    assert after["older-exports-1/davis/00001.png"] == b"repainted"
    assert "older-exports-1" in capsys.readouterr().err
    # The new files have manifests, so no further backup is made.
    assert hvx_command(f"input={RESULT}", "revision=1") is None
    backup_names = {
        name for name in read_files(RESULT, skip=[STORE_FILENAME]) if name.startswith("older")
    }
    assert backup_names == {name for name in after if name.startswith("older")}


def test_correction_mask_in_export_directory_is_not_moved(hvx_command):
    mask = RESULT / "davis/00001.png"
    before = mask.read_bytes()
    Path("fix.json").write_text(json.dumps([{"frame": 99, "id": 1, "mask": str(mask)}]))
    assert "no frame 99" in hvx_command(f"input={RESULT}", "prompts=fix.json")
    assert f"{mask} conflicts with an output" in hvx_command(
        f"input={RESULT}", "revision=0", "export=davis"
    )
    assert mask.read_bytes() == before


def test_failure_file_is_reported_until_video_succeeds(hvx_command, capsys):
    Path("out/b/failure.txt").write_text("the GPU is out of memory\n")
    hvx_command("output=out", main=status.main)
    assert "failed  b: the GPU" in capsys.readouterr().out
    assert hvx_command("input=videos", *OVERRIDES) is None
    hvx_command("output=out", main=status.main)
    assert "2 done, 0 failed" in capsys.readouterr().out
