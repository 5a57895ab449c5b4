"""`hide` redacts everyone except `keep`, whose pixels are unchanged."""

import logging
from dataclasses import replace

import av
import numpy as np
import pytest
from media_files import (
    compute_mean_error,
    decode_video,
    draw_numbered_images,
    find_beep_time,
    write_tracks,
    write_video,
)
from PIL import Image, ImageDraw, ImageFont

from hvx.errors import HvxError
from hvx.exports import write_export
from hvx.exports.redaction.mask_generator import RedactionMaskGenerator
from hvx.exports.redaction.rendering import redact_planes
from hvx.exports.redaction.selection import follow_kept_people
from hvx.results.records import Candidate, Patch
from hvx.results.store import reassign_spans
from hvx.results.volumes import Volumes
from hvx.video.loading import open_source

STYLES = ["blur", "pixelate", "fill"]


def make_walking_labels(count=50, speed=3, person=1):
    labels = np.zeros((count, 120, 320), np.int32)
    for number, frame in enumerate(labels):
        frame[30:90, 40 + speed * number : 60 + speed * number] = person
    return labels


def create_result(labels, candidates=()):
    volumes = Volumes.from_labels(labels)
    volumes.store.add_candidates(candidates)
    return volumes


def create_generator(volumes, keep=()):
    return RedactionMaskGenerator(volumes, follow_kept_people(volumes, keep, volumes.revision))


def compute_redacted_pixels(volumes, keep=()):
    return np.stack([mask.alpha == 255 for mask in create_generator(volumes, keep)])


def test_track_ends_and_gaps_are_redacted():
    ground_truth = make_walking_labels()
    labels = ground_truth.copy()
    labels[:5] = labels[15:35] = labels[45:] = 0
    hidden = compute_redacted_pixels(create_result(labels))
    assert hidden[ground_truth > 0].all()
    assert hidden.mean() < 0.2


def test_margin_grows_with_speed_and_uncertainty():
    static_area, moving_area = (
        compute_redacted_pixels(create_result(make_walking_labels(13, speed)))[6].sum()
        for speed in (0, 20)
    )
    low_confidence = create_result(make_walking_labels(13, 0))
    low_confidence.store._execute_query("UPDATE patches SET confidence = 0.1")
    assert (
        60 * 20 < static_area < min(moving_area, compute_redacted_pixels(low_confidence)[6].sum())
    )


@pytest.mark.parametrize(
    ("speed", "detection_frames"), [(2, (3, 15, 27, 39)), (0, (0, 99)), (0, (60,))]
)
def test_candidates_are_redacted_between_detection_passes(speed, detection_frames):
    ground_truth = make_walking_labels(45 if speed else 100, speed)
    candidates = [
        Candidate(n, 40 + speed * n, 30, 60 + speed * n, 90, 0.6) for n in detection_frames
    ]
    assert compute_redacted_pixels(create_result(0 * ground_truth, candidates))[
        ground_truth > 0
    ].all()


def test_mask_holes_are_redacted():
    labels = np.zeros((1, 200, 600), int)
    labels[0, :, :200] = 1
    labels[0, 40:120, 60:140] = 0
    assert compute_redacted_pixels(create_result(labels))[0, :, :200].all()


def test_close_up_with_partial_mask_is_redacted_as_a_box():
    labels = np.zeros((1, 200, 200), int)
    labels[0, 20:180, 30:170] = 1
    labels[0, 50:, 50:150] = 0
    assert compute_redacted_pixels(create_result(labels))[0, 20:180, 30:170].all()


def test_reappearance_of_kept_person_is_a_risky_frame():
    labels = make_walking_labels()
    labels[20:30] = 0
    [(frame, reason, _)] = create_generator(create_result(labels), [1]).risks.get_moments()
    assert frame == 30 and "kept id 1 reappears" in reason


def test_boxes_are_not_propagated_across_a_cut():
    labels = make_walking_labels(20)
    labels[10:] = 0
    volumes = create_result(labels, [Candidate(9, 200, 10, 230, 80, 0.9)])
    volumes.shots = [0, 10]
    assert compute_redacted_pixels(volumes).any((1, 2)).tolist() == [True] * 10 + [False] * 10


def test_dropped_or_unselected_person_is_redacted(tmp_path):
    labels = make_walking_labels(4) + make_walking_labels(4, person=2)[:, :, ::-1]
    store = create_result(labels).store
    store.add_revision(reassign_spans(store.get_spans(), 2, 0))
    assert Volumes(store).ids == [1]
    assert compute_redacted_pixels(Volumes(store), [1])[labels == 2].all()

    video = open_source(write_video(tmp_path / "a.mp4", np.zeros((*labels.shape, 3), "B")))
    path = write_export("hide", create_result(labels).select([1]), tmp_path, video, hide="fill")
    assert np.array(decode_video(path)[1])[labels > 0].min() > 100


def test_superseded_mask_and_duplicate_candidate_of_kept_person_are_ignored():
    store = create_result(make_walking_labels(3, 0), [Candidate(1, 39, 29, 61, 91, 0.9)]).store
    new = [Patch(9, n, 41, 30, np.ones((60, 20), "B"), 1, True) for n in range(3)]
    store.add_revision([replace(span, track=9) for span in store.get_spans()], new)
    assert not compute_redacted_pixels(Volumes(store), [1]).any()
    with pytest.raises(HvxError, match="person_id=4 does not exist"):
        create_generator(Volumes(store), [4])


@pytest.mark.parametrize("seed", range(12))
def test_all_hidden_pixels_are_redacted_and_kept_pixels_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    height, width = 2 * rng.integers(1, [60, 900])
    labels = np.zeros((3, height, width), np.int32)
    for frame in labels:
        for person in rng.permutation([1, 2, 3, 4]):
            (top, left), (box_height, box_width) = (
                rng.integers([height, width]),
                rng.integers(1, 99, 2),
            )
            frame[top : top + box_height, left : left + box_width] = person
    labels[0, 0, 0] = 1
    volumes = create_result(labels, [Candidate(1, -5, -5, width / 2, height + 5, 0.5)])
    for ground_truth, mask in zip(labels, create_generator(volumes, [1]), strict=True):
        before = [rng.integers(0, 256, (height // n, width // n), "B") for n in (1, 2, 2)]
        redact_planes(after := [plane.copy() for plane in before], mask, STYLES[seed % 3])
        for old, new, n in zip(before, after, (1, 2, 2), strict=True):
            assert (new == old).repeat(n, 0).repeat(n, 1)[ground_truth == 1].all()
        if (ground_truth > 1).any():
            assert (mask.alpha[ground_truth > 1] == 255).all()
            assert np.abs(after[0][ground_truth > 1] - 128.0).mean() < 20


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("size", [24, 100, 900])
def test_redacted_text_is_indistinguishable_at_any_size(style, size):
    """Redaction removes 99% of the variance of the difference between two words."""
    labels = np.zeros((1, size + 20, size + 20), np.int32)
    labels[0, 10:-10, 10:-10] = 1
    [mask], originals, hidden = create_generator(create_result(labels)), [], []
    for word in ("HOUSE", "SHORE"):
        image = Image.new("L", labels.shape[1:], 220)
        font = ImageFont.load_default(size // 4)
        ImageDraw.Draw(image).text([size / 2 + 10] * 2, word, 20, font, "mm")
        planes = [np.array(image), np.array(image.reduce(2)), np.array(image.reduce(2))]
        redact_planes(planes, mask, style)
        originals.append(np.asarray(image, float))
        hidden.append(planes[0].astype(float))
    assert np.var(hidden[0] - hidden[1]) < 0.01 * np.var(originals[0] - originals[1])


def test_hide_keeps_timestamps_and_audio_and_drops_metadata(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hvx")
    private_tags = {
        "location": "+48.8577+002.2950/",
        "make": "SECRET",
        "creation_time": "2020-02-02",
    }

    def add_private_tags(stream):
        stream.metadata.update(handler_name="SECRET camera")
        audio = stream.container.add_stream("aac", 48000, layout="mono")
        audio.metadata.update(handler_name="SECRET microphone", creation_time="2020-02-02")
        wave = 0.5 * np.sin(np.arange(48000) / 8) * (np.arange(48000) > 24000)
        frame = av.AudioFrame.from_ndarray(wave[None].astype("f"), "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        stream.container.mux(audio.encode(frame) + audio.encode())

    times = [0, 40, 90, 500, 540, 900]
    source = tmp_path / "a.mov"
    write_video(
        source,
        draw_numbered_images(6, 320, 120),
        times=times,
        metadata=private_tags,
        setup=add_private_tags,
    )
    assert source.read_bytes().count(b"SECRET") >= 3
    labels = make_walking_labels(6) + make_walking_labels(6, person=2)[:, :, ::-1]
    volumes = create_result(labels, [Candidate(3, 150, 0, 170, 20, 0.9)])
    path = write_export("hide", volumes, tmp_path, open_source(source), keep=[1])
    assert not any(text in path.read_bytes() for text in (b"SECRET", b"48.85", b"loci"))
    with av.open(path) as container:
        assert [stream.type for stream in container.streams] == ["video", "audio"]
        assert not any("creation_time" in item.metadata for item in (container, *container.streams))
    (actual_times, after), (_, before) = decode_video(path), decode_video(source)
    assert actual_times == pytest.approx(np.array(times) / 1000)
    assert find_beep_time(path) == pytest.approx(find_beep_time(source), abs=0.003)
    assert compute_mean_error(np.array(after)[labels == 1], np.array(before)[labels == 1]) < 3
    assert "frame 3): a likely person has no track" in caplog.text


def test_hide_writes_one_video_track_and_pads_odd_size(tmp_path):
    video = open_source(write_tracks(tmp_path / "a.mp4", (1, 3, 3), 1))
    with av.open(
        write_export("hide", create_result(np.ones((3, 64, 96))), tmp_path, video)
    ) as container:
        assert len(container.streams) == 1
    odd_size_video = open_source(
        write_video(tmp_path / "b.mkv", draw_numbered_images(1, 95, 63), "ffv1", "bgr0")
    )
    path = write_export(
        "hide", create_result(np.ones((1, 63, 95))), tmp_path, odd_size_video, hide="fill"
    )
    assert compute_mean_error(decode_video(path)[1][0], np.full((64, 96, 3), 130)) < 2
