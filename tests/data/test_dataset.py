"""`hvx.data.Clips` on synthetic results with known pixels and labels."""

import pickle
import re
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import hvx
from hvx.config import load_config
from hvx.data import Clips, ShuffledRuns, collate
from hvx.jobs.clip import VideoClip
from hvx.results.recorded_source import save_source_record
from hvx.results.records import ChunkResult, Patch
from hvx.results.store import STORE_FILENAME, Span, Store
from hvx.video.source import VideoSource

FRAME_COUNT, CUT_FRAME, LOW_CONFIDENCE_FRAME = 14, 9, 2


def make_labels(frame):
    """Person 1 moves right. Person 300 is static, on frames 1 to 5."""
    labels = np.zeros((32, 48), np.int32)
    labels[8:24, 4 + frame : 12 + frame] = 1
    labels[8:12, 4 + frame : 7 + frame] = 0
    labels[6:26, 16:26][labels[6:26, 16:26] == 0] = 300 * (1 <= frame <= 5)
    return labels


def make_image(frame, blue_offset=0):
    """Red encodes person 1, green person 300, and blue the frame number."""
    labels = make_labels(frame)
    planes = [
        (labels == 1) * 255,
        (labels == 300) * 255,
        np.full_like(labels, 10 * frame + blue_offset),
    ]
    return np.stack(planes, -1).astype(np.uint8)


def write_video(path, blue_offset=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", 10, {"qp": "0", "g": "5"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 48, 32, "rgb24"
        for frame in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_image(frame, blue_offset))))
        container.mux(stream.encode())
    return path


def write_result(directory, video, finished=True, damage=None, **options):
    clip = VideoClip(video, load_config("balanced", options))
    frames = range(clip.start, FRAME_COUNT)
    patches = [
        Patch(person, t, 0, 0, mask.astype(np.uint8), 0.25 if (t, person) == (2, 300) else 1, True)
        for t in frames
        for person in (1, 300)
        if (mask := make_labels(t) == person).any()
    ]
    directory.mkdir(parents=True)
    header = clip.build_header(clip.compute_fingerprint())
    with closing(Store.create(directory / STORE_FILENAME, header)) as store:
        chunk = ChunkResult(FRAME_COUNT, patches, {1: 1, 300: 300}, [CUT_FRAME], {}, b"")
        store.append_chunk(chunk, [t / 10 for t in frames])
        save_source_record(store, clip.get_source_location())
        if finished:
            store.mark_finished(damage)
    return directory


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "walk.mkv")


@pytest.fixture
def result(tmp_path, video):
    return write_result(tmp_path / "out" / "day 1" / "walk", video)


def list_clip_frames(clips):
    return [target["frames"].tolist() for _, target in clips]


def test_pixels_masks_boxes_and_ids_are_aligned(result):
    clips = Clips(result.parent.parent, 4, stride=1, min_confidence=0)
    assert len(clips) == 8
    for video, target in clips:
        frames, masks = target["frames"].tolist(), target["masks"]
        assert type(video) is tv_tensors.Video
        assert type(masks) is type(target["ignore"]) is tv_tensors.Mask
        assert np.array_equal(video.permute(0, 2, 3, 1), [make_image(t) for t in frames])
        assert np.array_equal(masks, [make_labels(t) for t in frames])
        assert not target["ignore"].any()
        instance_masks = masks[target["times"]] == target["ids"][:, None, None]
        assert instance_masks.sum() == (masks > 0).sum()
        assert target["boxes"].equal(masks_to_boxes(instance_masks) + torch.tensor([0, 0, 1, 1]))
        assert target["boxes"].canvas_size == (32, 48)
        assert target["result"] == str(result)
    assert clips[0][1]["confidence"].tolist() == [1, 1, 1, 1, 0.25, 1, 1]


def test_clips_stay_within_a_shot_and_the_results_range(result, video, tmp_path):
    assert list_clip_frames(Clips(result, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [9, 10, 11, 12]]
    assert list_clip_frames(Clips(result, 3, step=2, stride=4)) == [
        [0, 2, 4],
        [4, 6, 8],
        [9, 11, 13],
    ]
    assert list_clip_frames(Clips(result, 9)) == [list(range(9))]
    late = Clips(write_result(tmp_path / "late", video, start=0.6), 2, step=2)
    assert list_clip_frames(late) == [[6, 8], [9, 11]]
    assert np.array_equal(late[-1][0].permute(0, 2, 3, 1), [make_image(9), make_image(11)])


@pytest.mark.parametrize("kind", ["video", "images"])
def test_random_access_returns_the_requested_frames(kind, video, tmp_path):
    if kind == "images":
        (video := tmp_path / "frames").mkdir()
        for frame in range(FRAME_COUNT):
            Image.fromarray(make_image(frame)).save(video / f"{frame}.png")
    clips = Clips(write_result(tmp_path / "out", video), 2, step=2, stride=1)
    for index in [0, 3, 4, 4, 9, 1, 6, 7, 0, 8]:
        pixels, target = clips[index]
        assert pixels[:, 2, 0, 0].tolist() == (10 * target["frames"]).tolist()


@pytest.fixture
def seeks(monkeypatch):
    """The start frame of each opened decoder."""
    starts, read = [], VideoSource.read
    monkeypatch.setattr(VideoSource, "read", lambda *call: starts.append(call[1]) or read(*call))
    return starts


def test_clips_that_overlap_share_a_decoder_but_no_memory(result, seeks):
    for video, target in Clips(result, 3, stride=1):
        assert video[:, 2, 0, 0].tolist() == (10 * target["frames"]).tolist()
        video.zero_()
    assert seeks == [0]


def test_clip_is_readable_after_a_decode_error(result, monkeypatch):
    def raise_read_error(*_):
        raise hvx.HvxError("disk read failed")
        yield

    clips = Clips(result, 2)
    with monkeypatch.context() as patch, pytest.raises(hvx.HvxError, match="disk"):
        patch.setattr(VideoSource, "read", raise_read_error)
        clips[0]
    assert clips[0][0][:, 2, 0, 0].tolist() == [0, 10]


def test_each_batch_slot_reuses_its_decoder(video, tmp_path, seeks):
    clips = Clips([write_result(tmp_path / name, video) for name in "abc"], 1)
    order = np.arange(3 * FRAME_COUNT).reshape(3, -1).T.flatten().tolist()
    for pixels, target in DataLoader(clips, 3, sampler=order, collate_fn=collate):
        assert pixels[:, :, 2, 0, 0].tolist() == (10 * target["frames"]).tolist()
    assert seeks == [0, 0, 0]


@pytest.mark.parametrize("count", [1, 5, 97, 1000])
@pytest.mark.parametrize("ranks", [1, 3])
def test_shuffled_runs_distribute_every_clip(count, ranks):
    samplers = [
        ShuffledRuns(range(count), 4, 2, run=7, num_replicas=ranks, rank=rank)
        for rank in range(ranks)
    ]
    shards = [list(sampler) for sampler in samplers]
    assert {len(shard) for shard in shards} == {len(samplers[0])}
    counts = Counter(index for shard in shards for index in shard)
    assert counts.keys() == set(range(count))
    assert counts.total() < count + ranks


def test_shuffled_runs_continue_across_batches_and_change_each_epoch():
    sampler = ShuffledRuns(range(2400), batch_size=4, num_workers=3, run=20)
    first, second = list(sampler), list(sampler)
    batches = np.reshape(first, (-1, 4))
    assert (batches[3:] - batches[:-3] == 1).mean() > 0.94
    assert np.median(np.abs(np.diff(first))) > 200
    assert first != second
    sampler.set_epoch(1)
    assert list(sampler) == second
    with pytest.raises(ValueError, match="rank"):
        ShuffledRuns(range(9), 1, 0, rank=1)


def test_masks_are_uint8_if_every_id_fits(result):
    assert Clips(result, 4)[2][1]["masks"].dtype == torch.int32
    assert Clips(result, 4, select=lambda volumes: [1])[0][1]["masks"].dtype == torch.uint8


def test_documented_training_script_runs(result, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text(encoding="utf-8")
    [script] = [code for code in re.findall("```python(.*?)```", manual, re.S) if "AdamW" in code]
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    exec(script.replace("WORKERS = 4", "WORKERS = 0"), namespace)
    assert namespace["loss"].isfinite()
    assert namespace["network"][0].weight.grad.any()


def test_excluded_people_are_ignored_not_background(result, video, tmp_path):
    people = torch.from_numpy(np.stack([make_labels(t) for t in range(6)]))
    _, target = Clips(result, 6)[0]
    masks, ignore = target["masks"], target["ignore"]
    assert ((masks > 0) ^ ignore)[people > 0].all()
    assert ignore.any((1, 2)).nonzero().tolist() == [[LOW_CONFIDENCE_FRAME]]
    assert ignore[LOW_CONFIDENCE_FRAME, 4, 14:28].all()
    assert masks[LOW_CONFIDENCE_FRAME].equal((people[LOW_CONFIDENCE_FRAME] == 1).int())
    assert target["ids"][target["times"] == LOW_CONFIDENCE_FRAME].tolist() == [1]

    _, target = Clips(result, 6, min_confidence=0, select=lambda volumes: volumes.ids[1:])[0]
    assert target["ignore"].equal(people == 1)
    assert target["masks"].unique().tolist() == [0, 300]
    assert target["ids"].tolist() == [300] * 5

    _, target = Clips(write_result(tmp_path / "top", video, follow={"top": 2}), 6)[0]
    assert target["ignore"].equal(target["masks"] == 0)


def test_targets_include_corrections(result):
    with closing(Store(result / STORE_FILENAME)) as store:
        store.add_revision([Span(1, 7)])
    assert Clips(result, 6)[0][1]["masks"].unique().tolist() == [0, 7]


def test_unfinished_and_corrupt_results_are_skipped(result, video, tmp_path, capfd):
    root = tmp_path / "out"
    write_result(root / "running", video, finished=False)
    write_result(root / "damaged", video, damage="cut short")
    (write_result(root / "broken", video) / STORE_FILENAME).write_bytes(b"not a store" * 99)
    write_result(root / ".trash" / "old", video)
    (root / "loop").symlink_to(root)
    clips = Clips(root, 4)
    assert {target["result"] for _, target in clips} == {str(result)}
    assert len(clips) == 3
    assert sorted(path.name for path in clips.left_out) == ["broken", "damaged", "running"]
    assert capfd.readouterr() == ("", "")


def test_moved_source_is_accepted_and_modified_source_is_rejected(result, video, tmp_path):
    stored = (result / STORE_FILENAME).read_bytes()
    (tmp_path / "moved").mkdir()
    moved = shutil.move(video, tmp_path / "moved")
    with pytest.raises(hvx.HvxError, match="sources="):
        Clips(result, 4)
    assert Clips(result, 4, sources=lambda old: moved)[1][0][0, 2, 0, 0] == 40
    write_video(video, blue_offset=3)
    with pytest.raises(hvx.HvxError, match="is not the source"):
        Clips(result, 4)[0]
    assert (result / STORE_FILENAME).read_bytes() == stored


def test_invalid_arguments_raise_specific_errors(result, tmp_path):
    for options in ({"length": 0}, {"step": 0}, {"stride": -1}, {"min_confidence": 50}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Clips(result, **options)
    with pytest.raises(hvx.HvxError, match="lower length="):
        Clips(result, 10)
    with pytest.raises(hvx.HvxError, match="not a directory"):
        Clips(tmp_path / "gone")
    (tmp_path / "empty").mkdir()
    with pytest.raises(hvx.HvxError, match="contains no result"):
        Clips(tmp_path / "empty")
    with pytest.raises(hvx.HvxError, match="has not finished"):
        Clips(write_result(tmp_path / "running", tmp_path / "walk.mkv", finished=False))
    with pytest.raises(ValueError, match="resize"):
        collate([Clips(result, 4)[0], Clips(result, 4, transforms=v2.Resize(16))[0]])


@pytest.mark.parametrize("select", [None, lambda volumes: []], ids=["people", "nobody"])
def test_v2_transforms_keep_video_and_target_aligned(result, select):
    steps = [v2.RandomHorizontalFlip(1), v2.CenterCrop((28, 44)), v2.Pad(3), v2.Resize((68, 100))]
    transforms = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
    video, target = Clips(result, 4, select=select, transforms=transforms)[1]
    masks = target["masks"]
    assert (video.dtype, target["ignore"].dtype) == (torch.float32, torch.bool)
    assert ((masks > 0) | target["ignore"]).equal(video[:, :2].sum(1) > 0.5)
    instance_masks = masks[target["times"]] == target["ids"][:, None, None]
    assert len(instance_masks) == (0 if select else 6)
    assert torch.allclose(
        target["boxes"], masks_to_boxes(instance_masks) + torch.tensor([0, 0, 1, 1])
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_return_the_same_batches(result, method):
    clips = Clips(result, 4, stride=2, select=lambda volumes: [1], transforms=v2.Resize(16))
    # Read in this process first, so that the workers inherit open decoders.
    expected = list(DataLoader(clips, 2, collate_fn=collate))
    loader = DataLoader(clips, 2, collate_fn=collate, num_workers=1, multiprocessing_context=method)
    for (video, target), (expected_video, expected_target) in zip(loader, expected, strict=True):
        assert (type(video), video.shape) == (tv_tensors.Video, (2, 4, 3, 16, 24))
        assert target["boxes"][0].canvas_size == (16, 24)
        assert target.pop("result") == expected_target.pop("result")
        torch.testing.assert_close(
            (video, target), (expected_video, expected_target), atol=0, rtol=0
        )


def test_distributed_sampler_partitions_the_clips(result, video, tmp_path):
    write_result(tmp_path / "out" / "again", video)
    clip_keys = []
    for rank in range(2):
        clips = pickle.loads(pickle.dumps(Clips(tmp_path / "out", 4)))
        loader = DataLoader(clips, None, sampler=DistributedSampler(clips, 2, rank, seed=1))
        clip_keys += [(target["result"], int(target["frames"][0])) for _, target in loader]
    assert len(clip_keys) == len(set(clip_keys)) == 6
