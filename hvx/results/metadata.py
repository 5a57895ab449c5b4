"""Typed access to the JSON values in a store's `meta` table. docs/store.md describes the keys."""

import json
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

# Increment it with each new step in hvx/jobs/migration.py.
METADATA_VERSION = 1

_PROVENANCE_KEYS = (
    *("config", "chosen", "versions", "checkpoint_format"),
    *("recording", "recording_gaps", "recording_damage"),
)


@dataclass
class _Field[T]:
    """A row of `meta`. `key` defaults to the attribute's name; a null row reads as `default`."""

    default: T
    key: str = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = self.key or name

    def __get__(self, metadata: "Metadata", owner: type) -> T:
        rows = metadata.execute_query("SELECT value FROM meta WHERE key = ?", self.key)
        value = json.loads(rows[0][0]) if rows else None
        return copy(self.default) if value is None else value

    def __set__(self, metadata: "Metadata", value: T) -> None:
        metadata.execute_query("REPLACE INTO meta VALUES (?, ?)", self.key, json.dumps(value))


@dataclass(slots=True)
class Metadata:
    """Each attribute access reads or writes a row. Mutating a returned value stores nothing."""

    execute_query: Callable[..., list[Any]]

    metadata_version = _Field(0)
    header = _Field[dict[str, Any]]({})
    revision = _Field(0)
    finished = _Field(False)
    damage = _Field[str | None](None)
    lost_frames = _Field[list[list[int]] | None](None)
    recording = _Field(False)
    recording_gaps = _Field[list[dict[str, Any]]]([])
    recording_damage = _Field[str | None](None)
    source = _Field[str | None](None)
    stamp = _Field[str | None](None)
    sibling_source_name = _Field[str | None](None, key="beside")
    layout = _Field[dict[str, Any] | None](None)
    exports = _Field[dict[str, dict[str, Any]] | None](None)
    hide_moments = _Field[list[Any]]([])
    pending_propagations = _Field[list[dict[str, Any]]]([], key="carrying")
    config = _Field[dict[str, Any] | None](None)
    override_keys = _Field[list[str] | None](None, key="chosen")
    versions = _Field[dict[str, str] | None](None)
    checkpoint_format = _Field(0)
    runtime = _Field[dict[str, Any] | None](None)
    seconds = _Field[dict[str, float]]({})
    wall_seconds = _Field[float | None](None)

    def export_provenance(self) -> list[tuple[str, str]]:
        """Return the rows that `Store.create` needs to track a recording again."""
        rows = self.execute_query("SELECT key, value FROM meta")
        return [(key, value) for key, value in rows if key in _PROVENANCE_KEYS]
