"""The loop that streams chunks through `step.process_chunk`."""

import logging
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hvx.paper.bank import load_bank
from hvx.paper.clusters import Clusters
from hvx.pipeline.checkpoint import State, deserialize_state, serialize_state
from hvx.pipeline.evidence import EvidenceScanner
from hvx.pipeline.step import process_chunk
from hvx.results.evidence import FrameEvidence
from hvx.results.records import ChunkResult
from hvx.runtime.batcher import Batcher, use_inference_mode
from hvx.runtime.capacity import choose_batch_size
from hvx.runtime.chunks import Chunk, read_chunks
from hvx.runtime.graphs import clear_graphs
from hvx.runtime.networks import Networks
from hvx.runtime.stage_timer import StageTimer
from hvx.runtime.tasks import Request, Task
from hvx.runtime.thumbnails import Thumbnails
from hvx.settings.pipeline import Settings
from hvx.tracking.base import Read, TrackerState
from hvx.tracking.detection import GivenBoxes
from hvx.tracking.reid import Gallery
from hvx.tracking.tracker import Tracker
from hvx.tracking.warm_up import first_key_frames, first_look

if TYPE_CHECKING:
    from hvx.results.volumes import Volumes

log = logging.getLogger(__name__)


class Pipeline(Networks):
    """Loads each network when it is first needed, and keeps it for the next video."""

    def __init__(self, settings: Settings, device: str = "auto") -> None:
        super().__init__(settings, device)
        self.batcher = Batcher(self)

    @cached_property
    def bank(self) -> Tensor:
        """The paper's templates, which segment the keyframes if there is no mask model."""
        return load_bank(self.settings.templates.bank).to(self.device)

    def warm_up(self) -> None:
        """Load the networks and call each once, to keep that latency out of the first video."""
        if self.detector:
            self.batcher.run_task(first_look(self.settings, self.device))
        if self.mask_model:
            self.batcher.run_task(first_key_frames(self.settings, self.device))

    def stream_results(self, read: Read, **options: Any) -> Iterator[ChunkResult]:
        """Yield each chunk's result. `options` are those of `stream_steps`."""
        for step in self.stream_steps(read, **options):
            if isinstance(step, ChunkResult):
                yield step
            else:
                self.batcher.run_requests(step)

    def stream_steps(
        self,
        read: Read,
        *,
        first: int,
        fps: float,
        checkpoint: bytes | None = None,
        detections: Tensor | None = None,
        reread: Read | None = None,
    ) -> Generator[ChunkResult | list[Request], None, None]:
        """Yield each chunk's result, preceded by the requests that `batcher` must run for it.

        Args:
            read: returns the uint8 (3, H, W) frames from a frame number on. If it raises, the error
                propagates after the preceding frames have been processed.
            first: the number of the first frame to process.
            fps: frames per second.
            checkpoint: from a chunk's result, to resume after that chunk.
            detections: (N, 7) rows of frame, id or -1, box and score, which replace the detector.
            reread: like `read`, if the source can be read again while that is open. A person who is
                detected late is then backtracked further.
        """
        timer, external = StageTimer(), None if detections is None else GivenBoxes(detections)
        with timer("load"):
            has_detector = external is None and self.detector is not None
            bank = None if self.mask_model else self.bank
        # The batch size affects rounding, so it is the checkpoint's first byte.
        if checkpoint:
            batch_size, state = checkpoint[0], deserialize_state(checkpoint[1:], self.device)
        else:
            gallery = Gallery(next_id=1 + (external.largest_id if external else 0))
            state = State(first, TrackerState(), gallery)
            batch_size = choose_batch_size(self.device)
        thumbnails = None

        def run_chunk(chunk: Chunk, state: State) -> Task[tuple[ChunkResult, State]]:
            nonlocal thumbnails
            with timer("shots"):
                thumbnails = Thumbnails(chunk, thumbnails)
            args = state.tracker, chunk, self.settings, external, has_detector
            tracker = Tracker(*args, thumbnails) if bank is None else Clusters(*args, bank)
            return (yield from process_chunk(tracker, thumbnails, state, reread, timer))

        for chunk in read_chunks(read, first, state.stop, fps, self.device):
            while True:
                task = run_chunk(replace(chunk, batch_size=batch_size), state)
                with suppress(torch.OutOfMemoryError):
                    result, state = yield from self._run_in_inference_mode(task, timer)
                    break
                if batch_size == 1:
                    raise torch.OutOfMemoryError(f"{self.device} is out of memory at batch size 1")
                batch_size //= 2
                log.warning("%s is out of memory; using batches of %d", self.device, batch_size)
                clear_graphs()
            yield replace(result, checkpoint=bytes([batch_size]) + serialize_state(state))

    def scan_evidence(
        self, read: Read, volumes: "Volumes", start: int
    ) -> Iterator[list[FrameEvidence]]:
        """Yield each chunk's faces and people, for a finished result, from frame `start` on."""
        scanner = EvidenceScanner(volumes, self.batcher, self.settings.detector, self.face_detector)
        for chunk in read_chunks(read, volumes.start, start, volumes.fps, self.device):
            yield list(scanner.scan_chunk(chunk))

    def _run_in_inference_mode[T](self, task: Task[T], timer: StageTimer) -> Task[T]:
        """Run `task` in inference mode, and restore the caller's modes at each yield."""
        while True:
            try:
                with use_inference_mode(self.device):
                    requests = next(task)
            except StopIteration as stop:
                return stop.value
            with timer("detect") if requests[0].method == "detect" else nullcontext():
                yield requests
