"""The MediaPipe peer: Pose with segmentation, which tracks one person.

Its wheel pins old libraries, so it runs in a separate virtual environment.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.peer_environment import install_peer

REQUIREMENT = "mediapipe==0.10.14"
WORKER = Path(__file__).with_name("mediapipe_peer_worker.py")


class MediaPipePeer:
    """Installs MediaPipe under `cache` on first use. That release needs Python 3.12 or older."""

    def __init__(self, cache: Path | str) -> None:
        self.python = install_peer(REQUIREMENT, cache)

    def segment_frames(self, frames: Tensor) -> tuple[Tensor, float]:
        """Return (T, H, W) labels for uint8 (T, 3, H, W) frames, and warm seconds per frame."""
        with tempfile.TemporaryDirectory() as directory:
            source, result = Path(directory, "frames.npy"), Path(directory, "result.npz")
            np.save(source, frames.permute(0, 2, 3, 1).contiguous().numpy())
            # `-I` keeps the worker's sibling modules from shadowing MediaPipe's imports.
            process = subprocess.run(
                [self.python, "-I", WORKER, source, result], capture_output=True, text=True
            )
            if process.returncode:
                raise RuntimeError(f"MediaPipe failed:\n{process.stderr}")
            with np.load(result) as saved:
                return torch.from_numpy(saved["labels"]), float(saved["seconds"]) / len(frames)
