"""Store the face and person detections that redaction needs, once for each result."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from hvx.errors import translate_memory_errors
from hvx.jobs.clip import PixelReader
from hvx.jobs.progress import Progress
from hvx.results.store import Store
from hvx.results.volumes import Volumes

if TYPE_CHECKING:
    from hvx.pipeline import Pipeline

log = logging.getLogger(__name__)


def collect_evidence(
    store: Store,
    get_pipeline: Callable[[], "Pipeline"],
    read_pixels: PixelReader,
    show_progress: bool,
) -> None:
    """Scan the frames that have no evidence yet. Each chunk is committed, so a scan resumes."""
    directory, volumes, evidence = Path(store.path).parent, Volumes(store), store.evidence
    lacks_faces = evidence.count_frames() and evidence.get_frame(volumes.start).faces is None
    if lacks_faces and get_pipeline().has_cached_face_weights():
        evidence.clear_frames()
    if (count := evidence.count_frames()) == len(volumes):
        return
    log.info("%s: detecting faces and people for redaction; later exports reuse them", directory)
    with (
        closing(Progress(directory.name, count, len(volumes), show_progress)) as progress,
        translate_memory_errors("detect faces and people"),
    ):
        for frames in get_pipeline().scan_evidence(read_pixels, volumes, volumes.start + count):
            with store.open_transaction():
                evidence.add_frames(frames)
            progress.add_frames(len(frames))
