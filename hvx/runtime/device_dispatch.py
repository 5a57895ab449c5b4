"""Run the batched steps of stages 3 and 4 as CUDA graphs, or in cache-sized CPU slices."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hvx.runtime.graphs import GraphedFunction

# Elements of a step's first argument for each CPU thread in one slice: its temporaries then stay in
# that core's cache, and come from the heap rather than from new pages.
_ELEMENTS_PER_THREAD = 64_000
# Batch sizes to capture. For larger batches, launch overhead is less than execution time.
_GRAPH_BATCH_SIZES = (16, 32, 64, 128, 256, 512)


@lru_cache(16)
def wrap_for_device(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a step that suits `GraphedFunction`. Graphs are cached by `step`, so pass no lambda."""
    graphed = GraphedFunction(step, _GRAPH_BATCH_SIZES)

    def run_step(*arguments: Any) -> Tensor:
        first = arguments[0]
        if not first.is_cpu:
            return graphed(*arguments)
        rows = max(_ELEMENTS_PER_THREAD * torch.get_num_threads() // first[0].numel(), 1)
        if len(first) < 1.5 * rows:
            return step(*arguments)
        rows = -(-len(first) // round(len(first) / rows))

        def slice_argument(value: Any, start: int) -> Any:
            if not isinstance(value, Tensor):
                return value
            ratio = len(value) // len(first)
            return value[start * ratio : (start + rows) * ratio]

        starts = range(0, len(first), rows)
        return torch.cat([step(*(slice_argument(a, n) for a in arguments)) for n in starts])

    return run_step
