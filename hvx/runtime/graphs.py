"""CUDA graphs. On a few small crops, kernel launches take longer than the kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

# Capturing a network takes about 0.5 s for each batch size, while cuDNN builds its kernels.
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_MAX_CAPTURES = 32
_instances: WeakSet["GraphedFunction"] = WeakSet()
# Graphs have static input and output buffers, and torch captures only one at a time.
_lock = Lock()
# One stream per device: torch's default capture stream belongs to the GPU that captured first.
_get_capture_stream = cache(torch.cuda.Stream)


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any


class GraphedFunction[T]:
    """Wraps a function that has fixed shapes, no host synchronization and independent rows.

    Each tensor argument's length is a multiple of the first's, and other arguments are hashable. On
    CUDA it is captured once for each shape and replayed. Batches are padded to one of `sizes`, so
    that few graphs are kept. Larger batches and other devices call the function directly.
    """

    def __init__(self, function: Callable[..., T], sizes: Sequence[int] = _BATCH_SIZES) -> None:
        self.function, self.sizes = function, sizes
        self._captures: dict[Any, _Capture] = {}
        _instances.add(self)

    def __call__(self, *arguments: Any) -> T:
        first, row_count = arguments[0], len(arguments[0])
        if not first.is_cuda or not torch.is_inference_mode_enabled() or row_count > self.sizes[-1]:
            return self.function(*arguments)
        batch_size = next(size for size in self.sizes if size >= row_count)
        signature = [
            (len(a) // row_count * batch_size, a.shape[1:], a.dtype) if isinstance(a, Tensor) else a
            for a in arguments
        ]
        with _lock, torch.cuda.device(first.device):
            key = (torch.cuda.current_stream(), *signature)
            if key not in self._captures:
                if len(self._captures) >= _MAX_CAPTURES:
                    self._captures = {}
                self._captures[key] = self._capture_graph(key[0], arguments, batch_size)
            graph, inputs, outputs = self._captures[key]
            for buffer, argument in zip(inputs, arguments, strict=True):
                if isinstance(buffer, Tensor):
                    buffer[: len(argument)].copy_(argument)
            graph.replay()
            # Graphs use a common memory pool, so the next replay may overwrite `outputs`.
            return map_outputs(lambda output: output[:row_count].clone(), outputs)

    def _capture_graph(self, stream: Any, arguments: Sequence[Any], batch_size: int) -> _Capture:
        count = len(arguments[0])
        inputs = [
            a[:1].repeat_interleave(len(a) // count * batch_size, 0) if isinstance(a, Tensor) else a
            for a in arguments
        ]
        self.function(*inputs)  # libraries choose their kernels on the first call
        # Only graphs that cannot run concurrently may use the same memory pool.
        pools = (other.graph.pool() for key, other in self._captures.items() if key[0] == stream)
        graph, capture_stream = torch.cuda.CUDAGraph(), _get_capture_stream(stream.device)
        # Other threads may upload frames during the capture.
        with torch.cuda.graph(graph, next(pools, None), capture_stream, "thread_local"):
            outputs = self.function(*inputs)
        return _Capture(graph, inputs, outputs)


def map_outputs(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Apply `function` to a tensor, or to each field of a named tuple of tensors."""
    if isinstance(outputs, Tensor):
        return function(outputs)
    return outputs._make(map(function, outputs))


def clear_graphs() -> None:
    """Free the memory of all graphs. They are captured again on their next use."""
    with _lock:
        for graphed in list(_instances):
            graphed._captures = {}
