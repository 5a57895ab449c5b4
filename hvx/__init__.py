"""Every person in a video as a motion volume: one mask per frame under one identity."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvx.api import Extractor, extract, load
    from hvx.errors import HvxError
    from hvx.results.volumes import Volumes

__all__ = ["Extractor", "HvxError", "Volumes", "extract", "load"]

_MODULE_BY_NAME = {
    "Extractor": "hvx.api",
    "HvxError": "hvx.errors",
    "Volumes": "hvx.results.volumes",
    "extract": "hvx.api",
    "load": "hvx.api",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `hvx.ops` does not import av, hydra or transformers."""
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    try:
        return import_module(f"hvx.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"hvx.{name}":
            raise
    raise AttributeError(f"module 'hvx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "ops"]
