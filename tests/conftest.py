import os

# Spinning OpenMP threads would starve the other test processes. It is read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from block_scenes import ColorWorker, create_block_scene


@pytest.fixture
def worker():
    return ColorWorker()


@pytest.fixture
def block_scene():
    return create_block_scene()


@pytest.fixture
def frames(block_scene):
    return block_scene[0]


@pytest.fixture
def true_labels(block_scene):
    return block_scene[1]


@pytest.fixture
def truncated_labels(true_labels):
    """`true_labels` without the lower third of person 1 on frames 16 to 23."""
    labels = true_labels.clone()
    labels[16:24, 42:, :80] = 0
    return labels
