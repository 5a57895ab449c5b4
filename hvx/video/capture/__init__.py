"""Cameras and streams, which are recorded to a file and then read as a video.

This module parses their addresses. It has only light imports: the CLI runs it on every argument.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from hvx.errors import HvxError

# FFmpeg's camera input formats, and the operating system of each.
CAMERA_FORMATS = {"v4l2": "Linux", "avfoundation": "macOS", "dshow": "Windows"}

# Causes of a failed connection for which the caller suggests a specific fix.
CERTIFICATE_FAILURE = "TLS certificate verification failed"
UNSUPPORTED_INPUT = "PyAV's FFmpeg build lacks"

# A one-letter scheme is a Windows drive. `Path` collapses `//` to `/`.
_URL = re.compile(r"""[\s'"<]*([a-z][a-z0-9+.-]+):/""", re.IGNORECASE)
_DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
# A DirectShow device path contains `\\?\`, which does not start the options.
_QUERY_SEPARATOR = re.compile(r"(?<!\\\\)\?")
# `user:password@host` to the end of the text, unless it starts with a drive or an interpolation.
_CREDENTIALS = re.compile(
    r"""(?:^|(?<=[\s,;='"<(\[])|(?<=//))(?![a-z]:[/\\])[\w.%+@-]*:\S*@[\w.\[\]:-]+(?:[/?\s,;'">)].*)?$""",
    re.IGNORECASE,
)
_CREDENTIALS_MASK = "***:***@***"
_OVERRIDE_KEY = re.compile(r"[+~-]*[\w./@]+=")


@dataclass(frozen=True)
class LiveSource:
    """The arguments with which FFmpeg opens a camera or a stream.

    Only a URL's scheme is ever displayed or stored: any other part may be a secret, and a URL with
    an unescaped password cannot be parsed.

    Attributes:
        label: identifies the source in messages and metadata.
        directory_prefix: of the result directory's name: the URL's scheme, or "camera".
        format: FFmpeg's input format, for a camera.
    """

    address: str = field(repr=False)
    label: str
    directory_prefix: str
    format: str | None = None
    options: dict[str, str] = field(default_factory=dict)


def parse_live_source(text: str) -> LiveSource | None:
    """Parse `text` as a camera or a stream URL. Return None for a file path."""
    name, query, *_ = *_QUERY_SEPARATOR.split(text, maxsplit=1), ""
    if _DEVICE.fullmatch(name):
        return LiveSource(name, name, "camera", "v4l2", dict(parse_qsl(query)))
    format, _, device = name.partition(":")
    url = _URL.match(text)
    # Path.exists would raise for a long URL.
    if not (url or (format in CAMERA_FORMATS and device)) or os.path.exists(text):  # noqa: PTH110
        return None
    if format in CAMERA_FORMATS or not url:
        return LiveSource(device, name, "camera", format, dict(parse_qsl(query)))
    scheme = url[1].lower()
    return LiveSource(scheme + text[url.end(1) :].rstrip(" \t\r\n'\">"), f"{scheme}://***", scheme)


def mask_secrets(text: str) -> str:
    """Mask a URL as `rtsp://***`, and credentials in other text. `key=value` is left unchanged."""
    if source := parse_live_source(text):
        return text if source.format else source.label
    return text if _OVERRIDE_KEY.match(text) else _mask_credentials(text)


def reject_live_source(text: str, location: str = "") -> None:
    """Raise a masked error for a URL in place of a path. `location` follows the label."""
    if source := parse_live_source(text):
        raise HvxError(
            f"{source.label}{location} is not a file; to record it, pass it as the only input=, "
            "or from Python with output="
        )
    if _CREDENTIALS_MASK in _mask_credentials(text):
        raise HvxError(
            f"{_CREDENTIALS_MASK}{location} is not a file; to record a stream, pass its URL as the "
            "only input=, with its scheme, as in rtsp://user:password@host/path"
        )


def _mask_credentials(text: str) -> str:
    # Path.exists would raise for a long URL.
    return text if os.path.exists(text) else _CREDENTIALS.sub(_CREDENTIALS_MASK, text)  # noqa: PTH110
