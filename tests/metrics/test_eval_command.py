import json

import numpy as np
import pytest
from PIL import Image

from hvx.eval import main
from hvx.exports.annotations.davis import PALETTE
from hvx.results.store import STORE_FILENAME
from hvx.results.volumes import Volumes

TRUTH = np.zeros((4, 20, 30), np.uint8)
TRUTH[:, 2:10, 2:10], TRUTH[:, 12:18, 20:28] = 1, 2
SWITCHED = TRUTH * 3
SWITCHED[3][TRUTH[3] == 1] = 9


def save_labels(directory, labels, numbers=range(4), mode="P"):
    directory.mkdir(parents=True)
    for number, frame in zip(numbers, labels, strict=True):
        image = Image.fromarray(frame)
        if mode in ("P", "RGB"):
            image.putpalette(PALETTE)
        image.convert(mode).save(directory / f"gt{number}.png")
    return directory


@pytest.fixture
def result(tmp_path):
    (directory := tmp_path / "my clip [é], 2024_01").mkdir()
    (directory / STORE_FILENAME).write_bytes(Volumes.from_labels(SWITCHED).store._db.serialize())
    return directory


@pytest.fixture
def run_eval(capsys):
    def run_eval(pred, truth, *options):
        main([f"pred={pred}", f"truth={truth}", *options])
        return json.loads(capsys.readouterr().out)

    return run_eval


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
@pytest.mark.parametrize("first", [0, 1])
def test_id_switch_lowers_jf_and_idf1(result, run_eval, tmp_path, mode, first):
    scores = run_eval(result, save_labels(tmp_path / "truth", TRUTH, range(first, first + 4), mode))
    assert (scores["jf"], scores["switches"], scores["idf1"]) == (7 / 8, 1, 7 / 8)
    assert [person["match"] for person in scores["people"]] == [3, 6]


def test_sparse_truth_scores_only_labelled_frames(result, run_eval, tmp_path):
    scores = run_eval(result, save_labels(tmp_path / "truth", TRUTH[:2], [0, 2]))
    assert (scores["frames"], scores["jf"]) == (2, 1)


def test_binary_truth_treats_255_as_foreground(result, run_eval, tmp_path):
    truth = save_labels(tmp_path / "truth", (TRUTH > 0) * np.uint8(255), mode="L")
    assert run_eval(result, truth, "union=true")["jf"] == 1


def test_missing_frames_fail_unless_partial(result, run_eval, tmp_path):
    truth = save_labels(tmp_path / "truth", TRUTH, [0, 1, 7, 8])
    with pytest.raises(SystemExit, match="lacks 2 of the 4 labelled frames, from 7"):
        run_eval(result, truth)
    assert run_eval(result, truth, "partial=true")["frames"] == 2


def test_sequences_are_averaged(run_eval, tmp_path):
    for name, pred, truth in (("a", TRUTH, TRUTH), ("b", SWITCHED, TRUTH), ("c", TRUTH, 0 * TRUTH)):
        save_labels(tmp_path / "pred" / name, pred)
        save_labels(tmp_path / "truth" / name, truth)
    scores = run_eval(tmp_path / "pred", tmp_path / "truth")
    assert (scores["jf"], scores["switches"]) == (15 / 16, 1)
    assert (scores["sequences"]["c"]["jf"], scores["sequences"]["c"]["predicted"]) == (None, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pred=a"], "truth"),
        (["pred=a", "trut=b"], "trut"),
        (["pred=a", "truth=b"], "not a directory"),
    ],
)
def test_invalid_arguments_exit_with_one_line_error(arguments, cause):
    with pytest.raises(SystemExit, match=cause) as caught:
        main(arguments)
    assert "\n" not in str(caught.value)
