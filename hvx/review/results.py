"""The results that the server offers: a single result, or all results under a directory."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from hvx.config import Config
from hvx.errors import HvxError
from hvx.jobs.corpus_index import scan_corpus
from hvx.jobs.result_directory import is_result
from hvx.jobs.worker import Worker
from hvx.results.store import STORE_FILENAME, Store
from hvx.results.volumes import Volumes
from hvx.review.session import ReviewSession

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CatalogRow:
    index: int
    name: str
    uncertainty: float  # 1 minus the mean mask confidence
    frame_count: int
    person_count: int
    correction_count: int


class ResultCatalog:
    """Requests identify a result by its index in `directories`, never by a path."""

    def __init__(self, root: Path, config: Config, worker: Worker | None = None) -> None:
        self.root, self.config, self.worker = root, config, worker or Worker(config.device)
        self.is_single_result = is_result(root)
        names = [""] if self.is_single_result else [row.name for row in scan_corpus(root, None)]
        self.directories = [root / name for name in names if is_result(root / name)]
        if not self.directories:
            raise HvxError(f"{root} contains no result; pass an output directory of hvx")
        if config.source and not self.is_single_result:
            raise HvxError(f"source= needs a single result, but {root} is a directory of results")
        self._sessions: dict[int, ReviewSession] = {}
        self._sessions_lock = Lock()
        if self.is_single_result:
            self.get_session(0)

    def get_session(self, index: int) -> ReviewSession:
        with self._sessions_lock:
            if index not in self._sessions:
                directory = self.directories[index]
                self._sessions[index] = ReviewSession(directory, self.config, self.worker)
            return self._sessions[index]

    def list_results(self) -> list[CatalogRow]:
        """Return the finished results, in descending order of uncertainty."""
        rows = []
        for index, directory in enumerate(self.directories):
            name = directory.relative_to(self.root).as_posix()
            try:
                with closing(Store(directory / STORE_FILENAME)) as store:
                    if store.metadata.finished:
                        volumes, uncertainty = Volumes(store), store.compute_mean_uncertainty()
                        counts = len(volumes), len(volumes.ids), len(store.get_applied_entries())
                        rows.append(CatalogRow(index, name, uncertainty, *counts))
            except HvxError as error:
                log.warning("%s", error)
        return sorted(rows, key=lambda row: -row.uncertainty)
