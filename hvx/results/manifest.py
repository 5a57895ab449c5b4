"""Output manifests. Every write to or removal from a user's directory uses one.

hvx replaces or removes a file only if it wrote the file and the file is unmodified. The manifests
in the directory's `.hvx/` store the hashes that prove it. docs/store.md describes their format.
"""

# An export may have a file per frame, and a str is much cheaper than a Path.
# ruff: noqa: PTH105, PTH112, PTH113, PTH114, PTH123

import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self

from hvx.errors import HvxError, translate_memory_errors

MANIFEST_DIRECTORY = ".hvx"
BACKUP_DIRECTORY_PREFIX = "older-exports"

_DIRECTORY_HASH = "folder"
# Prefix of a hash: hvx wrote the file, but the user may have modified it before it was hashed.
_UNVERIFIED = "?"

log = logging.getLogger(__name__)


class OutputConflictError(HvxError):
    """A user's file has the path of an output. No file was modified."""

    def __init__(self, path: Path | str, other_count: int = 0) -> None:
        super().__init__(path, other_count)

    def __str__(self) -> str:
        path, other_count = self.args
        others = f" (and {other_count} more files)" * bool(other_count)
        cause = "hvx did not write it, or it was modified"
        return f"{path} conflicts with an output{others}: {cause}; move it, then run again"


class OutputManifest:
    """The files that hvx writes together, such as an export's. `path` is the main file.

    Attributes:
        recipe: the writer's description of its inputs; None while the files are being replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._directory = path, path.parent
        self._manifest_path = self._directory / MANIFEST_DIRECTORY / f"{path.name}.json"
        self.recipe: Any = None
        # Relative path -> hash. During a replacement: the old and new hashes, space-separated.
        self._files: dict[str, str] = {}
        self.is_recorded = False
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            record = json.loads(self._manifest_path.read_bytes())
            self.recipe, self._files, self.is_recorded = record["recipe"], record["files"], True

    @classmethod
    def load_manifests(cls, directory: Path) -> Iterator[Self]:
        paths = sorted((directory / MANIFEST_DIRECTORY).glob("*.json"))
        return (cls(directory / path.stem) for path in paths)

    def is_complete(self) -> bool:
        return bool(self._files) and all(map(os.path.exists, map(self._get_path, self._files)))

    def is_unmodified(self) -> bool:
        """Whether the main file exists and has a recorded hash."""
        hashes = self._files.get(self.path.name, "").replace(_UNVERIFIED, "").split()
        return bool(hashes) and _hash_path(self._get_path(self.path.name)) in hashes

    def register_files(
        self, paths: Iterable[Path], recipe: Any = None, is_verified: bool = False
    ) -> None:
        """Record files that hvx wrote without a manifest. Unverified files are never deleted."""
        files = {}
        for path in paths:
            if digest := _hash_path(str(path)):
                prefix = "" if is_verified or digest == _DIRECTORY_HASH else _UNVERIFIED
                files[path.relative_to(self._directory).as_posix()] = prefix + digest
        self._save_manifest(files, recipe)

    def write_text(self, text: str) -> None:
        data = text.encode("utf-8", "backslashreplace")
        if not self.is_unmodified() or self.path.read_bytes() != data:
            with self.replace_files() as staging_directory:
                (staging_directory / self.path.name).write_bytes(data)

    @contextmanager
    def replace_files(self, recipe: Any = None) -> Iterator[Path]:
        """Yield an empty staging directory. On success, its content replaces the old files."""
        if self.path.is_file() and not self.is_unmodified():
            raise OutputConflictError(self.path)
        temporary_directory = self.path.with_name(f".{self.path.name}.partial")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        try:
            with translate_memory_errors(f"write {self.path}"):
                (staging_directory := temporary_directory / "new").mkdir(parents=True)
                yield staging_directory
                self._commit_files(staging_directory, recipe)
        except (OSError, sqlite3.OperationalError) as error:
            cause = getattr(error, "strerror", None) or error
            remedy = "check the disk and run again"
            raise HvxError(f"cannot write {self.path}: {cause}; {remedy}") from error
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def remove_files(self) -> None:
        if self.is_recorded:
            unverified, modified = self._classify_files({})
            self._save_manifest(self._files, None)
            self._back_up_files(unverified)
            self._delete_files(self._files.keys() - modified, modified)
            self._manifest_path.unlink()
            self._files, self.is_recorded = {}, False

    def _commit_files(self, staging_directory: Path, recipe: Any) -> None:
        names = _list_relative_paths(staging_directory)
        new_hashes = {name: _hash_path(f"{staging_directory}/{name}") or "" for name in names}
        unverified, modified = self._classify_files(new_hashes)
        conflicts = []
        for name in list(new_hashes):
            path = self._get_path(name)
            if (name in modified or name not in self._files) and os.path.lexists(path):
                if new_hashes[name] == _DIRECTORY_HASH == _hash_path(path):
                    # The user's directory receives the files, but is not added to the manifest.
                    del new_hashes[name]
                else:
                    conflicts.append(path)
        if conflicts:
            raise OutputConflictError(conflicts[0], len(conflicts) - 1)

        obsolete = self._files.keys() - new_hashes.keys() - modified
        # Record both hashes first, so that an interrupted run leaves no unrecognized file.
        for name in modified:
            del self._files[name]
        for name, digest in new_hashes.items():
            self._files[name] = f"{self._files.get(name, '')} {digest}"
        self._save_manifest(self._files, None)
        self._back_up_files(unverified)
        self._delete_files(obsolete, modified)
        # A new directory is moved with a single rename. The main file is moved last.
        for name in sorted(new_hashes, key=lambda name: name.partition("/")[0] == self.path.name):
            staged, target = f"{staging_directory}/{name}", self._get_path(name)
            if os.path.lexists(staged) and not os.path.isdir(target):
                os.replace(staged, target)
        self._save_manifest(new_hashes, recipe)

    def _classify_files(self, new_hashes: dict[str, str]) -> tuple[list[str], set[str]]:
        """Return the recorded files that the user may have modified, and those that they have."""
        unverified, modified = [], set()
        # A file under a symlinked directory is not at the path where hvx wrote it.
        is_symlink = cache(lambda name: os.path.islink(self._get_path(name)))
        for name, hashes in self._files.items():
            actual, expected = _hash_path(self._get_path(name)), hashes.split()
            if any(is_symlink(name[:i]) for i, character in enumerate(name) if character == "/"):
                modified.add(name)
            elif actual and actual not in expected:
                if _UNVERIFIED + actual not in expected:
                    modified.add(name)
                elif actual != new_hashes.get(name):
                    unverified.append(name)
        return unverified, modified

    def _back_up_files(self, names: Sequence[str]) -> None:
        if names:
            entries = {name.partition("/")[0] for name in names}
            backup = find_unused_directory(self._directory, BACKUP_DIRECTORY_PREFIX, entries)
            for name in names:
                (backup / name).parent.mkdir(parents=True, exist_ok=True)
                Path(self._get_path(name)).rename(backup / name)
            cause = "they had no manifest, and may have been modified"
            log.warning("%s: moved the previous files to %s; %s", self.path, backup, cause)

    def _delete_files(self, names: Iterable[str], modified: set[str]) -> None:
        for name in sorted(names, reverse=True):
            if (path := Path(self._get_path(name))).is_dir():
                # rmdir fails if the directory contains a user's file.
                with suppress(OSError):
                    path.rmdir()
            else:
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
        if modified:
            others = f" and {len(modified) - 1} more" * (len(modified) > 1)
            log.warning("kept the modified file %s%s", self._get_path(min(modified)), others)

    def _get_path(self, name: str) -> str:
        return f"{self._directory}{os.sep}{name}"

    def _save_manifest(self, files: dict[str, str], recipe: Any) -> None:
        self._manifest_path.parent.mkdir(exist_ok=True)
        temporary_path = self._manifest_path.with_suffix(".new")
        with temporary_path.open("w") as file:
            json.dump({"recipe": recipe, "files": files}, file)
        temporary_path.replace(self._manifest_path)
        self._files, self.recipe, self.is_recorded = files, recipe, True


def find_unused_directory(parent: Path, stem: str, entries: Collection[str] = (".",)) -> Path:
    """Return the first of `stem-1`, `stem-2`, … that is absent or contains none of `entries`."""
    return next(
        path
        for path in (parent / f"{stem}-{number}" for number in count(1))
        if not path.is_file() and not any(os.path.lexists(path / name) for name in entries)
    )


def _list_relative_paths(root: Path) -> Iterator[str]:
    """Yield every path under `root`, each directory before its content."""
    for parent, directories, files in root.walk():
        prefix = "".join(f"{part}/" for part in parent.relative_to(root).parts)
        yield from (prefix + name for name in sorted(directories + files))


def _hash_path(path: str) -> str | None:
    """Return a file's hash, a marker for a symlink or a directory, or None if `path` is absent."""
    if not os.path.lexists(path):
        return None
    if os.path.islink(path):
        return "link"
    if not os.path.isfile(path):
        return _DIRECTORY_HASH
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
