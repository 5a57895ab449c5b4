"""hvx replaces or removes a file only if it wrote the file and the file is unmodified."""

import itertools
import json
import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fake_models import command_fixture, read_files, truncate_file, write_clip  # noqa: F401
from PIL import Image

import hvx
from hvx import status
from hvx.config import load_config
from hvx.exports import EXPORTS, write_export
from hvx.jobs.corpus import process_shard
from hvx.results.store import STORE_FILENAME

RESULT = Path("outputs/clip")
CORRECTION_ARGUMENTS = f"input={RESULT}", "prompts=drop.json"


@pytest.fixture(autouse=True)
def input_files(hvx_command):
    write_clip(Path("clip.mp4"), 12)
    Path("drop.json").write_text('[{"drop": 1}]')


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"user data in {name}\n")
    return {name: (directory / name).read_bytes() for name in names}


def read_summary(directory=RESULT):
    return json.loads((directory / "summary.json").read_text())


def list_stale_exports():
    return {name for name, recipe in read_summary()["exports"].items() if recipe.get("stale")}


def read_davis_ids(frame=0):
    return np.unique(Image.open(RESULT / f"davis/{frame:05d}.png")).tolist()


def test_commands_preserve_user_files_with_export_names(hvx_command):
    hvx_command("input=clip.mp4", "export=[review,davis]")
    names = "frames/a.png", "review/notes.txt", "coco.json", "davis/a.json", "failure.txt"
    user_files = write_user_files(RESULT, *names)
    shutil.copy("drop.json", RESULT / "review")
    user_files["review/drop.json"] = Path("drop.json").read_bytes()
    for keys in (["prompts=outputs/clip/review/drop.json"], ["revision=0"], ["export=frames"]):
        assert hvx_command(f"input={RESULT}", *keys) is None
        assert user_files.items() <= read_files(RESULT).items()
    assert hvx_command("input=clip.mp4", "seed=1", "overwrite=true", "export=[]") is None
    assert read_files(RESULT) == user_files


def test_result_directory_may_contain_user_files(hvx_command):
    user_files = write_user_files(Path("clip"), "frames/1.png", "alpha/roto.psd", "failure.txt")
    assert hvx_command("input=clip.mp4", "output=.", "export=alpha") is None
    assert hvx_command("input=clip.mp4", "output=.", "seed=1", "overwrite=true") is None
    assert (
        read_files(Path("clip"), skip=[STORE_FILENAME, "summary.json", ".lock", "overlay.mp4"])
        == user_files
    )


@pytest.mark.parametrize("name", ["summary.json", STORE_FILENAME])
def test_user_file_with_summary_or_store_name_is_preserved(hvx_command, name):
    user_files = write_user_files(RESULT, name)[name]
    assert str(RESULT / name) in hvx_command("input=clip.mp4")
    hvx_command("input=clip.mp4", "overwrite=true")
    assert user_files in read_files(RESULT, skip=[]).values()


def test_user_copy_in_export_directory_is_preserved(hvx_command):
    hvx_command("input=clip.mp4", "export=alpha", "people=1")
    video = next(RESULT.glob("alpha/*.mov"))
    copied_bytes = shutil.copy(video, RESULT / "alpha/first.mov").read_bytes()
    assert hvx_command(f"input={RESULT}", "export=alpha", "people=2") is None
    assert (RESULT / "alpha/first.mov").read_bytes() == copied_bytes
    assert [video.read_bytes() == copied_bytes for video in RESULT.glob("alpha/*.mov")].count(
        False
    ) >= 1


def test_modified_file_is_reported_and_blocks_only_its_export(hvx_command):
    hvx_command("input=clip.mp4", "export=[davis,mot]")
    modified_path = RESULT / "davis/00002.png"
    # The modification is detected although the size and mtime are unchanged.
    old_stat = modified_path.stat()
    modified_path.write_bytes(modified_path.read_bytes()[::-1])
    os.utime(modified_path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    before = read_files(RESULT / "davis")
    assert f"davis is stale: {modified_path} conflicts with an output" in hvx_command(
        *CORRECTION_ARGUMENTS
    )
    assert read_files(RESULT / "davis") == before
    assert (list_stale_exports(), read_summary()["exports"]["mot"]["revision"]) == ({"davis"}, 1)
    modified_path.rename("user.png")
    assert hvx_command(f"input={RESULT}") is None
    assert (list_stale_exports(), read_davis_ids(2)) == (set(), [0, 2])


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_symlinked_export_directory_is_not_modified(hvx_command):
    hvx_command("input=clip.mp4", "export=davis")
    before = read_files((RESULT / "davis").rename("archive"))
    (RESULT / "davis").symlink_to("../../archive")
    assert "conflicts with an output" in hvx_command(*CORRECTION_ARGUMENTS)
    assert hvx_command(f"input={RESULT}", "export=[]") is None
    assert read_files(Path("archive")) == before
    assert (RESULT / "davis").is_symlink()


def test_failed_export_is_preserved_and_blocks_no_other(hvx_command, capsys):
    hvx_command("input=clip.mp4", "export=[overlay,davis]")
    overlay = (RESULT / "overlay.mp4").read_bytes()
    Path("clip.mp4").rename("moved.mp4")
    assert "overlay is stale: the source is no longer" in hvx_command(*CORRECTION_ARGUMENTS)
    assert (list_stale_exports(), read_davis_ids()) == ({"overlay"}, [0, 2])
    assert hvx_command(f"input={RESULT}", "export=mot") is None
    assert "overlay is stale" in capsys.readouterr().err
    assert (RESULT / "overlay.mp4").read_bytes() == overlay
    assert hvx_command(f"input={RESULT}", "source=moved.mp4") is None
    assert (RESULT / "overlay.mp4").read_bytes() != overlay
    assert not list_stale_exports()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CORRECTION_ARGUMENTS, "people=9"], "person_id=9"),
        ([*CORRECTION_ARGUMENTS, "revision=4"], "no revision 4"),
        ([*CORRECTION_ARGUMENTS, "source=drop.json"], "drop.json"),
        (["input=clip.mp4", "seed=1", "overwrite=true", "revision=1"], "no revision 1"),
        (["input=clip.mp4", "seed=1", "overwrite=true", "prompts=other.json"], "another result"),
    ],
)
def test_invalid_argument_leaves_result_unchanged(hvx_command, arguments, message):
    hvx_command("input=clip.mp4", "export=[overlay,davis]")
    Path("other.json").write_text(json.dumps([{"result": read_summary()["fingerprint"]}]))
    before = read_files(RESULT), read_summary()
    assert message in hvx_command(*arguments)
    assert (read_files(RESULT), read_summary()) == before
    assert count_revisions() == 0


def test_overlay_retains_selection_after_corrections(hvx_command):
    hvx_command("input=clip.mp4", "people=1")
    single_person_overlay = (RESULT / "overlay.mp4").read_bytes()
    Path("split.json").write_text('[{"split": 2, "frame": 2, "new_id": 7}]')
    for key in ("prompts=split.json", "prompts=split.json", "revision=0"):
        assert hvx_command(f"input={RESULT}", key) is None
        assert (RESULT / "overlay.mp4").read_bytes() == single_person_overlay
    assert hvx_command(f"input={RESULT}", "export=overlay") is None
    assert (RESULT / "overlay.mp4").read_bytes() != single_person_overlay


def test_overwrite_moves_corrections_to_reported_directory(hvx_command):
    hvx_command("input=clip.mp4", "export=davis", "prompts=drop.json")
    hvx_command(f"input={RESULT}", "revision=0")
    error = hvx_command("input=clip.mp4", "end=1")
    backup = re.search(r"overwrite=true .*corrections .* to (.+), which .* input=", error)[1]
    assert hvx_command("input=clip.mp4", "end=1", "overwrite=true", "export=davis") is None
    assert hvx_command(f"input={backup}", "revision=1") is None
    assert (hvx.load(backup).ids, len(hvx.load(backup)), len(hvx.load(RESULT))) == ([2], 12, 10)
    assert hvx_command("output=outputs", main=status.main) is None
    assert len(Path("outputs/index.csv").read_text().splitlines()) == 2

    # A store that is moved back does not treat the other result's exports as current.
    hvx_command(f"input={backup}", "revision=0")
    Path(backup, STORE_FILENAME).replace(RESULT / STORE_FILENAME)
    assert hvx_command(f"input={RESULT}", "export=davis") is None
    assert len(list(RESULT.glob("davis/*"))) == 12


def test_overwrite_backs_up_corrupt_store(hvx_command):
    hvx_command("input=clip.mp4", "export=davis")
    damaged = truncate_file(RESULT / STORE_FILENAME).read_bytes()
    assert hvx_command("input=clip.mp4", "overwrite=true") is None
    assert (RESULT / "replaced-1" / STORE_FILENAME).read_bytes() == damaged


@pytest.mark.parametrize("name", ["index.csv", "coco.json"])
def test_status_preserves_user_file_and_writes_other_outputs(hvx_command, name):
    hvx_command("input=clip.mp4", "export=[]")
    user_files = write_user_files(Path("outputs"), name)
    error = hvx_command("export=coco,ytvis", main=status.main)
    assert f"{Path('outputs', name)} conflicts with an output" in error
    assert user_files.items() <= read_files(Path("outputs")).items()
    assert {path.stem for path in Path("outputs").glob("[!.]*.*")} == {"index", "coco", "ytvis"}
    Path("outputs", name).unlink()
    for _ in range(2):
        assert hvx_command("export=coco,ytvis", main=status.main) is None


def test_status_rejects_result_of_different_video(hvx_command, capsys):
    for day in (1, 2):
        write_clip(Path(f"day{day}/C0001.mp4"), 4, day)
    shutil.copytree("day1", "backup")
    assert hvx_command("input=day1", "export=[]") is None
    assert "a different source" in hvx_command("input=day2", "export=[]")
    for videos, done in [("day1", 1), ("day2", 0), ("backup", 1)]:
        hvx_command(f"input={videos}", main=status.main)
        assert f"{done} done, {1 - done} failed" in capsys.readouterr().out
        assert (",4,2,64,48," in Path("outputs/index.csv").read_text()) == done


def test_interrupted_replacement_leaves_no_unrecognized_file(monkeypatch):
    hvx.extract("clip.mp4", output="outputs", export=["crops", "mot"])
    user_files = write_user_files(RESULT, "crops/notes.txt")
    original, replace = read_files(RESULT), os.replace
    for last in itertools.count():
        calls = itertools.count()

        def interrupt_replace(*paths, calls=calls, last=last):
            if next(calls) == last:
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupt_replace)
            hvx.extract(RESULT, prompts=[{"merge": [2, 1]}])
            break
        if (RESULT / "summary.json").exists():
            assert read_summary()["revision"] == hvx.load(RESULT).revision
        hvx.extract(RESULT, revision=0)
        assert read_files(RESULT) == original
    assert last > 6
    assert read_files(RESULT).keys() == {*user_files, "crops/2.mp4", "crops/2.csv", "mot.txt"}


EXPORT_NAMES = ["davis", "mot", "mots", "coco", "overlay", "review"]
USER_PATHS = [
    *("coco.json", "mot.txt", "overlay.mp4", "review.html", "failure.txt", "notes.txt"),
    *("davis/00001.png", "davis/00099.png", "davis/user/a.png", "review/a.json", "frames/a.png"),
    *("replaced-1/a.txt", "summary.json"),
]


def create_random_command(rng, step):
    exports = f"export=[{','.join(rng.sample(EXPORT_NAMES, rng.randint(0, 3)))}]"
    keys = rng.sample([exports, exports, f"people={rng.choice([1, 2, 9])}", "device=cpu"], 2)
    split = {"split": rng.choice([1, 2]), "frame": rng.randint(1, 3), "new_id": 10 + step}
    Path("fix.json").write_text(json.dumps([rng.choice([split, split, {"drop": 1}])]))
    return sorted(set(keys)) + rng.choice(
        [
            ["input=clip.mp4"],
            ["input=clip.mp4", f"end=1.{rng.randint(0, 2)}", "overwrite=true"],
            [f"input={RESULT}"],
            [f"input={RESULT}", "prompts=fix.json"],
            [f"input={RESULT}", "prompts=fix.json"],
            [f"input={RESULT}", f"revision={rng.randint(0, 2)}"],
        ]
    )


def count_revisions():
    return sum(hvx.load(path).store.last_revision for path in RESULT.rglob(STORE_FILENAME))


@pytest.mark.parametrize("seed", range(6))
def test_random_commands_preserve_user_files_and_export_consistency(seed, tmp_path):
    rng, user_files, corrections = random.Random(seed), {}, 0
    hvx.extract("clip.mp4", output="outputs", export=rng.sample(EXPORT_NAMES, 3))
    for step in range(30):
        if rng.random() < 0.4:
            user_files |= write_user_files(RESULT, rng.choice(USER_PATHS))
        if user_files and rng.random() < 0.3:
            (RESULT / (name := rng.choice(sorted(user_files)))).unlink()
            del user_files[name]
        arguments, is_source_missing = create_random_command(rng, step), rng.random() < 0.15
        video_path = Path("clip.mp4").rename("moved.mp4" if is_source_missing else "clip.mp4")
        before = set(read_files(RESULT))
        try:
            process_shard(config := load_config(overrides=arguments))
            error = None
        except hvx.HvxError as caught:
            error = str(caught)
            assert "\n" not in error
        video_path.rename("clip.mp4")

        after = read_files(RESULT, skip=[])
        assert user_files.items() <= after.items(), arguments
        assert count_revisions() >= corrections, arguments
        corrections = count_revisions()
        if not {"overwrite=true", "export=[]"} & set(arguments):
            assert before <= after.keys(), arguments
        if "summary.json" in user_files or (error and "summary.json" not in after):
            continue
        # Each export that is not marked stale equals a newly written export.
        volumes = hvx.load(RESULT)
        assert read_summary()["revision"] == volumes.revision
        for name, recipe in (read_summary()["exports"] or {}).items():
            if recipe.get("stale") or EXPORTS[name].needs_source:
                continue
            ids = set(recipe["people"] or volumes.ids) & set(volumes.ids)
            write_export(
                name, volumes.select(ids), expected_directory := tmp_path / f"{step}-{name}"
            )
            # A file that the user deleted is restored only when its export is requested.
            may_be_missing = error or name not in config.export
            for file, data in read_files(expected_directory).items():
                assert file in user_files or after.get(file, may_be_missing and data) == data, (
                    arguments
                )

    # After the user's files are removed, every export can be updated.
    for name in user_files:
        (RESULT / name).unlink()
    hvx.extract(RESULT, export=EXPORT_NAMES)
    assert not list_stale_exports()
