"""GPU code paths: padded batches, CUDA graphs, batching across clips, and out-of-memory retries."""

import numpy as np
import pytest
import torch
from color_models import create_color_pipeline
from synthetic_scenes import DEVICES, create_trajectory, render_scene

import hvx.pipeline
from hvx.boxes import compute_rois
from hvx.errors import HvxError
from hvx.models.colors import compute_color_signatures
from hvx.models.sam import CropSam
from hvx.models.sam.parts import SamParts
from hvx.ops.filters import resize_images
from hvx.pipeline import compose
from hvx.propagation import propagator
from hvx.results.records import ChunkResult
from hvx.runtime import batcher, capacity, crops
from hvx.runtime.chunks import Chunk
from hvx.runtime.graphs import GraphedFunction
from hvx.runtime.tasks import Request, gather_tasks, submit_request

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def list_masks(results):
    return [
        (p.track, p.frame, p.left, p.top, p.scores.tobytes())
        for result in results
        for p in result.patches
    ]


def run_stream(pipeline, frames, checkpoint=None):
    results = pipeline.stream_results(
        lambda n: iter(frames[n:]), first=0, fps=25, checkpoint=checkpoint
    )
    return list(results)


def render_crowd(length=60):
    return render_scene(
        length, *(create_trajectory(10 + 40 * n, 0.5, y=10 + 8 * n) for n in range(4))
    )[0]


@pytest.fixture(params=DEVICES)
def enable_padding(request, monkeypatch):
    """A function that forces ROI padding, in several batches, and returns the device."""

    def patch_crops():
        monkeypatch.setattr(crops, "_MAX_PADDED_BYTES", 1_000_000)
        monkeypatch.setattr(crops, "should_pad", lambda _: True)
        return request.param

    return patch_crops


def generate_rois(seed, count=12):
    """Return noise frames, frame indices with repeats, and ROIs that vary in size."""
    generator = torch.Generator().manual_seed(seed)
    frames = (255 * resize_images(torch.rand(5, 3, 30, 60, generator=generator), (96, 192))).byte()
    corners = np.sort(np.random.default_rng(seed).uniform(-20, 210, (count, 2, 2)), 1)
    rois = compute_rois(corners.reshape(count, 4), 0, (48, 32), (192, 96))
    return frames, [n % 5 for n in range(count)], rois


@pytest.mark.parametrize("seed", range(3))
def test_padded_crops_match_interpolate(seed, enable_padding):
    frames, indices, rois = generate_rois(seed)
    expected = crops.sample_crops([frames[n] for n in indices], rois, (48, 32))
    device_frames = list(frames.to(enable_padding()))
    actual = crops.sample_crops([device_frames[n] for n in indices], rois, (48, 32)).cpu()
    torch.testing.assert_close(actual, expected, atol=1.01 / 255, rtol=0)
    assert (actual - expected).abs().mean() < 0.02 / 255


@pytest.mark.parametrize("edges", [0, 2.5])
@pytest.mark.parametrize("seed", range(3))
def test_padded_fields_match_unpadded_patches(seed, edges, enable_padding):
    frames, indices, rois = generate_rois(seed)
    noise = torch.randn(len(rois), 6, 4, generator=torch.Generator().manual_seed(seed))
    fields = 6 * resize_images(noise, (64, 48))
    parts = [
        compose.MaskField(n, indices[n], rois[n], fields[n], 1, False) for n in range(len(rois))
    ]

    def render_scores(device):
        chunk = Chunk(list(frames.to(device)), 0, 0, 5, 0, 25, True)
        canvas = np.zeros((len(parts), 96, 192), int)
        for p in compose.compose_patches(parts, chunk, edges):
            canvas[p.track, p.top :, p.left :][: len(p.scores), : p.scores.shape[1]] = p.scores
        return canvas

    expected = render_scores("cpu")
    difference = np.abs(render_scores(enable_padding()) - expected)
    assert expected.any((1, 2)).all()
    assert difference.max() <= 1 and difference.sum() < 0.002 * (expected > 0).sum()


def test_sam_never_synchronizes_with_host_at_either_crop_size():
    from transformers import Sam2VideoConfig, Sam2VideoModel

    parts = SamParts(Sam2VideoModel(Sam2VideoConfig()), (128, 96), 2)
    network = CropSam(parts.to("meta"), (128, 96))
    with torch.device("meta"):
        large, small = torch.empty(3, 3, 128, 96), torch.empty(3, 3, 96, 64)
        points, labels = torch.empty(3, 11, 2), torch.empty(3, 11, dtype=torch.long)
        prior = torch.empty(3, 32, 24)

    def run_method(call, *arguments):
        return batcher._segment_and_embed(call, compute_color_signatures, [128, 96], *arguments)

    with torch.inference_mode():
        first = run_method(network.segment_from_points, large, points, labels, prior)
        for images in (small, large):
            actual = run_method(
                network.segment_from_memories, images, torch.stack([first.memory] * 2, 1)
            )
            assert [part.shape for part in actual] == [part.shape for part in first]


@needs_cuda
@torch.inference_mode()
def test_cuda_graph_uses_current_inputs_and_constants():
    def add_pairs(rows, pairs, weight):
        return rows + weight * pairs.unflatten(0, (-1, 2)).sum(1)

    graphed = GraphedFunction(add_pairs, (2, 8))
    calls = [
        (torch.randn(count, 3, device="cuda"), torch.randn(2 * count, 3, device="cuda"), weight)
        for count, weight in [(5, 1), (7, 1), (1, 1), (5, 2), (9, 1), (3, 1)]
    ]
    for actual, arguments in zip([graphed(*call) for call in calls], calls, strict=True):
        assert actual.equal(add_pairs(*arguments))


def install_spy(pipeline, spy):
    """Call `spy` with each batch of crops that `pipeline` tracks."""
    track = pipeline.mask_model.segment_from_memories
    pipeline.mask_model.segment_from_memories = lambda crops, memories: (
        spy(crops) or track(crops, memories)
    )
    return pipeline


@pytest.mark.parametrize("device", DEVICES)
def test_concurrent_clips_are_batched_together_with_identical_masks(device):
    clips = [
        render_scene(30 + 12 * n, create_trajectory(20 + 30 * n, 1.5 - n, y=5 * n))[0]
        for n in range(4)
    ]
    expected, sizes = (
        [list_masks(run_stream(create_color_pipeline(device=device), clip)) for clip in clips],
        [],
    )
    pipeline = install_spy(
        create_color_pipeline(device=device), lambda crops: sizes.append(len(crops))
    )

    def track_clip(clip):
        results = []
        for step in pipeline.stream_steps(lambda n: iter(clip[n:]), first=0, fps=25):
            if isinstance(step, ChunkResult):
                results.append(step)
            else:
                yield step
        return list_masks(results)

    assert pipeline.batcher.run_task(gather_tasks(map(track_clip, clips))) == expected
    # Each clip has one person, so without concurrency the batch size is 1.
    assert np.mean(sizes) > 1.5


def create_embed_requests(*shapes, batch_size=32):
    frame, roi = torch.zeros(3, 8, 8, dtype=torch.uint8), np.array([0, 0, 8, 8])
    weights = [torch.full(shape, float(n)) for n, shape in enumerate(shapes)]
    return [Request("embed", frame, roi, 1, (mask,), batch_size) for mask in weights]


def test_batches_are_bounded_and_grouped_by_shape_and_results_keep_order():
    pipeline, calls = create_color_pipeline(), []
    pipeline.embedder = lambda _, masks: calls.append(tuple(masks.shape)) or masks[:, 0, :1]
    requests = create_embed_requests((2, 2), (4, 4), (2, 2), (2, 2), (4, 4), batch_size=2)
    assert torch.cat(
        pipeline.batcher.run_task(gather_tasks(map(submit_request, requests)))
    ).tolist() == [0, 1, 2, 3, 4]
    assert sorted(calls) == [(1, 2, 2), (2, 2, 2), (2, 4, 4)]


def test_error_affects_only_requests_in_its_batch():
    pipeline, (good, bad) = create_color_pipeline(), create_embed_requests((2, 2), (4, 4))
    pipeline.embedder = lambda _, masks: masks.view(len(masks), 4)
    pipeline.batcher.run_requests([good, bad])
    assert good.result.tolist() == [0] * 4
    assert isinstance(bad.result, RuntimeError)


@pytest.mark.parametrize(
    ("gib", "batch_size", "clips"), [(0, 1, 1), (1, 4, 1), (5, 16, 2), (8, 32, 4), (80, 32, 8)]
)
def test_batch_size_scales_with_free_memory(gib, batch_size, clips, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gib << 29, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: (gib + 2) << 29)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 << 29)
    gpu = torch.device("cuda")
    assert (capacity.choose_batch_size(gpu), capacity.choose_clip_concurrency(gpu)) == (
        batch_size,
        clips,
    )


def test_resume_keeps_initial_batch_size(monkeypatch):
    frames, sizes = render_crowd(), []
    pipeline = install_spy(create_color_pipeline(), lambda crops: sizes.append(len(crops)))
    monkeypatch.setattr(hvx.pipeline, "choose_batch_size", lambda _: 2)
    first, _ = run_stream(pipeline, frames)
    monkeypatch.setattr(hvx.pipeline, "choose_batch_size", lambda _: 32)
    run_stream(pipeline, frames, first.checkpoint)
    assert max(sizes) == 2
    run_stream(pipeline, frames)
    assert max(sizes) == 4


@pytest.mark.parametrize(
    ("module", "name"),
    [(batcher, "_download_rows"), (propagator, "propagate_masks"), (compose, "_upsample_fields")],
)
def test_out_of_memory_retries_chunk_with_smaller_batches(module, name, monkeypatch, caplog):
    frames, original = render_crowd(), getattr(module, name)
    expected = run_stream(create_color_pipeline(), frames)
    results = create_color_pipeline().stream_results(lambda n: iter(frames[n:]), first=0, fps=25)
    first, failures = next(results), iter([True, True])

    def fail_twice(*arguments):
        if next(failures, False):
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(module, name, fail_twice)
    assert list_masks([first, *results]) == list_masks(expected)
    assert caplog.messages[-1].endswith("batches of 8")


def test_out_of_memory_at_batch_size_1_raises_error(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(batcher, "_download_rows", raise_out_of_memory)
    monkeypatch.setattr(hvx.pipeline, "Pipeline", lambda *_: create_color_pipeline())
    with pytest.raises(HvxError, match="out of memory"):
        hvx.extract(render_crowd(3))


@needs_cuda
def test_video_finishes_under_reduced_gpu_memory_limit(caplog):
    frames = render_crowd()

    def count_mask_pixels():
        torch.cuda.empty_cache()
        pipeline = create_color_pipeline(device="cuda", **{"propagate.size": [512, 384]})
        return sum(
            np.count_nonzero(p.scores) for r in run_stream(pipeline, frames) for p in r.patches
        )

    torch.cuda.reset_peak_memory_stats()
    expected, total = count_mask_pixels(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.8 * torch.cuda.max_memory_allocated() / total)
    try:
        assert count_mask_pixels() == pytest.approx(expected, rel=0.01)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
