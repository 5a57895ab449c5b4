"""Download the playlists and segments of an HLS stream for FFmpeg's demuxer, with retries.

FFmpeg's built-in client skips a segment after one failed request, reports a failed playlist request
as the end of the stream, and does not apply `ca_file` to segments.
"""

import re
import ssl
import time
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from string import punctuation
from tempfile import TemporaryDirectory
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urljoin, urlsplit

import av
from av.container import InputContainer

from hvx.video.capture import CERTIFICATE_FAILURE

PLAYLIST_SIGNATURE = b"#EXTM3U"
_DEMUXER_OPTIONS = {
    # These two need FFmpeg's built-in HTTP client.
    "http_persistent": "0",
    "http_multiple": "0",
    # The extension check protects local files, which `HttpClient` cannot open.
    "extension_picky": "0",
    # `HlsClient` detects a stalled playlist. These limits would report it as the end.
    "max_reload": str(2**31 - 1),
    "m3u8_hold_counters": str(2**31 - 1),
}
_URI = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+', re.MULTILINE)
_SEGMENT_URI = re.compile(r"^[^#\s]\S*", re.MULTILINE)
_MEDIA_SEQUENCE = re.compile(r"#EXT-X-MEDIA-SEQUENCE:\s*(\d+)")
_RETRIES_PER_TIMEOUT = 10


class HttpClient:
    """HTTP and HTTPS only, with cookies. The credentials in a URL apply to its host and port."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._passwords = timeout, request.HTTPPasswordMgrWithDefaultRealm()
        self._opener = request.OpenerDirector()
        for handler in (
            request.ProxyHandler(),
            request.HTTPHandler(),
            request.HTTPSHandler(),
            request.UnknownHandler(),
            request.HTTPRedirectHandler(),
            request.HTTPCookieProcessor(),
            request.HTTPBasicAuthHandler(self._passwords),
            request.HTTPDigestAuthHandler(self._passwords),
            request.HTTPErrorProcessor(),
            request.HTTPDefaultErrorHandler(),
        ):
            self._opener.add_handler(handler)

    def send_request(self, url: str, headers: Mapping[str, str]) -> HTTPResponse:
        parts = urlsplit(url)
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.username is not None:
            credentials = unquote(parts.username), unquote(parts.password or "")
            self._passwords.add_password(None, urljoin(url, "/"), *credentials)
        headers = {"User-Agent": "hvx", **headers}
        message = request.Request(quote(url, punctuation), headers=headers)
        return self._opener.open(message, timeout=self._timeout)


class HlsClient:
    """Retries a failed request, or a playlist that has stalled, for `reconnect_timeout` seconds.

    FFmpeg ignores a failed request, so a failure ends the stream and is stored in `failure`.

    Attributes:
        failure: why the stream ended early; follows the source's label in a message.
        has_restarted: whether it ended because the server restarted its media sequence.
    """

    def __init__(self, url: str, request_timeout: float, reconnect_timeout: float) -> None:
        self._url, self._http = url, HttpClient(request_timeout)
        self._request_timeout, self._reconnect_timeout = request_timeout, reconnect_timeout
        self._creation_time = time.monotonic()
        self._last_segment_time: float | None = None
        self._first_sequence_numbers: dict[str, int] = {}
        self._next_segment_urls: dict[str, dict[str, str]] = {}
        self._unloaded_variant_urls: set[str] = set()
        self._skip_cause = self._abort_cause = ""
        self.has_restarted = False

    @property
    def failure(self) -> str:
        # A skipped segment shows as a gap in the timestamps only if another one follows it.
        trailing_loss = self._skip_cause and f"ended with missing segments ({self._skip_cause})"
        return self._abort_cause or trailing_loss

    def open_container(self, options: Mapping[str, str]) -> InputContainer:
        options = {**options, **_DEMUXER_OPTIONS}
        if self.has_restarted:
            options["live_start_index"] = "0"
        self.has_restarted = False
        self._first_sequence_numbers.clear()
        return av.open(self._url, "r", "hls", None, options, io_open=self._open_resource)

    def _open_resource(self, url: str, flags: int, options: dict[str, str]) -> BytesIO:
        if self._abort_cause or self.has_restarted:
            return BytesIO()
        plain_url = url.removeprefix("crypto+")
        data = self._download_with_retries(plain_url, options)
        return BytesIO(_decrypt_segment(data, options) if data and url != plain_url else data)

    def _download_with_retries(self, url: str, options: Mapping[str, str]) -> bytes:
        start_time = time.monotonic()
        while True:
            try:
                return self._download_resource(url, options)
            except (OSError, HTTPException, ValueError) as error:
                status = error.code if isinstance(error, HTTPError) else 0
                cause = describe_http_error(error)
            elapsed_seconds = time.monotonic() - start_time
            if self._can_skip_resource(url, status, elapsed_seconds):
                self._skip_cause = cause
                return b""
            # Before the first segment, any other failure indicates a wrong address.
            if self._last_segment_time is None and status < 500:
                self._abort_cause = f"failed ({cause})"
                return b""
            if elapsed_seconds >= self._reconnect_timeout:
                duration = f"{self._reconnect_timeout:g} s"
                self._abort_cause = f"failed ({cause}), and did not recover within {duration}"
                return b""
            time.sleep(self._request_timeout / _RETRIES_PER_TIMEOUT)

    def _can_skip_resource(self, url: str, status: int, elapsed_seconds: float) -> bool:
        """Skip a broken variant, an expired segment, or one that fails while the next works."""
        if url in self._unloaded_variant_urls:
            return status < 500 or elapsed_seconds >= self._request_timeout
        if self._last_segment_time is None:
            return False
        next_url = ChainMap(*self._next_segment_urls.values()).get(url)
        if next_url is not None and status in (404, 410):
            return True
        if next_url and status and elapsed_seconds >= self._request_timeout:
            with suppress(OSError, HTTPException), self._http.send_request(next_url, {}):
                return True
        return False

    def _download_resource(self, url: str, options: Mapping[str, str]) -> bytes:
        headers, byte_range = {}, slice(None)
        if "end_offset" in options:
            byte_range = slice(int(options.get("offset", 0)), int(options["end_offset"]))
            headers["Range"] = f"bytes={byte_range.start}-{byte_range.stop - 1}"
        with self._http.send_request(url, headers) as response:
            data = response.read()
        if data.startswith(PLAYLIST_SIGNATURE):
            # FFmpeg does not see redirects, so it could not resolve relative URIs.
            text = data.decode(errors="replace")
            playlist = _URI.sub(lambda uri: quote(urljoin(response.url, uri[0]), punctuation), text)
            self._inspect_playlist(url, playlist)
            return b"" if self._abort_cause or self.has_restarted else playlist.encode()
        self._last_segment_time, self._skip_cause = time.monotonic(), ""
        return data if response.status == 206 else data[byte_range]

    def _inspect_playlist(self, url: str, playlist: str) -> None:
        """Record the segment order, and detect a media sequence that has restarted or stalled."""
        if "#EXT-X-TARGETDURATION" not in playlist:
            self._unloaded_variant_urls.update(_URI.findall(playlist))
            return
        self._unloaded_variant_urls.discard(url)
        segment_urls = _SEGMENT_URI.findall(playlist)
        next_urls = dict(pairwise([*segment_urls, ""]))
        first_number = int(match[1]) if (match := _MEDIA_SEQUENCE.search(playlist)) else 0
        previous_number = self._first_sequence_numbers.get(url)
        if previous_number is not None and first_number + len(segment_urls) <= previous_number:
            self.has_restarted = bool(segment_urls)
            return
        is_unchanged = first_number == previous_number and next_urls == self._next_segment_urls[url]
        idle_seconds = time.monotonic() - (self._last_segment_time or self._creation_time)
        is_live = "#EXT-X-ENDLIST" not in playlist
        if is_live and is_unchanged and idle_seconds >= self._reconnect_timeout:
            self._abort_cause = f"sent no segment for {self._reconnect_timeout:g} s"
        self._first_sequence_numbers[url], self._next_segment_urls[url] = first_number, next_urls


def describe_http_error(error: Exception) -> str:
    """Describe a failed request without the exception's text, which may contain the URL."""
    if isinstance(error, HTTPError):
        return f"HTTP status {error.code}"
    reason = getattr(error, "reason", None)
    if isinstance(reason, ssl.SSLCertVerificationError):
        return CERTIFICATE_FAILURE
    cause = reason if isinstance(reason, OSError) else error
    return getattr(cause, "strerror", None) or type(cause).__name__


def _decrypt_segment(data: bytes, options: Mapping[str, str]) -> bytes:
    """Decrypt AES-128 with FFmpeg's `crypto` protocol, given the demuxer's `key` and `iv`."""
    with TemporaryDirectory() as directory:
        (path := Path(directory, "segment")).write_bytes(data)
        cipher_options = {name: options[name] for name in ("key", "iv")}
        with av.open(f"crypto:file:{path}", "r", "data", None, cipher_options) as container:
            return b"".join(map(bytes, container.demux()))
