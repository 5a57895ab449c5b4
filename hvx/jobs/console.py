"""Logging and exit handling for all commands."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hvx.errors import HvxError, translate_memory_errors
from hvx.video.capture import mask_secrets


class _TqdmHandler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream):
            super().emit(record)


class _RecordCounter(logging.Filter):
    """Counts the records that reach stderr, and rejects none."""

    count = 0

    def filter(self, record: logging.LogRecord) -> bool:
        self.count += 1
        return True


record_counter = _RecordCounter()


def log_to_stderr() -> None:
    """Log plain lines if stderr is a terminal, and timestamped lines otherwise."""
    handler = _TqdmHandler() if sys.stderr.isatty() else logging.StreamHandler()
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(record_counter)
    logger = logging.getLogger("hvx")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def run_command(
    usage: str | None = None, arguments: list[str] | None = None
) -> Iterator[list[str]]:
    """Yield the arguments with URLs masked, so that no message or file can expose one.

    An `HvxError` exits with a one-line message and status 1.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape file names that the locale cannot encode, as stderr does by default.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            with translate_memory_errors("continue"):
                if usage and {"-h", "--help"} & set(arguments):
                    print(usage.strip())
                    sys.exit()
                yield list(map(_mask_argument, arguments))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has closed stdout. Python flushes it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except HvxError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        print(f"stopped; {str(interrupt) or 'run the same command to finish'}", file=sys.stderr)
        sys.exit(130)


def _mask_argument(argument: str) -> str:
    key, separator, value = argument.partition("=")
    if mask_secrets(argument) != argument or key.lstrip("+").startswith("hydra"):
        return mask_secrets(argument)
    if key == "output" and mask_secrets(value) != value:
        # The run would otherwise succeed, in a directory named after the masked URL.
        raise HvxError(f"output={mask_secrets(value)} is a URL; give a directory")
    return key + separator + mask_secrets(value)
