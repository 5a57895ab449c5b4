"""The store: a SQLite file of tracklets, and the revisions that assign them to people.

Patches are append-only. Each revision has a separate list of spans that assign patches to people,
so neither a correction nor its undo rewrites a mask. docs/store.md describes the tables.
"""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hvx.errors import HvxError
from hvx.results.database import (
    IN_MEMORY_PATH,
    Database,
    UnreadableStoreError,
    open_connection,
    translate_sqlite_errors,
)
from hvx.results.evidence import EvidenceTable
from hvx.results.metadata import METADATA_VERSION, Metadata
from hvx.results.patches import StoredPatch, encode_patch
from hvx.results.records import Candidate, ChunkResult, Patch

STORE_FILENAME = "volumes.sqlite"
SCHEMA_VERSION = 1
MAX_FRAME = 2**31 - 1

_APPLICATION_ID = int.from_bytes(b"hvx ")
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE frames (frame INTEGER PRIMARY KEY, seconds REAL NOT NULL, shot INTEGER NOT NULL);
CREATE TABLE patches (
    track INTEGER, frame INTEGER, x INTEGER, y INTEGER, width INTEGER, height INTEGER,
    confidence REAL, key INTEGER, mask BLOB, scores BLOB, UNIQUE (track, frame));
CREATE INDEX patches_by_frame ON patches (frame);
CREATE TABLE revisions (revision INTEGER PRIMARY KEY, entries TEXT NOT NULL);
CREATE TABLE spans (
    revision INTEGER, track INTEGER, person INTEGER, start INTEGER, stop INTEGER,
    PRIMARY KEY (revision, track, start)) WITHOUT ROWID;
CREATE TABLE checkpoint (state BLOB NOT NULL);
INSERT INTO revisions VALUES (0, '[]');
INSERT INTO meta VALUES ('revision', '0'), ('metadata_version', '{METADATA_VERSION}');
"""
# Whether span `s` assigns patch `p` to a person in the revision that is bound to `?`.
_ASSIGNED = "s.track = p.track AND p.frame >= start AND p.frame < stop AND revision = ? AND person"


@dataclass(frozen=True)
class Header:
    """The immutable properties of a finished store.

    Attributes:
        start: the source's number of the first frame.
        identity: every input that determines the masks, such as the source's hash and the settings.
    """

    width: int
    height: int
    fps: float
    start: int = 0
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """The hash of `identity`. Corrections and migrations do not change it."""
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Span:
    """Assigns the patches of `track` on frames [`start`, `stop`) to `person`."""

    track: int
    person: int
    start: int = 0
    stop: int = MAX_FRAME


def reassign_spans(
    spans: Iterable[Span], person: int, new_id: int, start: int = 0, stop: int = MAX_FRAME
) -> list[Span]:
    """Assign frames [`start`, `stop`) of `person` to `new_id`; 0 unassigns them."""
    result = []
    for span in spans:
        low, high = max(span.start, start), min(span.stop, stop)
        if span.person != person or low >= high:
            result.append(span)
        else:
            reassigned = Span(span.track, new_id, low, high)
            result += [replace(span, stop=low), reassigned, replace(span, start=high)]
    return [span for span in result if span.person and span.start < span.stop]


class Store(Database):
    """An open store. It supports pickling and forking."""

    def __init__(self, path: str | Path, connection: sqlite3.Connection | None = None) -> None:
        super().__init__(path, connection)
        if self._fetch_column("SELECT * FROM pragma_application_id") != [_APPLICATION_ID]:
            raise UnreadableStoreError(f"{path} is not an hvx store")
        [version] = self._fetch_column("SELECT * FROM pragma_user_version")
        if version != SCHEMA_VERSION:
            raise UnreadableStoreError(
                f"{path} has format {version}, and this hvx reads format {SCHEMA_VERSION}; "
                "open it with the version of hvx that wrote it"
            )
        self.header = Header(**self.metadata.header)

    @classmethod
    def create(cls, path: str | Path, header: Header, rows: Iterable[tuple[str, str]] = ()) -> Self:
        """Create an empty store at `path`, or `IN_MEMORY_PATH`. `rows` are inserted into `meta`."""
        # The file is renamed atomically, so that no run opens a partial schema.
        temporary = None
        if path != IN_MEMORY_PATH:
            temporary = Path(path).with_name(f".{STORE_FILENAME}.new")
            temporary.unlink(missing_ok=True)
            # SQLite would create it with mode 0644, which drops the group write bit of umask 002.
            # The journal inherits this file's mode.
            temporary.touch()
        with translate_sqlite_errors(path):
            connection = open_connection(str(temporary or path))
            connection.executescript(_SCHEMA)
            header_row = "header", json.dumps(asdict(header))
            connection.executemany("INSERT INTO meta VALUES (?, ?)", [header_row, *rows])
            connection.execute("COMMIT")
        if not temporary:
            return cls(path, connection)
        connection.close()
        return cls(temporary.replace(path))

    @property
    def metadata(self) -> Metadata:
        return Metadata(self._execute_query)

    @property
    def evidence(self) -> EvidenceTable:
        return EvidenceTable(self._execute_query)

    @property
    def stop(self) -> int:
        """The number of the first unprocessed frame."""
        query = "SELECT coalesce(max(frame) + 1, ?) FROM frames"
        return self._fetch_column(query, self.header.start)[0]

    @property
    def source(self) -> str | None:
        """The source's last known path. A source in the store's directory moves with the store."""
        name = self.metadata.sibling_source_name
        if name and (sibling_path := Path(self.path).with_name(name)).is_file():
            return str(sibling_path)
        return self.metadata.source

    @property
    def revision(self) -> int:
        """The current revision. 0 is the result before any correction."""
        return self.metadata.revision

    @property
    def last_revision(self) -> int:
        """The newest revision, which need not be the current one."""
        return self._fetch_column("SELECT max(revision) FROM revisions")[0]

    def get_checkpoint(self) -> bytes | None:
        return next(iter(self._fetch_column("SELECT state FROM checkpoint")), None)

    def get_timestamps(self) -> list[float]:
        return self._fetch_column("SELECT seconds FROM frames ORDER BY frame")

    def get_shot_starts(self) -> list[int]:
        return self._fetch_column("SELECT frame FROM frames WHERE shot ORDER BY frame")

    def get_spans(self, revision: int | None = None) -> list[Span]:
        """Return the spans of `revision` (default: the current one)."""
        query = "SELECT track, person, start, stop FROM spans WHERE revision = ? AND person"
        revision = self.revision if revision is None else revision
        return [Span(*row) for row in self._execute_query(query, revision)]

    def clip_to_track(self, track: int, start: int, stop: int) -> range:
        """Return the frames from the first to the last patch of `track` in [`start`, `stop`)."""
        query = (
            "SELECT min(frame), max(frame) FROM patches WHERE track = ? AND frame BETWEEN ? AND ?"
        )
        [(first, last)] = self._execute_query(query, track, start, stop - 1)
        return range(0) if first is None else range(first, last + 1)

    def get_max_track_id(self, revision: int) -> int:
        """Return the highest tracklet number that existed when `revision` was created."""
        query = "SELECT coalesce(max(track), 0) FROM spans WHERE revision <= ?"
        return self._fetch_column(query, revision)[0]

    def get_patch_boxes(self, frame: int) -> list[tuple[int, int, int, int]]:
        """Return the box of each patch on `frame`, in any revision."""
        query = "SELECT x, y, x + width, y + height FROM patches WHERE frame = ?"
        return self._execute_query(query, frame)

    def get_applied_entries(self, revision: int | None = None) -> list[Any]:
        """Return the corrections of `revision` (default: the current one), oldest first."""
        query = "SELECT entries FROM revisions WHERE revision = ?"
        revision = self.revision if revision is None else revision
        return json.loads(self._fetch_column(query, revision)[0])

    def find_prefix_revision(self, entries: list[Any], below: int) -> int:
        """Return the revision < `below` whose corrections are the longest prefix of `entries`."""
        # The JSON of a list's prefix is a prefix of the list's JSON, plus a closing bracket.
        query = (
            "SELECT revision FROM revisions WHERE revision < ? "
            "AND substr(?, 1, length(entries) - 1) || ']' = entries "
            "ORDER BY length(entries) DESC, revision DESC LIMIT 1"
        )
        return self._fetch_column(query, below, json.dumps(entries))[0]

    def get_next_person_id(self) -> int:
        """Return an id above those of every revision, so that no earlier correction names it."""
        return self._fetch_column("SELECT coalesce(max(person), 0) + 1 FROM spans")[0]

    def get_next_track_id(self) -> int:
        """Return a tracklet number above those of every revision."""
        query = "SELECT max(track) FROM patches UNION ALL SELECT max(track) FROM spans"
        return 1 + max(track or 0 for track in self._fetch_column(query))

    def get_patch_headers(self, after: int = 0) -> list[tuple[Any, ...]]:
        """Return the rowid and the non-pixel columns of each patch with rowid > `after`."""
        columns = "rowid, track, frame, x, y, width, height, confidence, key"
        query = f"SELECT {columns} FROM patches WHERE rowid > ? ORDER BY rowid"
        return self._execute_query(query, after)

    def get_coverage_counts(self) -> tuple[int, int]:
        """Return the patch count and the spans' total length. Propagation changes one of them."""
        length = "SELECT sum(stop - start) FROM spans WHERE revision = ?"
        return self._execute_query(f"SELECT max(rowid), ({length}) FROM patches", self.revision)[0]

    def compute_mean_uncertainty(self) -> float:
        """Return 1 − the mean confidence of the assigned patches, or 0 if there are none."""
        query = "SELECT coalesce(1 - avg(confidence), 0) FROM spans s CROSS JOIN patches p"
        return self._fetch_column(f"{query} WHERE {_ASSIGNED}", self.revision)[0]

    def get_person_extents(self, revision: int) -> list[tuple[int, int, int]]:
        """Return (id, first frame, last frame) of each person who has a patch."""
        in_span = "FROM patches p WHERE p.track = s.track AND frame >= start AND frame < stop"
        return self._execute_query(
            f"SELECT person, min((SELECT min(frame) {in_span})) AS first_frame, "
            f"max((SELECT max(frame) {in_span})) FROM spans s WHERE revision = ? AND person "
            "GROUP BY person HAVING first_frame IS NOT NULL ORDER BY person",
            revision,
        )

    def get_patches(self, frame: int, revision: int) -> list[StoredPatch]:
        """Return the patches on `frame` that `revision` assigns to a person."""
        query = (
            "SELECT person, p.* FROM patches p CROSS JOIN spans s "
            f"WHERE frame = ? AND {_ASSIGNED} ORDER BY p.track"
        )
        return [StoredPatch(*row) for row in self._execute_query(query, frame, revision)]

    def get_unassigned_patches(self, frame: int, revision: int) -> list[StoredPatch]:
        """Return the patches on `frame` that are dropped, withdrawn or replaced in `revision`."""
        query = (
            "SELECT 0, * FROM patches p WHERE frame = ? "
            f"AND NOT EXISTS (SELECT 1 FROM spans s WHERE {_ASSIGNED}) ORDER BY track"
        )
        return [StoredPatch(*row) for row in self._execute_query(query, frame, revision)]

    def get_candidates(self, start: int = 0, stop: int = MAX_FRAME) -> list[Candidate] | None:
        """Return the candidates on frames [`start`, `stop`), or None if none were computed."""
        if not self._has_candidates():
            return None
        query = "SELECT * FROM candidates WHERE frame >= ? AND frame < ? ORDER BY frame, rowid"
        return [Candidate(*row) for row in self._execute_query(query, start, stop)]

    def get_candidate_counts(self) -> list[tuple[int, int]] | None:
        """Return (candidate count, tracked person count) for each frame that has candidates."""
        query = (
            "SELECT count(*), (SELECT count(DISTINCT person) FROM patches p CROSS JOIN spans s "
            f"WHERE p.frame = c.frame AND {_ASSIGNED}) FROM candidates c GROUP BY frame"
        )
        return self._execute_query(query, self.revision) if self._has_candidates() else None

    def _has_candidates(self) -> bool:
        return bool(self._execute_query("SELECT 1 FROM sqlite_master WHERE name = 'candidates'"))

    @contextmanager
    def open_write_transaction(self) -> Iterator[None]:
        """Take the write lock first: SQLite fails, without waiting, a reader that later writes."""
        with self.open_transaction():
            self._execute_query("DELETE FROM meta WHERE false")
            yield

    def append_chunk(self, chunk: ChunkResult, times: Sequence[float]) -> None:
        """Add `chunk` and its checkpoint. `times` are the timestamps from frame `self.stop` on."""
        with self.open_transaction():
            frames = zip(range(self.stop, chunk.stop), times, strict=True)
            self._db.executemany("INSERT INTO frames VALUES (?, ?, 0)", frames)
            shots = [(int(frame),) for frame in (self.header.start, *chunk.shots)]
            self._db.executemany("UPDATE frames SET shot = 1 WHERE frame = ?", shots)
            self._add_spans(0, [Span(*pair) for pair in chunk.identities.items()])
            self.add_patches(chunk.patches)
            if chunk.candidates is not None:
                self.add_candidates(chunk.candidates)
            self._execute_query("DELETE FROM checkpoint")
            self._execute_query("INSERT INTO checkpoint VALUES (?)", chunk.checkpoint)
            self.add_seconds(chunk.seconds)

    def add_seconds(self, seconds: dict[str, float]) -> None:
        totals: Counter[str] = Counter(self.metadata.seconds)
        totals.update(seconds)
        self.metadata.seconds = dict(totals)

    def mark_finished(self, damage: str | None = None) -> None:
        """Record that the source has ended. `damage` describes lost frames or an early end."""
        with self.open_transaction():
            self._execute_query("DELETE FROM checkpoint")
            self.metadata.finished, self.metadata.damage = True, damage

    def replace_header(self, header: Header) -> None:
        """Complete the header of a recording, whose hash is known only after it ends."""
        self.metadata.header = asdict(header)
        self.header = header

    def compact_person_ids(self, max_external_id: int = 0) -> None:
        """Renumber the people of revision 0 with id > `max_external_id` consecutively, in order."""
        old_ids = [person for person, *_ in self.get_person_extents(0) if person > max_external_id]
        new_ids = {person: new_id for new_id, person in enumerate(old_ids, max_external_id + 1)}
        with self.open_transaction():
            query = "SELECT track, person FROM spans WHERE person > ?"
            rows = self._execute_query(query, max_external_id)
            query = "UPDATE spans SET person = ? WHERE revision = 0 AND track = ?"
            self._db.executemany(query, [(new_ids.get(person, 0), track) for track, person in rows])

    def add_revision(
        self, spans: Iterable[Span], patches: Iterable[Patch] = (), entries: Sequence[Any] = ()
    ) -> int:
        """Add a child of the current revision, check it out, and return its number.

        Args:
            spans: all of the new revision's spans, including the unchanged ones.
            patches: the patches of new tracklets, numbered from `get_next_track_id()`.
            entries: JSON values that describe the change, appended to `get_applied_entries()`.
        """
        with self.open_transaction():
            revision = self.last_revision + 1
            entries_json = json.dumps([*self.get_applied_entries(), *entries])
            self._execute_query("INSERT INTO revisions VALUES (?, ?)", revision, entries_json)
            self._add_spans(revision, spans)
            self.add_patches(patches)
            self.metadata.revision = revision
        return revision

    def checkout_revision(self, revision: int) -> None:
        """Make `revision` current. Later revisions are retained."""
        if revision not in range((last := self.last_revision) + 1):
            raise HvxError(f"{self.path} has no revision {revision}; choose from 0 to {last}")
        self.metadata.revision = revision

    def add_patches(self, patches: Iterable[Patch]) -> None:
        """Add patches. They are unassigned until a span refers to their tracklet."""
        with self.open_transaction():
            query = "INSERT INTO patches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            self._db.executemany(query, map(encode_patch, patches))

    def add_candidates(self, candidates: Iterable[Candidate]) -> None:
        """Add candidates. The table is created here, because its absence means "not computed"."""
        columns = "frame INTEGER, x0 REAL, y0 REAL, x1 REAL, y1 REAL, score REAL"
        with self.open_transaction():
            self._db.execute(f"CREATE TABLE IF NOT EXISTS candidates ({columns})")
            self._db.execute("CREATE INDEX IF NOT EXISTS candidates_by_frame ON candidates (frame)")
            # SQLite would store NumPy scalars as blobs.
            rows = ((int(frame), *map(float, values)) for frame, *values in candidates)
            self._db.executemany("INSERT INTO candidates VALUES (?, ?, ?, ?, ?, ?)", rows)

    def replace_spans(self, spans: Iterable[Span]) -> None:
        """Modify the current revision, inside the transaction that created it."""
        with self.open_transaction():
            self._execute_query("DELETE FROM spans WHERE revision = ?", self.revision)
            self._add_spans(self.revision, spans)

    def supersede_patch(self, old_track: int, new_track: int, frame: int, revision: int) -> None:
        """Unassign `old_track` on `frame` in each revision >= `revision` with `new_track` there."""
        covers = "revision >= ? AND track = ? AND person AND start <= ? AND ? < stop"
        revisions = f"SELECT revision FROM spans WHERE {covers}"
        select = f"SELECT * FROM spans WHERE {covers} AND revision IN ({revisions})"
        delete = "DELETE FROM spans WHERE revision = ? AND track = ? AND start = ?"
        parameters = revision, old_track, frame, frame, revision, new_track, frame, frame
        with self.open_transaction():
            for number, *row in self._execute_query(select, *parameters):
                span = Span(*row)
                self._execute_query(delete, number, old_track, span.start)
                self._add_spans(number, reassign_spans([span], span.person, 0, frame, frame + 1))

    def _add_spans(self, revision: int, spans: Iterable[Span]) -> None:
        rows = ((revision, *map(int, astuple(span))) for span in spans)
        self._db.executemany("REPLACE INTO spans VALUES (?, ?, ?, ?, ?)", rows)

    def _validate_connection(self) -> None:
        if hasattr(self, "header") and Header(**self.metadata.header) != self.header:
            self.close()
            raise HvxError(f"{self.path} has been replaced by another result; load it again")
