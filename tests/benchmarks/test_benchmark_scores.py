"""The benchmark's metrics against trackeval and naive references, and its command line."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from label_scenes import generate_label_scene
from PIL import Image
from pycocotools import mask as rle

from benchmarks.__main__ import main
from benchmarks.data import SHOT_FRAMES, list_mask_files, load_sequence, read_masks, shuffle_shots
from benchmarks.extraction import prepare_input
from benchmarks.matching import (
    build_iou_table,
    compute_auroc,
    compute_mots_scores,
    count_identity_events,
)
from benchmarks.options import Options
from hvx import Volumes
from hvx.errors import HvxError
from hvx.video.loading import open_source


def build_tables(pred, truth):
    volumes = Volumes.from_labels(pred)
    return [
        build_iou_table(volumes.instances(n), labels.astype(np.uint8))
        for n, labels in enumerate(truth)
    ]


def write_mots(path, labels, void=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for number, frame in enumerate(labels, 1):
            for person in np.unique(frame)[1:]:
                counts = rle.encode(np.asfortranarray(frame == person, np.uint8))["counts"].decode()
                id_and_class = (10000, 10) if person == void else (2000 + person, 2)
                print(number, *id_and_class, *frame.shape, counts, file=file)


def test_mots_scores_match_trackeval_on_mots_files(tmp_path):
    trackeval = pytest.importorskip("trackeval")
    scenes = {f"s{seed}": generate_label_scene(seed, frames=6 + 3 * seed) for seed in range(3)}
    for name, (pred, truth) in scenes.items():
        truth[:, :, :30][truth[:, :, :30] == 0] = 255
        pred[::2, 2:12, 5:20] = 7  # entirely on 255: dropped
        pred[1::2, 80:88, 26:50] = 8  # partly on 255: a false positive
        write_mots(tmp_path / "truth" / name / "gt" / "gt.txt", truth, void=255)
        write_mots(tmp_path / "pred" / "hvx" / "data" / f"{name}.txt", pred)
    dataset = trackeval.datasets.MOTSChallenge(
        {
            "GT_FOLDER": str(tmp_path / "truth"),
            "TRACKERS_FOLDER": str(tmp_path / "pred"),
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": {name: len(truth) for name, (_, truth) in scenes.items()},
        }
    )
    data = [
        dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("hvx", name), "pedestrian")
        for name in scenes
    ]
    clear, hota = (
        metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, data))))
        for metric in (trackeval.metrics.CLEAR(), trackeval.metrics.HOTA())
    )
    assert clear["CLR_FP"] and clear["CLR_FN"] and clear["IDSW"]
    assert compute_mots_scores(
        [build_tables(*scene) for scene in scenes.values()]
    ) == pytest.approx(
        {
            "sMOTSA": clear["sMOTA"],
            "HOTA": hota["HOTA"].mean(),
            "recall": clear["CLR_Re"],
            "precision": clear["CLR_Pr"],
            "switches": clear["IDSW"],
        }
    )


def test_identity_events_count_retention_and_merges():
    def make_shot(truth, pred, frames=4):
        return build_tables(*(np.tile(ids, (frames, 2, 1)) for ids in (pred, truth)))

    shots = [
        make_shot([1, 2, 3], [1, 2, 3]),
        make_shot([1, 2, 0], [1, 4, 0]) + make_shot([1, 2, 0], [2, 4, 0], frames=1),
        make_shot([5, 2, 3], [3, 4, 0]),
    ]
    # Person 1 retains id 1. Person 2 switches to id 4 and retains it. Person 5 gets person 3's id.
    expected = {"reappearances": 3, "retained": 2, "ids": 4, "merged": 1}
    assert count_identity_events(shots) == expected


@pytest.mark.parametrize("seed", range(3))
def test_auroc_is_the_fraction_of_correctly_ordered_pairs(seed):
    rng = np.random.default_rng(seed)
    is_false = rng.random(60) < 0.3
    confidence = (rng.random(60) - 0.3 * is_false).round(1)
    order = np.sign(confidence[~is_false, None] - confidence[is_false])
    assert compute_auroc(confidence, is_false) == pytest.approx((order.mean() + 1) / 2)


@pytest.mark.parametrize("seed", range(20))
def test_shuffled_shots_are_not_consecutive(seed):
    frames = shuffle_shots(150 + 17 * seed, seed)
    assert len(set(frames)) == 150 and max(frames) < 150 + 17 * seed
    jumps = [t for t, (a, b) in enumerate(pairwise(frames), 1) if b != a + 1]
    assert jumps == list(range(SHOT_FRAMES, 150, SHOT_FRAMES))


def write_images(directory, images):
    directory.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image.astype(np.uint8)).save(directory / f"{number:05}.png")


def test_load_sequence_requires_one_mask_per_frame(tmp_path):
    write_images(tmp_path / "frames" / "a", np.zeros((2, 4, 6, 3)))
    write_images(tmp_path / "masks" / "a", np.indices((2, 4, 6))[0])
    frames, truth = load_sequence(tmp_path, "a")
    assert frames.shape == (2, 3, 4, 6)
    assert truth[:, 0, 0].tolist() == [0, 1]
    (tmp_path / "masks/a/00001.png").unlink()
    with pytest.raises(HvxError, match="has 2 frames but 1 masks"):
        load_sequence(tmp_path, "a")


def test_shuffled_clip_is_aligned_with_its_ground_truth(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(180, 16, 16, 3))
    write_images(tmp_path / "frames" / "mots-05", images)
    write_images(tmp_path / "masks" / "mots-05", images[..., 0])
    source = open_source(prepare_input(Options(tmp_path, cache=tmp_path), "cuts-05")[0])
    red = [frame.pixels[0] for frame in source.read()]
    assert np.array_equal(red, list(read_masks(list_mask_files(tmp_path, "cuts-05"))))


def test_score_task_separates_validation_and_incomplete_splits(tmp_path, capsys):
    truth = np.zeros((4, 8, 10), int)
    truth[:, :, :8] = 1
    for name, width in (("close-1", 8), ("close-6", 4), ("close-7", 6)):
        write_images(tmp_path / "masks" / name, truth)
        (tmp_path / "results" / name).mkdir(parents=True)
        store = Volumes.from_labels(truth * (np.arange(10) < width)).store
        store._db.execute("VACUUM INTO ?", [str(tmp_path / "results" / name / "volumes.sqlite")])
    arguments = ["score", f"data={tmp_path}", f"results={tmp_path / 'results'}", f"out={tmp_path}"]
    main(arguments)
    printed = capsys.readouterr().out
    assert "= tuning (part)" in printed and "close-6" not in printed and "validation" not in printed

    main([*arguments, "publish=old"])
    shutil.rmtree(tmp_path / "results" / "close-7")
    main([*arguments, "publish=new"])
    expected = {"J": 0.625, "lowest J": 0.5, "ids": 2}
    records = json.loads((tmp_path / "results.json").read_text())
    assert records["old"]["sets"]["close-ups"]["validation"] == expected
    page = (tmp_path / "results.md").read_text("utf-8")
    assert "|old|validation|0.625|0.500|2|" in page
    assert "|close-7 (validation)|J|0.750|–|" in page
    assert "|new|validation" not in page and "|tuning" not in page
    assert "- old, new: `python -m benchmarks run" in page
