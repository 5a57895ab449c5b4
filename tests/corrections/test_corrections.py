import numpy as np
import pytest
import torch
from block_scenes import compute_frame_ious, write_result
from PIL import Image

from benchmarks.clicks import format_error_reduction
from benchmarks.simulated_clicks import choose_next_click, match_people
from hvx.config import load_config
from hvx.corrections import apply_corrections
from hvx.errors import HvxError
from hvx.models.protocols import MaskCandidates
from hvx.results.run_lengths import decode_mask_rle, encode_mask_rle
from hvx.results.store import Span
from hvx.results.volumes import Volumes


@pytest.fixture
def apply_entries(frames, worker):
    def apply_entries(volumes, *entries):
        corrector = worker.create_corrector(
            volumes.store, load_config(), lambda n: iter(frames[n:])
        )
        apply_corrections(volumes.store, list(entries), lambda: corrector)
        return Volumes(volumes.store)

    return apply_entries


def test_positive_click_restores_only_missing_region(apply_entries, true_labels, truncated_labels):
    corrected = apply_entries(
        Volumes.from_labels(truncated_labels), {"frame": 20, "id": 1, "points": [[40, 52]]}
    )
    assert compute_frame_ious(corrected, true_labels, 1).min() > 0.9
    labels = corrected.labels()
    assert (labels * (labels > 1)).equal(truncated_labels * (truncated_labels > 1))
    assert labels[:8].equal(truncated_labels[:8])
    assert labels[32:].equal(truncated_labels[32:])
    assert corrected.instances(20)[0].key


def test_negative_click_removes_region(apply_entries, true_labels):
    labels = true_labels.clone()
    labels[16:24, 58:70, 30:50] = 1
    corrected = apply_entries(
        Volumes.from_labels(labels), {"frame": 20, "id": 1, "not_points": [[40, 65]]}
    )
    assert compute_frame_ious(corrected, true_labels, 1).min() > 0.9


def test_negative_click_removes_only_its_region_until_it_disappears(apply_entries, true_labels):
    # The model does not predict this hat, and its prediction applies only near the click.
    expected = true_labels.clone()
    for t in range(11, 40):
        expected[t, 2:10, 12 + t : 28 + t] = 1
    labels = expected.clone()
    for t in range(36):
        labels[t, 58:70, 10 + t : 30 + t] = 1
    corrected = apply_entries(
        Volumes.from_labels(labels), {"frame": 2, "id": 1, "not_points": [[22, 65]]}
    )
    assert compute_frame_ious(corrected, expected, 1).min() > 0.95
    assert not (corrected.masks(1) & (labels != 1)).any()
    assert corrected.labels()[36:].equal(labels[36:])


def test_click_next_to_outline_adds_few_pixels(apply_entries, true_labels):
    corrected = apply_entries(
        Volumes.from_labels(true_labels), {"frame": 20, "id": 1, "points": [[50, 30]]}
    )
    assert 1 <= ((corrected.labels()[20] == 1) & (true_labels[20] == 0)).sum() <= 8
    assert compute_frame_ious(corrected, true_labels, 1).min() > 0.97


def test_click_overrides_background_prediction(apply_entries, true_labels):
    corrected = apply_entries(
        Volumes.from_labels(true_labels), {"frame": 20, "id": 1, "points": [[55, 30]]}
    )
    assert corrected.labels()[20, 30, 55] == 1
    assert compute_frame_ious(corrected, true_labels, 1).min() > 0.9


def test_entries_are_idempotent_and_revision_0_is_preserved(apply_entries, truncated_labels):
    entries = {"frame": 20, "id": 1, "points": [[40, 52]]}, {"drop": 2}
    corrected = apply_entries(Volumes.from_labels(truncated_labels), *entries)
    assert apply_entries(corrected, *entries).revision == corrected.revision == 1
    assert apply_entries(corrected, *entries, {"drop": 3}).ids == [1]
    corrected.store.checkout_revision(0)
    assert Volumes(corrected.store).labels().equal(truncated_labels)


@pytest.mark.parametrize("mark", [{"box": [150, 40, 170, 88]}, {"points": [[160, 60]]}])
def test_single_prompt_tracks_new_person_in_both_directions(apply_entries, true_labels, mark):
    corrected = apply_entries(Volumes.from_labels(0 * true_labels), {"frame": 20, "id": 7, **mark})
    assert corrected.ids == [7]
    assert compute_frame_ious(corrected, true_labels, 7, true_id=3).min() > 0.85


def test_propagation_resumes_after_occlusion(apply_entries, frames, true_labels):
    frames[14:24, :, :, 95:125] = 90
    true_labels[14:24, :, 95:125] = 0
    corrected = apply_entries(
        Volumes.from_labels(0 * true_labels), {"frame": 0, "id": 2, "points": [[110, 50]]}
    )
    assert compute_frame_ious(corrected, true_labels, 2).min() > 0.85


def test_propagation_stops_at_cuts(apply_entries, true_labels):
    original = Volumes.from_labels(0 * true_labels)
    original.store._execute_query("UPDATE frames SET shot = 1 WHERE frame IN (15, 25)")
    (person,) = apply_entries(original, {"frame": 20, "id": 2, "box": [100, 30, 120, 80]}).people
    assert (person.first_frame, person.last_frame) == (15, 24)


def write_mask_entry(path, mask, frame, person):
    Image.fromarray(np.asarray(mask)).save(path)
    return {"frame": frame, "id": person, "mask": path}


def test_mask_image_is_exact_and_takes_pixels_from_other_people(
    apply_entries, true_labels, tmp_path
):
    mask = true_labels[20] == 1
    mask[30:35, 50:104] = True
    corrected = apply_entries(
        Volumes.from_labels(true_labels), write_mask_entry(tmp_path / "a.png", mask, 20, 1)
    )
    assert corrected.masks(1)[20].equal(mask)
    assert corrected.masks(2)[20].equal((true_labels[20] == 2) & ~mask)
    # It survives a merge and a nearby correction, but not a correction of the same pixels.
    later_entries = {"merge": [3, 1]}, {"frame": 22, "id": 3, "points": [[40, 30]]}
    assert (
        apply_entries(corrected, *later_entries).masks(3)[20].equal(mask | (true_labels[20] == 3))
    )
    restored = apply_entries(
        corrected, write_mask_entry(tmp_path / "b.png", true_labels[20] == 2, 20, 2)
    )
    assert restored.masks(2)[20].equal(true_labels[20] == 2)


def test_empty_mask_removes_drifted_span(apply_entries, true_labels, tmp_path):
    labels = true_labels * (true_labels == 1)
    labels[25:] = (true_labels[25:] == 2).int()
    empty_entry = write_mask_entry(tmp_path / "a.png", true_labels[0] < 0, 30, 1)
    labels = apply_entries(Volumes.from_labels(labels), empty_entry).labels()
    assert not labels[26:].any()
    assert labels[:25].equal((true_labels[:25] == 1).int())


def test_id_edits_need_no_model_or_video(true_labels):
    store = Volumes.from_labels(true_labels).store
    entries = [{"split": 1, "frame": 30, "new_id": 8}, {"merge": [3, 8]}, {"drop": 2}]
    apply_corrections(store, entries, pytest.fail)
    expected = true_labels * (true_labels != 2)
    expected[30:][true_labels[30:] == 1] = 3
    assert Volumes(store).labels().equal(expected)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"drop": 2}, "drop: id 2 does not exist"),
        ({"merge": [1, 9]}, "merge: id 9 does not exist"),
        ({"split": 1, "frame": 5, "new_id": 3}, "new_id=3 is in use"),
        ({"frame": 5, "id": 9, "not_points": [[3, 3]]}, "id 9 is new and its mask is empty"),
        ({"frame": 5, "id": 9, "box": [60, 60, 90, 90]}, "box: the model predicts an empty mask"),
    ],
)
def test_invalid_entry_rolls_back_revision(apply_entries, true_labels, entry, message):
    original = Volumes.from_labels(true_labels)
    with pytest.raises(HvxError, match=f"entry 2: .*{message}"):
        apply_entries(original, {"drop": 2}, entry)
    assert original.store.get_applied_entries() == []
    assert Volumes(original.store).labels().equal(true_labels)


@pytest.mark.parametrize(("x", "rows"), [(70, slice(20, 41)), (62, slice(27, 34))])
def test_click_selects_candidate_centered_on_it(apply_entries, worker, true_labels, x, rows):
    mask_model = worker.color_pipeline.mask_model

    def predict_candidates(crops, points, labels, logits=None):
        """Return a high-confidence 21 px square, and a low-confidence 7 px one at its left edge."""
        roi, (height, width) = rois[-1], (side // 4 for side in crops.shape[2:])
        xs = roi[0] + (torch.arange(width) + 0.5) * (roi[2] - roi[0]) / width
        ys = roi[1] + (torch.arange(height) + 0.5)[:, None] * (roi[3] - roi[1]) / height
        squares = [
            radius - torch.maximum(abs(xs - center), abs(ys - 30.5))
            for center, radius in ((70.5, 10.5), (62.5, 3.5))
        ]
        return MaskCandidates(torch.stack(squares)[None] / 100, torch.tensor([[0.9, 0.5]]))

    rois, run_requests = [], worker.color_pipeline.batcher.run_requests
    worker.color_pipeline.batcher.run_requests = lambda requests: (
        rois.append(requests[0].roi) or run_requests(requests)
    )
    mask_model.predict_candidates = predict_candidates
    corrected = apply_entries(
        Volumes.from_labels(true_labels), {"frame": 20, "id": 1, "points": [[x, 30]]}
    )
    assert (corrected.labels()[20, :, x] == 1).nonzero()[:, 0].tolist() == list(range(96))[rows]


def test_box_replaces_drifted_mask(apply_entries, true_labels):
    labels = true_labels * (true_labels == 1)
    labels[25:] = (true_labels[25:] == 2).int()
    corrected = apply_entries(
        Volumes.from_labels(labels), {"frame": 26, "id": 1, "box": [36, 10, 56, 58]}
    )
    assert compute_frame_ious(corrected, true_labels, 1).min() > 0.85


def test_strokes_are_exact_and_survive_later_clicks(apply_entries, true_labels):
    mark = {"frame": 20, "id": 1}
    strokes = [
        mark | {"brush": [[50, 20], [60, 20]], "radius": 0.5},
        mark | {"eraser": [[31, 12], [31, 22]], "radius": 0.5},
    ]
    expected = true_labels[20] == 1
    expected[20, 50:61], expected[12:23, 31] = True, False
    corrected = apply_entries(Volumes.from_labels(true_labels), *strokes)
    assert corrected.masks(1)[20].equal(expected)
    assert corrected.instances(20)[0].confidence == 1
    assert apply_entries(corrected, mark | {"points": [[40, 40]]}).masks(1)[20].equal(expected)


def test_later_click_does_not_restore_pixels_removed_by_propagation(apply_entries, true_labels):
    labels = true_labels.clone()
    labels[19, 10:14, :80] = 0
    original = Volumes.from_labels(labels)
    # Simulate a propagated patch, whose tracklet is not in revision 0.
    original.store._execute_query("UPDATE patches SET track = 9 WHERE track = 1 AND frame = 19")
    original.store.add_revision([*original.store.get_spans(), Span(9, 1)])
    corrected = apply_entries(original, {"frame": 19, "id": 1, "points": [[40, 40]]})
    assert corrected.labels()[19].equal(labels[19])


def test_confidence_is_lower_after_click_on_background(
    apply_entries, true_labels, truncated_labels
):
    corrected = apply_entries(
        Volumes.from_labels(truncated_labels), {"frame": 20, "id": 1, "points": [[40, 52]]}
    )
    assert corrected.instances(19)[0].confidence > 0.7
    background_clicks = {"frame": 20, "id": 1, "points": [[58, 20], [58, 35], [58, 50]]}
    degraded = apply_entries(Volumes.from_labels(true_labels), background_clicks)
    assert degraded.instances(20)[0].confidence < corrected.instances(20)[0].confidence


def test_undo_reverts_one_entry_and_reapplies_later_entries(
    apply_entries, true_labels, truncated_labels
):
    click = {"frame": 20, "id": 1, "points": [[40, 52]]}
    volumes = apply_entries(
        apply_entries(Volumes.from_labels(truncated_labels), {"drop": 2}), click
    )
    for _ in range(2):
        volumes = apply_entries(volumes, {"undo": {"drop": 2}})
        assert (volumes.ids, volumes.revision) == ([1, 2, 3], 3)
        assert volumes.store.get_applied_entries() == [click]
    assert compute_frame_ious(volumes, true_labels, 1).min() > 0.9


def test_command_logs_progress(worker, frames, truncated_labels, tmp_path, caplog):
    (path := tmp_path / "fix.json").write_text('[{"frame": 20, "id": 1, "points": [[40, 52]]}]')
    with caplog.at_level("INFO", "hvx"):
        worker.run_command(
            write_result(tmp_path / "a", frames, truncated_labels), f"prompts={path}"
        )
    assert "correction 1 of 1, frames: 1" in caplog.messages


def test_correction_settings_do_not_change_result_identity():
    assert (
        load_config(overrides=["corrections.outline_radius_frames=3"]).settings
        == load_config().settings
    )


def test_mask_rle_round_trips():
    rng = np.random.default_rng(0)
    for fraction in (0, 0.02, 0.5, 1):
        mask = rng.random((9, 13)) < fraction
        assert np.array_equal(decode_mask_rle(encode_mask_rle(mask), mask.shape), mask)


def test_simulated_click_is_at_center_of_largest_error():
    true_labels, labels = np.zeros((2, 30, 30), np.uint8)
    true_labels[5:25, 5:14], labels[5:16, 5:14], labels[5:10, 20:25] = 2, 7, 7
    assert choose_next_click(labels == 7, true_labels, 2) == {"points": [[9, 20]]}
    assert match_people(labels, true_labels) == {2: (7, 99 / 205)}
    assert format_error_reduction([(0.5, 0.8), (0.9, 0.9)]) == "50%"
