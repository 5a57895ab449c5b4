"""Reorder and serialize JSON that does not fit in memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO


class Spool(AbstractContextManager["Spool"]):
    """JSON values indexed by (key, frame), in a temporary database inside `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = TemporaryDirectory(dir=directory)
        self._database = sqlite3.connect(Path(self._directory.name) / "spool")
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE spool (key, frame, text, PRIMARY KEY (key, frame))"
        )

    def __exit__(self, *_: object) -> None:
        self._database.close()
        self._directory.cleanup()

    def add_value(self, key: int, frame: int, value: object) -> None:
        self._database.execute("INSERT INTO spool VALUES (?,?,?)", (key, frame, json.dumps(value)))

    def read_items(self, key: int) -> Iterator[tuple[int, Any]]:
        """Yield (frame, value) in frame order. The query runs when the first item is requested."""
        query = "SELECT frame, text FROM spool WHERE key = ? ORDER BY frame"
        for frame, text in self._database.execute(query, (key,)):
            yield frame, json.loads(text)

    def read_values(self, key: int) -> Iterator[Any]:
        return (value for _, value in self.read_items(key))


def write_json(file: TextIO, value: object) -> None:
    """Like `json.dump`, but stream a dict's iterator values as arrays."""
    if isinstance(value, Iterator):
        _write_items(file, "[]", (("", item) for item in value))
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        _write_items(file, "{}", ((f"{json.dumps(key)}:", item) for key, item in value.items()))
    else:
        file.write(json.dumps(value, separators=(",", ":")))


def _write_items(file: TextIO, brackets: str, items: Iterable[tuple[str, object]]) -> None:
    file.write(brackets[0])
    for index, (prefix, item) in enumerate(items):
        file.write(f",{prefix}" if index else prefix)
        write_json(file, item)
    file.write(brackets[1])
