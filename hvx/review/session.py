"""One result under review: its edits, and their background propagation and export.

The store holds all state, so each request reopens it. The result directory is locked only during
writes, so that commands can run on the result between them.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any

from hvx import corrections
from hvx.config import Config
from hvx.errors import HvxError, get_first_line, translate_memory_errors
from hvx.jobs.exporting import find_stale_exports, withdraw_stale_redaction
from hvx.jobs.migration import migrate_result
from hvx.jobs.result_directory import ResultConflictError, lock_directory
from hvx.jobs.source import find_source
from hvx.jobs.summary import update_summary
from hvx.jobs.worker import Worker
from hvx.results.correction_entries import CorrectionEntry
from hvx.results.run_lengths import encode_mask_rle
from hvx.results.store import STORE_FILENAME, Store
from hvx.results.volumes import Volumes
from hvx.review.timeline import Timeline

if TYPE_CHECKING:
    from hvx.corrections.mask_corrector import MaskCorrector

log = logging.getLogger(__name__)


class ReviewSession:
    def __init__(self, directory: Path, config: Config, worker: Worker) -> None:
        self.directory, self._config, self._worker = directory, config, worker
        with closing(Store(directory / STORE_FILENAME)) as store:
            if not store.metadata.finished:
                raise HvxError(f"{directory} is unfinished; rerun the command that started it")
            self._header, self.video = store.header, find_source(store, config.source)
        self._timeline = Timeline()
        self._corrector: MaskCorrector | None = None
        self._timeline_lock, self._click_lock, self._write_lock = Lock(), Lock(), Lock()
        self._thread: Thread | None = None  # The background thread. It holds the directory lock.
        self._is_export_requested = self._is_exporting = False
        self._progress = self._error = ""

    @contextmanager
    def open_volumes(self) -> Iterator[Volumes]:
        path = self.directory / STORE_FILENAME
        with closing(Store(path)) as store, translate_memory_errors("continue"):
            if store.header != self._header:
                raise HvxError(f"the result in {self.directory} was replaced; restart hvx.review")
            yield Volumes(store)

    def get_state(self, client_version: str | None = None) -> dict[str, Any]:
        """Return the background progress, and the timeline if `client_version` is outdated."""
        with self.open_volumes() as volumes, self._timeline_lock:
            store = volumes.store
            if not self._thread and not self._error and store.metadata.pending_propagations:
                # Resume an interrupted propagation. If a command holds the lock, retry later.
                with suppress(ResultConflictError), self._modify_store(volumes.revision):
                    pass
            state = {"busy": bool(self._thread), "work": self._progress or self._error}
            with store.open_transaction():  # Read a consistent snapshot.
                state["stale"] = find_stale_exports(self.directory, store)
                state["hideMoments"] = store.metadata.hide_moments
                counts = store.revision, store.last_revision, *store.get_coverage_counts()
                if (version := "-".join(map(str, counts))) != client_version:
                    state |= {"version": version} | self._timeline.describe_revision(Volumes(store))
            return state

    def prefetch_features(self, person_id: int, frame: int) -> None:
        if not self._click_lock.locked():  # The request is speculative, so it does not wait.
            with self._click_lock, self.open_volumes() as volumes:
                self._get_corrector(volumes.store).prefetch_features(volumes, person_id, frame)

    def preview_edit(self, items: list[Any]) -> dict[str, Any]:
        """Return the mask that results from the marks in `items`, without saving it."""
        with self._click_lock, self.open_volumes() as volumes:
            entries = _parse_edit(items, volumes.store)
            if entries[0].kind != "id":
                raise HvxError(f"a {entries[0].kind} entry has no preview; only marks have one")
            state = self._get_corrector(volumes.store).apply_marks(volumes, entries)
            return {"id": entries[0].values["id"], **encode_mask_rle(state.mask)}

    def commit_edit(self, items: list[Any], expected_revision: int) -> None:
        with self._click_lock, self._modify_store(expected_revision) as store:
            get_corrector = partial(self._get_corrector, store)
            corrections.commit_edit(store, _parse_edit(items, store), get_corrector)

    def checkout_revision(self, revision: int, expected_revision: int) -> None:
        with self._modify_store(expected_revision) as store:
            store.checkout_revision(revision)

    def update_exports(self, expected_revision: int) -> None:
        with self._modify_store(expected_revision):
            self._is_export_requested = True

    @contextmanager
    def _modify_store(self, expected_revision: int) -> Iterator[Store]:
        """Yield the locked store if it is at `expected_revision`. Then start any pending jobs."""
        with self._write_lock, ExitStack() as locks:
            if self._is_exporting:
                raise ResultConflictError("the exports are being written; retry when they finish")
            if not self._thread:
                locks.enter_context(lock_directory(self.directory))
            with self.open_volumes() as volumes:
                if volumes.revision != expected_revision:
                    raise ResultConflictError(
                        f"another tab or a command changed the revision from {expected_revision} "
                        f"to {volumes.revision}; review it, then retry"
                    )
                migrate_result(self.directory, store := volumes.store)
                yield store
                withdraw_stale_redaction(self.directory, store)
                update_summary(self.directory, store)
                has_jobs = store.metadata.pending_propagations or self._is_export_requested
                if has_jobs and not self._thread:
                    self._error = ""
                    self._thread = Thread(
                        target=self._run_jobs, args=[locks.pop_all()], daemon=True
                    )
                    self._thread.start()

    def _run_jobs(self, locks: ExitStack) -> None:
        """Propagate all pending corrections, release `locks`, and write any requested exports."""
        try:
            with locks, self.open_volumes() as volumes:
                get_corrector = partial(self._get_corrector, store := volumes.store)
                while True:
                    corrections.propagate_pending_corrections(
                        store, get_corrector, self._set_progress
                    )
                    with self._write_lock:
                        if not store.metadata.pending_propagations:
                            update_summary(self.directory, store)
                            locks.close()
                            if not self._is_export_requested:
                                self._thread, self._progress = None, ""
                                return
                            self._is_exporting, self._progress = True, "Writing the exports…"
                            break
            self._worker.process_result(self.directory, self._config)
        except Exception as error:
            self._error = f"Not finished: {get_first_line(error)}"
            log.error("%s: %s", self.directory, error, exc_info=not isinstance(error, HvxError))
        with self._write_lock:
            self._thread, self._progress = None, ""
            self._is_exporting = self._is_export_requested = False

    def _set_progress(self, progress: str) -> None:
        self._progress = f"Propagating {progress}"
        while self._click_lock.locked():  # Clicks have priority over the propagation.
            time.sleep(0.01)

    def _get_corrector(self, store: Store) -> "MaskCorrector":
        if self._corrector is None:
            stop = store.stop
            self._corrector = self._worker.create_corrector(
                store, self._config, lambda n: (frame.pixels for frame in self.video.read(n, stop))
            )
        return self._corrector


def _parse_edit(items: list[Any], store: Store) -> list[CorrectionEntry]:
    """Parse one merge, split or drop, or the marks on one mask. A request may not name a file."""
    if any(type(item) is not dict or {"mask", "undo", "result"} & {*item} for item in items):
        raise HvxError("entries must be a list of marks, or one merge, split or drop")
    entries = corrections.read_validated_prompts(items, store).entries
    if (count := len(set(map(corrections.get_edit_key, entries)))) != 1:
        raise HvxError(f"entries contains {count} edits; send exactly one per request")
    return entries
