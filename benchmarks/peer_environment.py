"""A separate virtual environment for a peer whose libraries conflict with those of hvx."""

import subprocess
import venv
from pathlib import Path


def install_peer(requirement: str, directory: Path | str) -> Path:
    """Install `requirement` under `directory` on first use, and return its Python."""
    python, marker = Path(directory, "bin", "python"), Path(directory, requirement)
    if not marker.exists():
        venv.create(directory, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
        marker.touch()
    return python
