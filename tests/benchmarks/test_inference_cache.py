"""The inference cache does not change masks."""

import pytest
import torch
from color_models import PALETTE, create_color_pipeline

from benchmarks.cache import InferenceCache
from benchmarks.runs import run_pipeline


@pytest.fixture(scope="module")
def frames():
    truth = torch.zeros(20, 96, 192, dtype=torch.long)
    for t, frame in enumerate(truth):
        frame[20:70, 10 + 2 * t : 30 + 2 * t], frame[30 + t : 70, 150:175] = 1, 2
    return PALETTE[truth].permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def uncached(frames):
    run = run_pipeline(create_color_pipeline(), frames)
    assert run.volumes.ids == [1, 2]
    return run


def test_second_run_makes_no_network_calls(frames, uncached, tmp_path):
    def run_cached(frames, **overrides):
        source = create_color_pipeline(**overrides)
        labels = run_pipeline(InferenceCache(tmp_path).wrap_pipeline(source), frames).labels
        return labels, source.detector.call_count, source.mask_model.call_count

    first, second = run_cached(frames), run_cached(frames)
    assert first[0].equal(uncached.labels) and min(first[1:]) > 0
    assert second[0].equal(uncached.labels) and second[1:] == (0, 0)
    assert min(run_cached(frames.flip(-1))[1:]) > 0
    assert run_cached(frames, **{"keyframes.bias": 0.1})[2] == first[2]
