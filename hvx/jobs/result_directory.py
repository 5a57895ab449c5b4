"""The file names and the lock of a result directory."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from filelock import FileLock, Timeout

from hvx.errors import HvxError
from hvx.exports import EXPORTS
from hvx.results.manifest import MANIFEST_DIRECTORY, OutputManifest
from hvx.results.store import STORE_FILENAME

SUMMARY = "summary.json"
FAILURE = "failure.txt"
LOCK = ".lock"
# Overwritten results that have corrections are moved to replaced-1/, replaced-2/, …
REPLACED_PREFIX = "replaced"


class ResultConflictError(HvxError):
    """The directory holds a different result, or another run has locked it. It is unchanged."""


def is_result(directory: Path) -> bool:
    # Path.is_file raises for a name that is too long.
    return os.path.isfile(directory / STORE_FILENAME)  # noqa: PTH113


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. Raise `ResultConflictError` if it is already locked."""
    with use_directory(directory):
        try:
            with hold_lock(directory / LOCK, timeout=0):
                yield
        except Timeout:
            message = f"another run is working on {directory}; wait for it to end"
            raise ResultConflictError(message) from None


@contextmanager
def use_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and raise any `OSError` in the block as `HvxError`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise HvxError(
            f"cannot use {error.filename or directory}: {error.strerror or error}; "
            "check the path, its permissions and the disk, then run the same command again"
        ) from error


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold an OS-level lock, which unlike a marker file is released if the process dies."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout, thread_local=False, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise ResultConflictError(
                f"the file system of {path.parent} has no locks; choose an output= on another, "
                "or mount it with them (on Lustre, the flock option)"
            ) from error
        yield


def list_derived_paths(directory: Path) -> list[Path]:
    """Return the paths of the summary and of every export, whether or not they exist."""
    # review/ holds the frames of review.html.
    names = SUMMARY, *(export.path for export in EXPORTS.values()), "review"
    return [directory / name for name in names]


def get_failure_manifest(directory: Path) -> OutputManifest:
    """Return the manifest through which failure.txt is written or removed."""
    manifest = OutputManifest(directory / FAILURE)
    if _has_legacy_failure_file(directory):
        manifest.register_files([manifest.path])
    return manifest


def read_failure(directory: Path) -> str:
    """Return the cause in failure.txt, or "" if hvx wrote none."""
    path = directory / FAILURE
    is_from_hvx = OutputManifest(path).is_unmodified() or _has_legacy_failure_file(directory)
    return path.read_text("utf-8", "replace").strip() if is_from_hvx else ""


def _has_legacy_failure_file(directory: Path) -> bool:
    """hvx 0.1.0 wrote a single line, next to a store or in an otherwise empty directory."""
    path, has_manifests = directory / FAILURE, (directory / MANIFEST_DIRECTORY).exists()
    if has_manifests or not path.is_file() or path.read_bytes().count(b"\n") != 1:
        return False
    return is_result(directory) or {child.name for child in directory.iterdir()} <= {FAILURE, LOCK}


@cache
def get_versions() -> dict[str, str]:
    packages = "hvx", "torch", "torchvision", "transformers", "kornia", "numpy", "av"
    return {"python": python_version()} | {package: version(package) for package in packages}
