"""Tasks: generators that yield inference requests and resume once their results are set.

A task never calls a network, so requests from many people and clips can be batched together, and a
test can set the results itself.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hvx.boxes import Rois
from hvx.runtime.capacity import MAX_BATCH_SIZE


@dataclass(eq=False)
class Request:
    """One network call, on one ROI of a uint8 (3, H, W) frame.

    Attributes:
        method: `detect`, `embed`, or a method of `ObjectDetector` or `MaskModel`.
        scale: the crop's size, as a fraction of the network's default input size.
        arguments: one row of each of the method's arguments after the crops.
        batch_size: the maximum number of crops that fit on the device.
        result: one row of the output, or the exception. All but a memory is on the host.
    """

    method: str
    frame: Tensor
    roi: Rois
    scale: float = 1
    arguments: tuple[Tensor, ...] = ()
    batch_size: int = MAX_BATCH_SIZE
    result: Any = None


type Task[T] = Generator[list[Request], None, T]


def submit_request(request: Request) -> Task[Any]:
    yield [request]
    if isinstance(request.result, Exception):
        raise request.result
    return request.result


def advance_tasks[K, T](
    pending: dict[K, Task[T]], results: dict[K, T], limit: int | None = None
) -> list[Request]:
    """Resume the first `limit` tasks of `pending` once, and return their requests.

    A task that ends is removed from `pending`, and its return value is added to `results`.
    """
    requests = []
    for key, task in list(pending.items())[:limit]:
        try:
            requests += next(task)
        except StopIteration as stop:
            results[key] = stop.value
            del pending[key]
    return requests


def gather_tasks[T](tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Run `tasks` concurrently, so that their requests are batched together."""
    pending, results = dict(enumerate(tasks)), dict[int, T]()
    while pending:
        if requests := advance_tasks(pending, results):
            yield requests
    return [results[index] for index in sorted(results)]
