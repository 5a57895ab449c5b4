"""Group inference requests by method and input shape, run each batch, and set `Request.result`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from threading import Lock
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.boxes import get_box_sizes
from hvx.models.protocols import Embedder, Segments
from hvx.runtime.crops import download_tensor, sample_crops, upload_tensor
from hvx.runtime.graphs import GraphedFunction
from hvx.runtime.networks import Networks
from hvx.runtime.tasks import Request, Task

# Mask logits are clamped to ±MAX_LOGIT.
MAX_LOGIT = 8.0
# Smaller CPU batches do not amortize the call overhead, and larger ones exceed the cache.
_CPU_BATCH_PIXELS = 200_000
_DETECTOR_METHODS = ("detect", "detect_with_objects")


@contextmanager
def use_inference_mode(device: torch.device) -> Iterator[None]:
    """Disable the caller's autograd and autocast. Do not yield to the caller in this context."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield


class Batcher:
    def __init__(self, networks: Networks) -> None:
        self.networks = networks
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._lock = Lock()

    def run_task[T](self, task: Task[T]) -> T:
        """Run `task`'s requests until it ends, and return its result."""
        with use_inference_mode(self.networks.device):
            try:
                while True:
                    self.run_requests(next(task))
            except StopIteration as stop:
                return stop.value

    def run_requests(self, requests: Iterable[Request]) -> None:
        """Set each request's `result`. An exception is the result of its whole batch."""
        groups: dict[Any, list[Request]] = defaultdict(list)
        for request in requests:
            shapes = (argument.shape for argument in request.arguments)
            signature = request.frame.shape, request.batch_size, *shapes
            groups[request.method, self._get_crop_size(request), *signature].append(request)
        for (_, size, *_), group in groups.items():
            batch_size = group[0].batch_size
            if self.networks.device.type == "cpu":
                batch_size = min(batch_size, max(_CPU_BATCH_PIXELS // math.prod(size), 1))
            for batch in batched(group, batch_size):
                try:
                    with self._lock, use_inference_mode(self.networks.device):
                        results = self._run_batch(batch, size)
                except Exception as error:
                    results = [error] * len(batch)
                for request, result in zip(batch, results, strict=True):
                    request.result = result

    def _get_crop_size(self, request: Request) -> tuple[int, ...]:
        networks = self.networks
        if request.method in _DETECTOR_METHODS:
            assert networks.detector
            width, height = get_box_sizes(request.roi).astype(int).tolist()
            pixels = (request.scale * networks.settings.detector.size) ** 2 * 16 / 9
            return networks.detector.get_input_size(width, height, pixels)
        if request.method == "embed":
            return tuple(request.arguments[0].shape)
        return tuple(32 * round(n / 32 * request.scale) for n in networks.settings.keyframes.size)

    def _run_batch(self, batch: Sequence[Request], size: tuple[int, ...]) -> list[Any]:
        crops = sample_crops([r.frame for r in batch], np.stack([r.roi for r in batch]), size)
        columns = zip(*(request.arguments for request in batch), strict=True)
        arguments = (upload_tensor(torch.stack(column), crops.device) for column in columns)
        output = self._get_function(batch[0].method)(crops, *arguments)
        if batch[0].method in (*_DETECTOR_METHODS, "predict_candidates"):
            return [type(output)(*row) for row in _download_rows(*output)]
        if batch[0].method == "embed":
            return [vector for (vector,) in _download_rows(output)]
        rows = _download_rows(output.logits, output.confidence, output.appearance)
        return [
            Segments(logits, confidence, memory.clone(), appearance)
            for (logits, confidence, appearance), memory in zip(rows, output.memory, strict=True)
        ]

    def _get_function(self, method: str) -> Callable[..., Any]:
        """Return the callable for `method`. Frequent, fixed-shape calls use CUDA graphs."""
        networks = self.networks
        names = dict.fromkeys(_DETECTOR_METHODS, "detector") | {"embed": "embedder"}
        name = names.get(method, "mask_model")
        function = model = getattr(networks, name)
        if (key := (method, model)) not in self._functions:
            if method not in ("detect", "embed"):
                function = getattr(model, method)
            if method in ("segment_from_points", "segment_from_memories", "encode_masks"):
                size = networks.settings.keyframes.size
                function = partial(_segment_and_embed, function, networks.embedder, size)
            is_static = model.static if name == "detector" else method.startswith("segment_")
            self._functions[key] = GraphedFunction(function) if is_static else function
        return self._functions[key]


def _segment_and_embed(
    segment: Callable[..., Segments],
    embedder: Embedder,
    size: list[int],
    crops: Tensor,
    *arguments: Tensor,
) -> Segments:
    """Resize logits to `size` / 4, and prepend the embedder's vector to the appearance."""
    output = segment(crops, *arguments)
    logits = output.logits.clamp(-MAX_LOGIT, MAX_LOGIT)
    colors = embedder(crops[..., 2::4, 2::4], logits.sigmoid() * (logits > 0))
    if list(crops.shape[2:]) != size:
        logits = F.interpolate(logits[:, None], [side // 4 for side in size], mode="bicubic")[:, 0]
    # The model's features get 1/4 of the similarity: they are less discriminative than colors.
    appearance = torch.cat([colors, output.appearance / 3**0.5], 1)
    return output._replace(logits=logits, appearance=appearance)


def _download_rows(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Download `tensors` in one transfer, since each transfer synchronizes the device."""
    flat = [tensor.reshape(len(tensor), tensor[0].numel()).float() for tensor in tensors]
    for row in download_tensor(torch.cat(flat, 1)):
        parts = row.split([part.shape[1] for part in flat])
        yield [part.clone().view(t.shape[1:]) for part, t in zip(parts, tensors, strict=True)]
