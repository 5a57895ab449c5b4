"""Locate and check the result of a recording in the working directory."""

from pathlib import Path

import numpy as np
import torch
from fake_models import draw_frame
from stream_server import SECRETS

from hvx.video.loading import open_source


def get_result_directory():
    [directory] = Path("outputs").iterdir()
    return directory


def get_recording_path(directory=None):
    directory = directory or get_result_directory()
    return directory / f"{directory.name}.mkv"


def read_pixels(path):
    return torch.stack([frame.pixels for frame in open_source(path).read()])


def draw_frames(numbers):
    return torch.from_numpy(np.stack([draw_frame(n) for n in numbers])).permute(0, 3, 1, 2)


def assert_recorded_frames(numbers):
    """Each recorded frame is closer to `draw_frame(number)` than to `draw_frame(number + 1)`."""
    actual = read_pixels(get_recording_path()).float()
    errors, shifted_errors = (
        (actual - draw_frames(n + shift for n in numbers)).abs().mean((1, 2, 3)) for shift in (0, 1)
    )
    assert (errors < 6).all()
    assert (errors < shifted_errors).all()


def assert_no_secrets(*texts):
    """No secret occurs in `texts`, or in the name or content of a file."""
    files = [path for path in Path().rglob("*") if path.is_file()]
    content = b" ".join([*map(Path.read_bytes, files), repr((files, texts)).encode()])
    assert [secret for secret in SECRETS if secret.encode() in content] == []
