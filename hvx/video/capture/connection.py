"""Open a camera or a stream with FFmpeg, and identify the cause when that fails."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from urllib.parse import urlsplit

import av
import av.logging
from av.container import InputContainer

from hvx.errors import HvxError
from hvx.video.capture import CAMERA_FORMATS, CERTIFICATE_FAILURE, UNSUPPORTED_INPUT, LiveSource
from hvx.video.capture.hls import PLAYLIST_SIGNATURE, HlsClient, HttpClient

# HLS and DASH arrive a segment at a time, so their timeout is this many times longer.
_SEGMENTED_TIMEOUT_FACTOR = 3
# The frames that FFmpeg would buffer to estimate the frame rate are lost if the source fails.
_PROBE_OPTIONS = {"fpsprobesize": "3"}
_STREAM_OPTIONS = _PROBE_OPTIONS | {
    # UDP loses packets and rarely passes a firewall.
    "rtsp_flags": "prefer_tcp",
    # FFmpeg aborts the process if a persistent HLS connection fails twice in succession.
    "http_persistent": "0",
    # A UDP buffer of 64 MiB, counted in 188-byte packets, which drops datagrams when it is full.
    "fifo_size": str((64 << 20) // 188),
    "overrun_nonfatal": "1",
}


class CaptureError(HvxError):
    """The source stalled or failed. The message is a predicate that follows the source's label."""


class Connection:
    """The containers of one source.

    Attributes:
        stall_timeout: seconds without a frame after which the source has failed.
        has_end_marker: whether the protocol distinguishes the end of the stream from a failure.
    """

    def __init__(self, source: LiveSource, timeout: float) -> None:
        self._source, self._timeout, self.stall_timeout = source, timeout, timeout
        self.has_end_marker = False

    def read_containers(self, read: Callable[[InputContainer], None]) -> None:
        """Call `read` with the source's container, and again whenever an HLS server restarts."""
        container = self._open_camera() if self._source.format else self._open_stream()
        if container:
            with container:
                return read(container)
        reconnect_timeout = self._timeout * _SEGMENTED_TIMEOUT_FACTOR
        # The client's timeout must expire first, as it reports the cause and flushes the decoder.
        self.stall_timeout = reconnect_timeout + 2 * self._timeout
        client = HlsClient(self._source.address, self._timeout, reconnect_timeout)
        self.has_end_marker = True
        while True:
            try:
                with client.open_container(_PROBE_OPTIONS) as container:
                    read(container)
            except av.FFmpegError:
                if not (client.failure or client.has_restarted):
                    raise
            if not client.has_restarted:
                break
        if client.failure:
            raise CaptureError(client.failure)

    def _open_camera(self) -> InputContainer:
        source = self._source
        if not any(source.format in names.split(",") for names in av.formats_available):
            system = CAMERA_FORMATS[source.format or ""]
            raise CaptureError(f"is a camera address for {system} only")
        # FFmpeg defaults to 29.97 fps, which macOS cameras reject.
        options = {"framerate": "30"} if source.format == "avfoundation" else {}
        return av.open(source.address, "r", source.format, None, options | source.options)

    def _open_stream(self) -> InputContainer | None:
        """Return the stream's container, or None if it is HLS, which `HlsClient` opens."""
        scheme = self._source.directory_prefix
        is_http = scheme in ("http", "https")
        if is_http and urlsplit(self._source.address).path.endswith(".m3u8"):
            return None
        try:
            container = self._open_url()
        except av.ProtocolNotFoundError:
            raise CaptureError(f"failed ({UNSUPPORTED_INPUT} the {scheme} protocol)") from None
        except (av.FFmpegError, CaptureError) as error:
            header = self._read_header() if is_http and not isinstance(error, TimeoutError) else b""
            if header.startswith(PLAYLIST_SIGNATURE):
                return None
            if b"<MPD" in header and not av.ContainerFormat("dash").is_input:
                raise CaptureError(f"failed ({UNSUPPORTED_INPUT} the DASH demuxer)") from None
            raise
        if container.format.name not in ("hls", "dash"):
            return container
        uses_hls_client = is_http and container.format.name == "hls"
        container.close()
        if uses_hls_client:
            return None
        self.stall_timeout *= _SEGMENTED_TIMEOUT_FACTOR
        return self._open_url()

    def _open_url(self) -> InputContainer:
        options = dict(_STREAM_OPTIONS)
        # PyAV's FFmpeg has the certificate path of its build machine compiled in.
        if certificate_path := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = certificate_path
        with _detect_certificate_failure():
            address = self._source.address
            return av.open(address, "r", None, None, options, timeout=self.stall_timeout)

    def _read_header(self) -> bytes:
        """Return the first bytes of the HTTP response body, or none if the request fails."""
        client = HttpClient(self._timeout)
        with (
            suppress(OSError, HTTPException, ValueError),
            client.send_request(self._source.address, {}) as response,
        ):
            return response.read(4096)
        return b""


@contextmanager
def _detect_certificate_failure() -> Iterator[None]:
    """FFmpeg returns EIO for a rejected certificate, and names the cause only in its log."""
    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as records:
            yield
    except av.FFmpegError:
        if any("certificate" in message for _, _, message in records):
            raise CaptureError(f"failed ({CERTIFICATE_FAILURE})") from None
        raise
    finally:
        av.logging.set_level(previous_level)
