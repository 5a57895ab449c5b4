"""The offline and the served review page, in real browsers."""

# ruff: noqa: F811

import json
import shlex
import shutil

import numpy as np
import pytest
from block_scenes import compute_frame_ious, write_result
from browser_tab import RIGHT_BUTTON, browser, start_server, tab, wait_until  # noqa: F401
from color_models import PALETTE

import hvx
from hvx.results.records import Candidate

MARKUP_NAME = "<img src=x onerror=alert(1)> it's é"
LOW_CONFIDENCE_SQL = "UPDATE patches SET confidence = 0.1 WHERE frame = 20 AND track = 1"


@pytest.fixture
def open_offline_page(tab, worker):
    def open_offline_page(directory, *overrides):
        worker.run_command(directory, "export=review", *overrides)
        tab.load_page((directory / "review.html").as_uri())

    return open_offline_page


@pytest.fixture(params=["disk", "served"])
def open_page(request, tab, open_offline_page, start_server):
    if request.param == "disk":
        return open_offline_page
    return lambda directory: tab.load_page(start_server(directory))


def read_entries(path):
    return json.loads(path.read_text())[1:]


@pytest.fixture(scope="module")
def long_result(tmp_path_factory):
    """3,000 frames from frame 5 on, in three shots, each with 20 other people.

    A white bar has a different position on each frame, and person 1's mask has the same columns.
    """
    frames, labels = np.zeros((3005, 3, 32, 192), np.uint8), np.zeros((3005, 32, 192), np.uint8)
    crowd_ids = np.arange(180) // 9 + 2
    for t in range(3005):
        bar = slice(t * 7 % 180, t * 7 % 180 + 6)
        frames[t, :, :4, bar], labels[t, 28:, bar] = 255, 1
        labels[t, 14:20, :180] = crowd_ids + 20 * min(t // 1000, 2)
    frames[:, :, 14:20, :180] = PALETTE.numpy()[crowd_ids].T[:, None]
    return write_result(
        tmp_path_factory.mktemp("long") / "long",
        frames,
        labels[5:],
        "UPDATE frames SET shot = 1 WHERE frame IN (1000, 2000)",
        "UPDATE patches SET confidence = 0.1 WHERE frame = 2500 AND track = 47",
        start=5,
    )


def test_page_navigates_long_crowded_result_with_cuts(tab, open_page, long_result):
    open_page(long_result)
    assert tab.get_person_ids() == list(range(1, 62))

    def assert_mask_is_synchronized(data_url, frame):
        image = tab.read_stage_image(data_url)
        bar = np.isin(np.arange(192) - frame * 7 % 180, range(6))
        assert np.array_equal(image[1].min(1) > 128, bar)
        assert np.array_equal(image[30].max(1) > 40, bar)

    for frame in (3004, 16, 17, 125, 124, 5):
        tab.seek_frame(frame)
        assert_mask_is_synchronized(None, frame)
    for keys, frame in ((["right"], 6), (["shift", "right"], 16), (["left"], 15)):
        tab.press_keys(*keys)
        tab.wait_for_frame(frame)
    tab.press_keys(" ")
    tab.wait_for_js("stage.dataset.frame > 20")
    assert_mask_is_synchronized(
        *tab.evaluate_js("[stage.toDataURL(), Number(stage.dataset.frame)]")
    )

    tab.press_keys("d")
    tab.wait_for_frame(2500)
    tab.click_element("#merge")
    tab.wait_for_js("$('cards').children.length")
    # The ids with the same color in other shots rank first, in ascending order of time gap.
    assert tab.get_texts("#cards b")[:2] == ["27", "7"]
    tab.click_element("#cards button")
    assert 47 not in tab.get_person_ids()
    tab.press_keys("control", "z")
    assert 47 in tab.get_person_ids()


def test_page_ignores_cancelled_merge_right_drag_and_double_click(
    tab, open_page, block_scene, tmp_path
):
    open_page(write_result(tmp_path / "a", *block_scene))
    tab.select_person(1)
    tab.click_element("#merge")
    tab.press_keys("escape")
    tab.press_keys("right")
    tab.wait_for_frame(1)
    tab.drag_pointer((60, 10), (80, 70), button=RIGHT_BUTTON)
    assert (tab.get_person_ids(), tab.get_texts("#draft-summary")) == ([1, 2, 3], [""])

    tab.click_element("#drop")
    tab.wait_until_idle()
    tab.select_person(2)
    tab.double_click_element("#drop")
    assert tab.get_person_ids() == [3]
    tab.press_keys("control", "z")
    assert tab.get_person_ids() == [2, 3]
    tab.press_keys("control", "shift", "z")
    assert tab.get_person_ids() == [3]


def test_page_hides_solos_splits_and_boxes_people(tab, open_page, frames, true_labels, tmp_path):
    open_page(write_result(tmp_path / "a", frames, true_labels % 3))
    tab.seek_frame(20)
    tab.click_element('[data-id="2"] .hide')
    assert tab.read_overlay_mask()[50, [40, 110]].tolist() == [True, False]
    tab.click_element('[data-id="2"] .solo')
    assert tab.read_overlay_mask()[50, [40, 110]].tolist() == [False, True]
    tab.click_element('[data-id="2"] .solo')

    tab.drag_pointer((40, 30))
    tab.click_element("#split")
    assert tab.get_person_ids() == [1, 2, 3]
    tab.drag_pointer((98, 28), (121, 81))
    assert tab.get_texts("#draft-summary") == ["Frame 20: box round 2"]
    tab.press_keys("escape")
    tab.drag_pointer((149, 39), (170, 88))
    tab.press_keys("enter")
    assert tab.get_person_ids() == [1, 2, 3, 4]


def test_click_maps_to_video_pixel_after_zoom(tab, open_offline_page, block_scene, tmp_path):
    open_offline_page(write_result(tmp_path / "a", *block_scene))
    tab.select_person(1)
    tab.zoom_stage(3)
    tab.drag_pointer((96 + 42, 48 - 21))
    # Three notches zoom by e^0.75 = 2.117, about the center.
    ((x, y),) = read_entries(tab.save_corrections())[0]["points"]
    assert (x, y) == pytest.approx((96 + 42.5 / 2.117, 48 - 20.5 / 2.117), abs=1.5)


def test_offline_click_is_saved_applied_and_displayed(
    tab, open_offline_page, frames, truncated_labels, tmp_path
):
    directory = write_result(tmp_path / MARKUP_NAME, frames, truncated_labels, LOW_CONFIDENCE_SQL)
    open_offline_page(directory)
    assert tab.get_texts("h1") == [f"{MARKUP_NAME}.mp4"]
    tab.press_keys("d")
    tab.wait_for_frame(20)
    assert not tab.read_overlay_mask()[45:56, 33:37].any()
    tab.drag_pointer((40, 50))
    tab.press_keys("enter")
    tab.wait_until_idle()
    tab.load_page()
    path = tab.save_corrections()
    assert read_entries(path) == [{"frame": 20, "id": 1, "points": [[40, 50]]}]
    assert shlex.split(tab.get_texts("#command")[0]) == [
        "hvx",
        f"input={directory}",
        f"prompts=$HOME/Downloads/{path.name}",
        "export=review",
    ]

    open_offline_page(directory, f"prompts={path}")
    tab.wait_for_frame(20)
    assert tab.get_texts("#revisions li") == ["1. Frame 20: add to 1", "0. The original"]
    assert tab.read_overlay_mask()[45:56, 33:37].all()
    assert tab.get_texts("#entries li") == []


def test_offline_page_stays_synchronized_with_store(
    tab, open_offline_page, worker, block_scene, tmp_path
):
    open_offline_page(directory := write_result(tmp_path / "a", *block_scene))
    for person_id in (1, 2):
        tab.select_person(person_id)
        tab.click_element("#drop")
    shutil.copytree(directory, tmp_path / "copy")
    tab.load_page((tmp_path / "copy/review.html").as_uri())
    assert tab.get_person_ids() == [1, 2, 3]
    tab.load_page((directory / "review.html").as_uri())
    assert worker.run_command(directory, f"prompts={tab.save_corrections()}").ids == [3]

    # Undo an applied edit, without a reload.
    tab.press_keys("control", "z")
    assert tab.get_person_ids() == [2, 3]
    assert worker.run_command(directory, f"prompts={tab.save_corrections()}").ids == [2, 3]
    open_offline_page(directory, "revision=0")
    assert (tab.get_person_ids(), tab.get_texts("#entries li")) == ([1, 2, 3], [])


def test_offline_page_reports_missing_segment(tab, open_offline_page, tmp_path):
    frames, labels = np.zeros((130, 3, 18, 34), np.uint8), np.zeros((130, 18, 34))
    open_offline_page(directory := write_result(tmp_path / "a", frames, labels))
    (directory / "review/reel-1.js").unlink()
    tab.press_keys("end")
    wait_until(lambda: "reel-1.js is missing" in tab.get_texts("#notice")[0])
    assert tab.evaluate_js("stage.dataset.frame") == "0"


def test_served_page_workflow(
    tab, start_server, worker, block_scene, frames, true_labels, truncated_labels, tmp_path
):
    candidates = [Candidate(30, 140, 40, 160, 88, 0.8)]
    labels = truncated_labels % 3
    write_result(tmp_path / "out/confident", *block_scene)
    directory = write_result(
        tmp_path / "out" / MARKUP_NAME, frames, labels, LOW_CONFIDENCE_SQL, candidates=candidates
    )
    worker.run_command(directory, "export=mot")
    old_export = (directory / "mot.txt").read_text()
    tab.driver.get(start_server(tmp_path / "out"))
    assert tab.get_texts("td a") == [MARKUP_NAME, "confident"]
    tab.load_page(tab.find_element("td a").get_attribute("href"))

    tab.press_keys("d")
    tab.wait_for_frame(20)
    for key, revision in (("escape", 0), ("enter", 1)):
        assert not tab.read_overlay_mask()[45:56, 33:36].any()
        tab.drag_pointer((44, 50))
        tab.wait_for_js("stage.dataset.previewed == 1")
        assert tab.read_overlay_mask()[45:56, 33:36].all()
        tab.press_keys(key)
        tab.wait_until_idle()
        assert hvx.load(directory).revision == revision
    assert compute_frame_ious(hvx.load(directory), true_labels, 1).min() > 0.9
    tab.press_keys("right")
    tab.wait_for_frame(21)
    assert tab.read_overlay_mask()[45:56, 34:37].all()

    tab.press_keys("b")
    tab.drag_pointer((60, 20), (70, 20))
    tab.press_keys("e")
    tab.drag_pointer((65, 15), (65, 25))
    tab.press_keys("enter")
    tab.wait_until_idle()
    assert hvx.load(directory).labels()[21, 20, [60, 65, 70]].tolist() == [1, 0, 1]

    tab.press_keys("l")
    tab.click_element("#untracked button")
    assert tab.get_person_ids() == [1, 2, 3]
    assert compute_frame_ious(hvx.load(directory), true_labels, 3).min() > 0.8
    assert tab.get_texts("#untracked button") == []

    assert (directory / "mot.txt").read_text() == old_export
    tab.click_element("#export")
    tab.wait_until_idle()
    assert (directory / "mot.txt").read_text() != old_export
    tab.click_element("#revisions li:last-child button")
    assert tab.get_person_ids() == [1, 2]
    tab.load_page()
    assert hvx.load(directory).labels().equal(labels)
    tab.click_element("#redo")
    tab.wait_until_idle()
    assert tab.get_texts("#revisions [aria-current=true]") == ["1. Frame 20: add to 1"]

    # An edit from a command or another tab appears without a reload.
    (tmp_path / "drop.json").write_text('[{"drop": 2}]')
    worker.run_command(directory, f"prompts={tmp_path / 'drop.json'}")
    wait_until(lambda: tab.get_texts("#rows b") == ["1"])

    # The command takes id 4, which this tab's draft uses.
    tab.seek_frame(30)
    tab.drag_pointer((99, 29), (120, 80))
    (tmp_path / "split.json").write_text('[{"split": 1, "frame": 25, "new_id": 4}]')
    worker.run_command(directory, f"prompts={tmp_path / 'split.json'}")
    wait_until(lambda: tab.get_texts("#rows b") == ["1", "4"])
    tab.press_keys("enter")
    assert tab.get_person_ids() == [1, 4, 5]


def test_page_jumps_to_hide_moments_and_an_edit_withdraws_the_video(
    tab, start_server, worker, frames, true_labels, tmp_path
):
    labels = true_labels % 3
    labels[10:17] *= labels[10:17] != 1
    directory = write_result(tmp_path / "a", frames, labels)
    worker.run_command(directory, "export=hide", "keep=[1,2]")
    tab.load_page(start_server(directory))
    tab.click_element("#next-hide-moment")
    tab.wait_for_frame(17)
    assert "kept id 1 reappears" in tab.get_texts("#notice")[0]

    tab.select_person(2)
    tab.click_element("#drop")
    tab.wait_until_idle()
    assert [path.name for path in directory.glob("hide*")] == ["hide.outdated.mp4"]
