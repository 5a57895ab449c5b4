"""The per-frame detections that redaction uses, which are independent of the tracker."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# (N, 5) rows of x0, y0, x1, y1 and score.
type Detections = NDArray[np.float32]


class FrameEvidence(NamedTuple):
    """A field is None if its detector did not run on the frame.

    Attributes:
        objects: things of the classes that people hold or wear, whoever they belong to.
    """

    frame: int
    faces: Detections | None
    people: Detections | None
    objects: Detections | None = None


@dataclass(slots=True)
class EvidenceTable:
    """A store's `evidence` table. It is created by the first write, and filled in frame order."""

    execute_query: Callable[..., list[Any]]

    def count_frames(self) -> int:
        return self._select_row("count(*) FROM evidence", default=(0,))[0]

    def get_frame(self, frame: int) -> FrameEvidence:
        # An older table has no `objects` column.
        _, *blobs = self._select_row("* FROM evidence WHERE frame = ?", frame)
        arrays = (b if b is None else np.frombuffer(b, "<f4").reshape(-1, 5) for b in blobs)
        return FrameEvidence(frame, *arrays)

    def add_frames(self, frames: Iterable[FrameEvidence]) -> None:
        columns = "frame INTEGER PRIMARY KEY, faces BLOB, people BLOB"
        self.execute_query(f"CREATE TABLE IF NOT EXISTS evidence ({columns})")
        query = "SELECT 1 FROM pragma_table_info('evidence') WHERE name = 'objects'"
        if not self.execute_query(query):
            self.execute_query("ALTER TABLE evidence ADD COLUMN objects BLOB")
        for frame, *arrays in frames:
            blobs = (a if a is None else np.asarray(a, "<f4").tobytes() for a in arrays)
            self.execute_query("REPLACE INTO evidence VALUES (?, ?, ?, ?)", frame, *blobs)

    def clear_frames(self) -> None:
        self.execute_query("DROP TABLE IF EXISTS evidence")

    def _select_row(self, query: str, *parameters: Any, default: Any = (None,) * 3) -> Any:
        if not self.execute_query("SELECT 1 FROM sqlite_master WHERE name = 'evidence'"):
            return default
        return next(iter(self.execute_query(f"SELECT {query}", *parameters)), default)
