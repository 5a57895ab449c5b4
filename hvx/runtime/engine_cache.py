"""The on-disk cache of exported networks, which many users and jobs may share."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError

_PACKAGE = Path(__file__).parents[1]
# The source files that define an exported graph.
_SOURCE_PATTERNS = (
    "models/sam/*.py",
    "models/det*.py",
    "models/faces.py",
    "runtime/int8.py",
    "runtime/networks.py",
)
_FILE_ERRORS = (OSError, RuntimeError, SafetensorError)


class EngineCache:
    """A directory named after everything that an export depends on.

    Args:
        weights_directory: the directory that the network is loaded from.
        options: any other value that changes the network.
    """

    def __init__(self, weights_directory: Path, options: object) -> None:
        from huggingface_hub.constants import HF_ASSETS_CACHE

        files = [file for file in sorted(weights_directory.iterdir()) if file.is_file()]
        stamps = [(f.resolve(), f.stat().st_size, int(f.stat().st_mtime)) for f in files]
        sources = sorted(file for pattern in _SOURCE_PATTERNS for file in _PACKAGE.glob(pattern))
        code = [source.read_bytes() for source in sources], version("openvino")
        self.directory = Path(HF_ASSETS_CACHE, "hvx", compute_digest([stamps, code, options]))

    def load_or_create[T](
        self,
        name: str,
        create: Callable[[], T],
        save: Callable[[T, Path], object],
        load: Callable[[Path], T],
    ) -> T:
        """Return the entry at `name`, which has the form `directory/file`.

        An entry's directory is renamed into place once it is complete. An entry that cannot be
        loaded is replaced, and one that cannot be saved is returned all the same.
        """
        path = self.directory / name
        with suppress(*_FILE_ERRORS):
            if path.parent.exists():
                try:
                    return load(path)
                except _FILE_ERRORS:
                    shutil.rmtree(path.parent)
        value = create()
        # Another job saved it first, or the cache is read-only or full.
        with suppress(*_FILE_ERRORS):
            self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.directory) as temporary_directory:
                (temporary_path := Path(temporary_directory, name)).parent.mkdir()
                save(value, temporary_path)
                temporary_path.parent.rename(path.parent)
        return value


def compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
