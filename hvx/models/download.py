"""Download a model from Hugging Face, in a subprocess.

huggingface_hub reads its timeouts from the environment at import, and prefers them to its
arguments. Only a new process can bound them without changing them for the caller's own downloads.
"""

import logging
import os
import subprocess
import sys
from pathlib import Path

from hvx.errors import HvxError, get_first_line

log = logging.getLogger(__name__)

# httpcore2 raises OverflowError on timeouts of years.
_MAX_TIMEOUT_SECONDS = 600


def download_model(model: str, revision: str) -> Path:
    """Download a model's configs and safetensors into the cache, and return their directory."""
    from huggingface_hub import constants

    log.info("downloading %s", model)
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    environment["HF_HUB_CACHE"] = str(constants.HF_HUB_CACHE)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        environment[name] = str(min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__, model, revision],
        env=environment,
        stdout=subprocess.PIPE,
        # Progress bars are for a terminal.
        stderr=None if sys.stderr.isatty() else subprocess.DEVNULL,
        encoding="utf-8",
    )
    last_line = process.stdout.strip().rpartition("\n")[2]
    if process.returncode:
        cause = last_line or f"exit status {process.returncode}"
        raise HvxError(
            f"cannot download the weights {model} ({cause}); correct that, or specify a local "
            "directory instead of the name"
        )
    return Path(last_line)


def main(model: str, revision: str) -> None:
    """Print the model's directory, or print the cause of the failure and exit with status 1."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.safetensors"]
        print(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors have no common base class
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(f"{type(cause).__name__}: {get_first_line(cause)}")
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
