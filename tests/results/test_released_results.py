"""Compatibility with the results of every release. The scripts in released/ wrote the archives."""

import json
import shutil
import sys
from contextlib import closing
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from color_models import create_color_pipeline
from fake_models import FakePipeline, command_fixture, read_files  # noqa: F401

import hvx
import hvx.corrections.mask_corrector  # Import it before the fixture replaces hvx.pipeline.
from hvx import status
from hvx.config import flatten_keys, load_config
from hvx.config.arguments import parse_overrides
from hvx.config.renamed_keys import RENAMED_KEYS
from hvx.exports import EXPORTS
from hvx.jobs import migration
from hvx.jobs.config_overrides import restore_settings
from hvx.jobs.result_directory import get_versions
from hvx.results.metadata import METADATA_VERSION
from hvx.results.store import STORE_FILENAME, Store

RESULT = Path("out/a")
SOURCE = "videos/a.mp4"
IDS_BY_REVISION = [[1, 2], [1, 2, 3], [1, 3]]

only_0_2_0 = pytest.mark.parametrize("release", ["0.2.0"], indirect=True)


@pytest.fixture(params=["0.1.0", "0.2.0"], autouse=True)
def release(request, hvx_command):
    shutil.unpack_archive(Path(__file__).with_name("released") / f"{request.param}.zip")
    return request.param


@pytest.fixture
def overrides(release):
    """The overrides of the command that wrote the result, with the current key names."""
    if release == "0.1.0":
        return ["preset=fast", "detections=boxes", "smooth.iterations=1"]
    pairs = (override.split("=") for override in read_expected("overrides"))
    return [f"{RENAMED_KEYS.get(key, key)}={value}" for key, value in pairs]


@pytest.fixture
def expected_labels(release):
    with np.load("labels.npz") as archive:
        return list(archive.values())


def read_expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def read_summary():
    return json.loads((RESULT / "summary.json").read_text())


def test_result_opens_at_its_last_revision(release, expected_labels):
    volumes = hvx.load(RESULT)
    assert volumes.store.metadata.versions["hvx"] == release
    assert (volumes.complete, volumes.revision, volumes.ids) == (True, 2, [1, 3])
    assert np.array_equal(volumes.labels(), expected_labels[2])


def test_checkout_restores_labels_and_exports_of_each_revision(expected_labels):
    for revision, ids in enumerate(IDS_BY_REVISION):
        volumes = hvx.extract(RESULT, revision=revision, source=SOURCE)
        assert volumes.ids == ids
        assert np.array_equal(volumes.labels(), expected_labels[revision])
        assert {int(path.stem) for path in RESULT.glob("crops/*.csv")} == set(ids)


def test_every_export_is_written(hvx_command, release):
    names = [name for name in EXPORTS if name != "hide"]
    assert hvx_command(f"input={RESULT}", f"source={SOURCE}", f"export={','.join(names)}") is None
    assert not FakePipeline.instances
    assert hvx_command(f"input={RESULT}", "export=hide") is None
    # No release stored faces, so hiding detects them, and tracks nothing.
    assert [pipeline.chunk_starts for pipeline in FakePipeline.instances] == [[]]
    assert hvx.load(RESULT).store.evidence.count_frames() == len(hvx.load(RESULT))
    assert all((RESULT / export.path).exists() for export in EXPORTS.values())


def test_new_corrections_add_revisions(monkeypatch, expected_labels):
    pipeline = create_color_pipeline()
    monkeypatch.setattr(sys.modules["hvx.pipeline"], "Pipeline", lambda *_: pipeline)
    click = {"frame": 4, "id": 9, "points": [[78, 30]]}
    volumes = hvx.extract(RESULT, source=SOURCE, prompts=[click])
    assert (volumes.revision, volumes.ids) == (3, [1, 3, 9])
    assert volumes.masks(9)[4, 14:50, 72:84].all()
    volumes = hvx.extract(RESULT, prompts=[{"drop": 9}, {"drop": 3}])
    assert (volumes.revision, volumes.ids) == (4, [1])
    assert np.array_equal(hvx.extract(RESULT, revision=2).labels(), expected_labels[2])


def test_original_command_tracks_nothing(hvx_command, capsys, overrides, expected_labels):
    expected_files = read_files(RESULT)
    assert hvx_command("input=videos", "output=out", main=status.main) is None
    assert "done    a\npending b\n" in capsys.readouterr().out
    assert hvx_command(f"input={SOURCE}", "output=out", *overrides) is None
    assert not FakePipeline.instances
    assert read_files(RESULT) == expected_files
    assert np.array_equal(hvx.load(RESULT).labels(), expected_labels[2])


def test_original_command_finishes_interrupted_video(hvx_command, capsys, monkeypatch, overrides):
    assert 0 < hvx.load("out/b", partial=True).stop < 72
    # Any version after the release restarts the video instead of reading its checkpoint.
    monkeypatch.setitem(get_versions(), "hvx", "99")
    assert hvx_command("input=videos", "output=out", *overrides) is None
    assert [pipeline.chunk_starts for pipeline in FakePipeline.instances] == [list(range(0, 72, 8))]
    assert hvx_command("input=videos", "output=out", main=status.main) is None
    assert "2 done, 0 failed, 0 pending" in capsys.readouterr().out


def test_corrections_use_every_stored_override(overrides):
    expected = load_config(overrides=overrides).settings
    assert restore_settings(hvx.load(RESULT).store) == expected != load_config("fast").settings


def test_migration_stores_each_override_under_its_current_key(overrides):
    expected = parse_overrides([item for item in overrides if not item.startswith("detections")])
    fingerprint = read_summary()["fingerprint"]
    volumes = hvx.extract(RESULT, source=SOURCE, prompts=[{"result": fingerprint}])
    metadata = volumes.store.metadata
    assert (volumes.fingerprint, metadata.metadata_version) == (fingerprint, METADATA_VERSION)
    assert read_summary()["config"] == metadata.config
    stored_config = dict(flatten_keys(metadata.config))
    assert expected.items() <= stored_config.items()
    assert not stored_config.keys() & RENAMED_KEYS.keys()
    keys = {key for key in expected if not key.startswith(("preset", "corrections."))}
    assert set(metadata.override_keys) == keys
    settings = restore_settings(volumes.store)
    assert all(attrgetter(key)(settings) == expected[key] for key in keys)


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_inferred_override_is_renamed():
    with closing(Store(RESULT / STORE_FILENAME)) as store:
        store.header.identity["settings"]["level_set"]["width"] = 1.25
        assert restore_settings(store).level_set.width_pixels == 1.25


def test_files_are_inspected_once(monkeypatch):
    hvx.extract(RESULT, source=SOURCE)
    monkeypatch.setattr(migration, "_register_result_files", lambda *_: pytest.fail("inspected"))
    assert hvx.extract(RESULT, revision=0).ids == [1, 2]
    assert hvx.extract(RESULT, prompts=[{"drop": 2}]).ids == [1]


def test_migrated_copy_without_manifests_loses_no_file():
    hvx.extract(RESULT, source=SOURCE)
    shutil.copytree(RESULT, copy := Path("copy"), ignore=shutil.ignore_patterns(".hvx"))
    for name in ("davis/00001.png", "davis/notes.txt", "mots.txt"):
        (copy / name).write_text(f"user data in {name}")
    expected_files = read_files(copy)
    assert hvx.extract(copy, revision=0).ids == [1, 2]
    assert set(expected_files.values()) <= set(read_files(copy).values())
    assert (copy / "older-exports-1/davis/00001.png").read_bytes().startswith(b"user data")
    assert (copy / "davis/notes.txt").exists()


def test_read_only_store_is_migrated_on_read(overrides, expected_labels):
    expected_bytes = (path := RESULT / STORE_FILENAME).read_bytes()
    with closing(Store(path)) as store:
        # Unlike a file mode, this also applies to root.
        store._execute_query("PRAGMA query_only = true")
        migration.migrate_result(RESULT, store)
        assert restore_settings(store) == load_config(overrides=overrides).settings
    assert np.array_equal(hvx.load(RESULT).labels(), expected_labels[2])
    assert path.read_bytes() == expected_bytes


@only_0_2_0
@pytest.mark.parametrize(
    "key",
    [
        "detector.stir",
        "keyframes.speck",
        "shots.min_cut_distance_ratio",
        "level_set.width_pixels",
        "smooth.steps",
    ],
)
def test_omitting_stored_override_is_rejected(hvx_command, overrides, key):
    remaining = [override for override in overrides if not override.startswith(f"{key}=")]
    assert "was made with" in hvx_command(f"input={SOURCE}", "output=out", *remaining)
    assert not FakePipeline.instances


@only_0_2_0
def test_candidates_are_preserved():
    candidates = hvx.load(RESULT).store.get_candidates()
    assert [list(candidate) for candidate in candidates] == read_expected("candidates") != []


@only_0_2_0
def test_hide_export_retains_its_options_after_checkout():
    (RESULT / "hide.mp4").unlink()
    hvx.extract(RESULT, revision=0, source=SOURCE)
    recipe = read_summary()["exports"]["hide"]
    assert (recipe["revision"], recipe["options"]) == (0, {"hide": "pixelate", "keep": [1]})
    assert (RESULT / "hide.mp4").exists()
    assert not list(RESULT.glob("older-exports-*"))
