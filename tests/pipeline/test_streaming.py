"""Chunks, checkpoints and keyframe selection."""

import av
import numpy as np
import pytest
import torch
from color_models import ColorDetector, create_color_pipeline
from synthetic_scenes import DEVICES, create_trajectory, extract_scene, render_scene

import hvx
from hvx.boxes import compute_rois
from hvx.config import load_config
from hvx.errors import HvxError
from hvx.ops import resample
from hvx.ops.filters import blur_images
from hvx.paper.top_down import choose_key_frames
from hvx.runtime.chunks import read_chunks
from hvx.runtime.crops import sample_crops


def summarize_result(result):
    patches = [
        (p.track, p.frame, p.left, p.top, p.scores.tobytes(), p.confidence) for p in result.patches
    ]
    return result.stop, patches, result.identities, result.shots


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["balanced", "paper"])
def test_resume_from_any_chunk_matches_uninterrupted_run(preset, device):
    frames, _ = render_scene(110, create_trajectory(10, 1.2), create_trajectory(290, -2, y=35))

    def run_from_checkpoint(checkpoint):
        pipeline = create_color_pipeline(preset, device)
        return list(
            pipeline.stream_results(
                lambda n: iter(frames[n:]), first=3, fps=25, checkpoint=checkpoint
            )
        )

    expected = run_from_checkpoint(None)
    assert len(expected) == 3
    for n, result in enumerate(expected, 1):
        assert list(map(summarize_result, run_from_checkpoint(result.checkpoint))) == list(
            map(summarize_result, expected[n:])
        )


def test_checkpoint_size_is_bounded():
    frames, _ = render_scene(48, lambda t: (80 + 20 * np.sin(t * np.pi / 24), 20, 20, 50))
    results = create_color_pipeline(**{"tracking.reach": 48}).stream_results(
        lambda n: (frames[t % 48] for t in range(480)), first=0, fps=25
    )
    sizes = [len(result.checkpoint) for result in results]
    # The last chunk ends off the grid, and so has one more keyframe.
    assert max(sizes[6:-1]) < 1.001 * max(sizes[:6])


@pytest.mark.parametrize("size", [(4, 4), (2160, 3840), (4320, 7680)])
@pytest.mark.parametrize("length", [0, 1, 13, 49, 57, 130])
def test_chunks_partition_source_identically_after_resume(length, size):
    def list_chunks(start):
        def read_frames(first):
            return (torch.tensor(n).expand(3, *size) for n in range(first, 5 + length))

        return [
            (
                chunk.start,
                chunk.stop,
                chunk.is_last,
                chunk.buffer_start,
                [int(f[0, 0, 0]) for f in chunk.frames],
            )
            for chunk in read_chunks(read_frames, 5, start, 25, torch.device("cpu"))
        ]

    expected = list_chunks(5)
    assert [n for start, stop, *_ in expected for n in range(start, stop)] == list(
        range(5, 5 + length)
    )
    for n, (start, _, is_last, first, buffer) in enumerate(expected):
        assert buffer == list(range(first, first + len(buffer)))
        assert is_last == (n == len(expected) - 1)
        assert list_chunks(start) == expected[n:]


def test_frames_before_a_read_error_are_kept():
    def read_frames(_):
        yield from render_scene(7, create_trajectory(50))[0]
        raise OSError("broken")

    results = create_color_pipeline().stream_results(read_frames, first=0, fps=25)
    assert len(next(results).patches) == 7
    with pytest.raises(OSError, match="broken"):
        next(results)


def test_keyframes_are_added_only_around_absence_between_scheduled_keyframes():
    frames, truth = render_scene(49, lambda t: None if t in (21, 22) else (60, 20, 20, 50))
    result = extract_scene(frames)
    assert result.labels.flatten(1).any(1).equal(truth.flatten(1).any(1))
    keys = {t for t in range(49) for instance in result.volumes.instances(t) if instance.key}
    assert {20, 23} <= keys
    assert keys - set(range(17, 32)) == {0, 16, 32, 48}


def test_static_mask_boundary_is_stable_at_keyframes():
    # The person's color fades into the background, so the edges and the mask model disagree.
    frames = blur_images(
        render_scene(33, create_trajectory(70, size=(50, 60)))[0].float(), 8
    ).byte()
    result = extract_scene(frames.repeat_interleave(3, 2).repeat_interleave(3, 3))
    changed_pixels = (result.labels[1:] != result.labels[:-1]).sum((1, 2))
    assert result.volumes.instances(16)[0].key
    assert changed_pixels[15:17].max() < 0.02 * (result.labels[16] > 0).sum()


def test_paper_keyframes_are_seeded_and_widely_spaced():
    frames = list(range(100))
    for seed in "abcde":
        keys = choose_key_frames(frames, 0.2, seed)
        assert len(set(keys)) == 20
        assert keys == choose_key_frames(frames, 0.2, seed)
        # Farthest-first selection leaves no frame farther from a keyframe than their minimum gap.
        assert max(min(abs(n - key) for key in keys) for n in frames) <= min(np.diff(keys))
    assert len({tuple(choose_key_frames(frames, 0.2, seed)) for seed in "abcde"}) > 1


@pytest.mark.parametrize("device", DEVICES)
def test_rois_stay_in_frame_and_crops_match_resample(device):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(-20, 210, (20, 2, 2)), 1).reshape(20, 4)
    rois = compute_rois(corners, 0.1, (32, 24), (192, 96))
    assert (rois >= 0).all() and (rois[:, 2:] <= (192, 96)).all()
    frames = render_scene(20, create_trajectory(50, 2))[0]
    expected = resample(frames / 255, torch.from_numpy(rois).float()[:, None], (32, 24))
    crops = sample_crops(list(frames.to(device)), rois, (32, 24)).cpu()
    # At an ROI's border, only `resample` reads the pixels outside it.
    torch.testing.assert_close(crops[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "override",
    ["keyframes.stride=0", "keyframes.size=[100,100]", "follow.region=[0,0,640,480]", "edges=nan"],
)
def test_out_of_range_error_names_config_key(override):
    with pytest.raises(HvxError, match=f"^{override.partition('=')[0]}=.* it must be"):
        load_config(overrides=[override])


def test_backtracking_rereads_file_but_not_stream(tmp_path, monkeypatch):
    frames, _ = render_scene(170, lambda t: (30, 30, 8 + t / 12, 16 + t / 4) if t >= 13 else None)
    with av.open(tmp_path / "late.mkv", "w") as container:
        video = container.add_stream("ffv1", 25, width=192, height=96, pix_fmt="bgr0")
        for frame in frames.permute(0, 2, 3, 1).contiguous().numpy():
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(video.encode())
    pipeline = create_color_pipeline(
        detector=ColorDetector(min_area_fraction=0.048), **{"tracking.miss": 0.2}
    )
    monkeypatch.setattr("hvx.pipeline.Pipeline", lambda *_: pipeline)

    def get_first_frames(*results):
        return [person.first_frame for volumes in results for person in volumes.people]

    assert get_first_frames(hvx.extract(tmp_path / "late.mkv", output=tmp_path, export=[])) == [13]
    assert get_first_frames(hvx.extract(frames)) == [13]
    assert min(get_first_frames(*hvx.Extractor().stream(iter(frames)))) > 48
