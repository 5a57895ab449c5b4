"""`Extractor.extract_batch`, on the real pipeline with fake networks."""

import gc
import weakref

import pytest
import torch
from color_models import create_color_pipeline
from synthetic_scenes import create_trajectory, render_scene

import hvx
from benchmarks.synthetic import write_video
from hvx.jobs.worker import Worker


@pytest.fixture(autouse=True)
def batch_sizes(monkeypatch):
    """Use fake networks, and return the list that receives the size of each tracking batch."""
    pipeline, sizes = create_color_pipeline(), []
    segment = pipeline.mask_model.segment_from_memories
    pipeline.mask_model.segment_from_memories = lambda crops, *arguments: (
        sizes.append(len(crops)) or segment(crops, *arguments)
    )
    monkeypatch.setattr(Worker, "get_pipeline", lambda *_: pipeline)
    return sizes


def create_clip(length, x=10):
    return render_scene(length, create_trajectory(x, 1))[0]


def assert_equal_results(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        for name in ("people", "shots", "fingerprint", "complete", "source"):
            assert getattr(actual, name) == getattr(expected, name)
        assert actual.ids
        assert actual.times() == expected.times()
        assert actual.labels().equal(expected.labels())


def test_clips_of_a_tensor_share_batches(batch_sizes):
    clips, extractor = torch.stack([create_clip(20, x) for x in (10, 50, 90)]), hvx.Extractor()
    expected = [extractor(clip, fps=30) for clip in clips]
    separate_sizes = batch_sizes.copy()
    batch_sizes.clear()
    assert_equal_results(extractor.extract_batch(clips, fps=30), expected)
    assert sum(batch_sizes) == sum(separate_sizes) > 0
    assert len(batch_sizes) <= len(separate_sizes) / 2


def test_mixed_sources_equal_separate_calls_in_order(tmp_path):
    path = write_video(tmp_path / "clip.mp4", create_clip(6))

    def create_sources():
        cropped = create_clip(9, 40)[:, :, :80, :120].permute(0, 2, 3, 1).numpy()
        return [create_clip(60), cropped, iter(create_clip(12, 70)), create_clip(1)[0], path]

    extractor = hvx.Extractor(together=2)
    expected = [extractor(source) for source in create_sources()]
    assert_equal_results(extractor.extract_batch(create_sources()), expected)
    assert extractor.extract_batch([]) == []


def test_at_most_together_clips_are_retained():
    references, retained_counts = [], []

    def generate_clips():
        for length in (9, 2, 3, 2, 2, 2):
            gc.collect(1)
            references.append(weakref.ref(clip := create_clip(length)))
            retained_counts.append(sum(reference() is not None for reference in references))
            yield clip

    assert len(hvx.Extractor(together=2).extract_batch(generate_clips())) == 6
    # The loop variable of the consumer still refers to the previous clip.
    assert max(retained_counts) <= 3


CLIP = create_clip(4)


@pytest.mark.parametrize(
    ("clips", "message"),
    [
        (CLIP, r"\(B, T, 3, H, W\).*not \(4, 3, 96, 192\)"),
        ("clip.mp4", "not str"),
        (None, "not NoneType"),
        (CLIP[None].long(), "clip 0: frame 0 must be uint8"),
        ([CLIP, CLIP[:0]], "clip 1: there are no frames"),
        ([CLIP, None], "clip 1: a source of type NoneType"),
        ([CLIP, CLIP, "missing.mp4"], "clip 2: .*missing.mp4"),
    ],
)
def test_invalid_clip_is_rejected_before_inference(clips, message, batch_sizes):
    with pytest.raises(hvx.HvxError, match=message) as error:
        hvx.Extractor().extract_batch(clips)
    assert "\n" not in str(error.value)
    assert not batch_sizes


def test_invalid_later_frame_names_its_clip():
    extractor = hvx.Extractor()
    with pytest.raises(hvx.HvxError, match=r"^clip 1: frame 4 is 192x95"):
        extractor.extract_batch([create_clip(20), [*CLIP, CLIP[0, :, 1:]]])
    assert extractor.extract_batch([CLIP])[0].ids == [1]


@pytest.mark.parametrize("keys", [{"output": "out"}, {"export": "mot"}, {"detections": "a.txt"}])
def test_single_clip_keys_are_rejected(keys):
    with pytest.raises(hvx.HvxError, match=f"{next(iter(keys))}= is for one clip"):
        hvx.Extractor(**keys).extract_batch([CLIP])
