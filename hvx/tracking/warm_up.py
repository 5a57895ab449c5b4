"""Call each network once, on a blank frame. A first call at each size can take seconds."""

import numpy as np
import torch

from hvx.runtime.chunks import Chunk
from hvx.runtime.tasks import Task
from hvx.settings.pipeline import Settings
from hvx.tracking.detection import Detection, Look
from hvx.tracking.prompts import Prompt
from hvx.tracking.segmenter import Segmenter

_BOX = np.array([200.0, 50, 400, 300])


def first_look(settings: Settings, device: torch.device) -> Task[None]:
    yield from Look(_blank(device), 0, settings.detector).whole()


def first_key_frames(settings: Settings, device: torch.device) -> Task[None]:
    segmenter = Segmenter(_blank(device), settings.keyframes)
    prompt = Prompt.of(Detection(_BOX, 1), segmenter, np.zeros((0, 4)))
    key = yield from prompt.segment(segmenter, 0)
    assert key.memory is not None
    for small in {False, settings.keyframes.crowd is not None}:
        yield from segmenter.track(0, _BOX, [key.memory], small)


def _blank(device: torch.device) -> Chunk:
    return Chunk([torch.zeros(3, 360, 640, dtype=torch.uint8, device=device)], 0, 0, 1, 0, 1, True)
