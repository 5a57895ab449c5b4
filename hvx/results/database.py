"""A SQLite connection that supports pickling and forking, and raises `HvxError`."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hvx.errors import HvxError

IN_MEMORY_PATH = ":memory:"


class UnreadableStoreError(HvxError):
    """The file is corrupt or has another format, so a retry cannot succeed."""


class Database:
    """Each process has a separate connection to a file, or a copy of an in-memory database.

    It uses the rollback journal, because a write-ahead log fails on network file systems.
    """

    def __init__(self, path: str | Path, connection: sqlite3.Connection | None = None) -> None:
        self.path = path if path == IN_MEMORY_PATH else Path(path).absolute()
        self._connection, self._pid = connection, os.getpid()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Make the enclosed writes atomic. Transactions may be nested."""
        self._execute_query("SAVEPOINT writes")
        try:
            with translate_sqlite_errors(self.path):
                yield
            self._execute_query("RELEASE writes")
        except BaseException:
            # After a disk-full error, SQLite has already rolled back.
            if self._db.in_transaction:
                self._db.execute("ROLLBACK TO writes")
                self._db.execute("RELEASE writes")
            raise

    def close(self) -> None:
        """Close the file. The next query reopens it."""
        if self.path != IN_MEMORY_PATH and self._connection:
            if self._pid == os.getpid():
                self._connection.close()
            self._connection = None

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection and (self._pid == os.getpid() or self.path == IN_MEMORY_PATH):
            return self._connection
        self._connection, self._pid = _open_existing_file(self.path), os.getpid()
        self._validate_connection()
        return self._connection

    def _validate_connection(self) -> None:
        """Hook that runs each time the file is opened."""

    def _execute_query(self, query: str, *parameters: Any) -> list[Any]:
        with translate_sqlite_errors(self.path):
            return self._db.execute(query, parameters).fetchall()

    def _fetch_column(self, query: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self._execute_query(query, *parameters)]

    def __getstate__(self) -> dict[str, Any]:
        content = self._db.serialize() if self.path == IN_MEMORY_PATH else None
        return vars(self) | {"_connection": content}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.path == IN_MEMORY_PATH:
            self._connection = open_connection(IN_MEMORY_PATH)
            self._connection.deserialize(state["_connection"])


def open_connection(name: str, uri: bool = False) -> sqlite3.Connection:
    return sqlite3.connect(name, timeout=60, isolation_level=None, check_same_thread=False, uri=uri)


def _open_existing_file(path: str | Path) -> sqlite3.Connection:
    # mode=rw never creates a file, opens a read-only one, and can roll back an interrupted write.
    # Slashes are escaped so that the server of a UNC path is not parsed as the URI's authority.
    return open_connection(f"file:{quote(os.fsencode(path), safe='')}?mode=rw", uri=True)


@contextmanager
def translate_sqlite_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise
    except sqlite3.OperationalError as error:
        remedy = "check its disk's free space and permissions, then run the same command again"
        raise HvxError(f"cannot use {path}: {error}; {remedy}") from error
    except sqlite3.DatabaseError as error:
        remedy = "copy it again, or recreate the result with overwrite=true"
        raise UnreadableStoreError(f"{path} is damaged: {error}; {remedy}") from error
