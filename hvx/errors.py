"""`HvxError`, and the translation of allocation failures into it."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Allocation failures that have neither an exception class nor an errno. They are raised as a plain
# RuntimeError, unless another class is named.
_UNTYPED_MEMORY_ERRORS = (
    "can't allocate memory",  # torch's CPU allocator
    "not enough memory",  # torch's CPU allocator on Windows
    "cannot allocate memory",  # torch's mmap
    "out of memory",  # torch's CUDA errors outside its caching allocator
    "bad_alloc",  # C++ code in torch and OpenVINO
    "failed to allocate",  # OpenVINO's CPU plugin
    "pthread_create has failed",  # OpenVINO's oneTBB
    "can't start new thread",  # CPython's threading
    "failed to map segment",  # glibc's dlopen: ImportError, or OSError from ctypes
)


class HvxError(Exception):
    """Invalid input or setup. The message is one line: the cause, then the remedy."""


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def translate_memory_errors(operation: str) -> Iterator[None]:
    """Raise an allocation failure as `HvxError`. `operation` is a verb phrase for its message."""
    try:
        yield
    except HvxError:
        raise
    except Exception as error:
        # Importing torch takes seconds, and it cannot have raised unless it is imported.
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise HvxError("the GPU is out of memory; free some, or use device=cpu") from error
        if not _is_memory_error(error):
            raise
        remedy = "close other programs or raise the memory limit, then run the same command again"
        raise HvxError(f"insufficient memory to {operation}; {remedy}") from error


def _is_memory_error(error: BaseException) -> bool:
    """Check the whole exception chain, because libraries wrap the original error."""
    if isinstance(error, OSError) and error.errno:
        is_match = error.errno == errno.ENOMEM
    else:
        is_match = any(text in str(error).lower() for text in _UNTYPED_MEMORY_ERRORS)
    cause = error.__cause__ or error.__context__
    return is_match or isinstance(error, MemoryError) or bool(cause and _is_memory_error(cause))
