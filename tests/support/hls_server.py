"""An HLS server on loopback with injectable failures."""

import base64
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import av
from fake_models import draw_frame
from stream_server import SECRETS

DISCONNECT, TRUNCATE = "disconnect", "truncate"


def encode_hls(directory, segment_count, options=None):
    """Return `{file name: bytes}` for `index.m3u8` and its one-second segments of 10 frames."""
    Path(directory).mkdir()
    options = {"hls_time": "1", "hls_playlist_type": "vod", **(options or {})}
    with av.open(f"{directory}/index.m3u8", "w", "hls", container_options=options) as container:
        codec_options = {"crf": "10", "g": "10", "bf": "0", "sc_threshold": "0"}
        stream = container.add_stream("libx264", 10, codec_options, width=64, height=48)
        for index in range(10 * segment_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_frame(index), "rgb24")))
        container.mux(stream.encode())
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def build_playlist(indices, first_number=None, has_end=False):
    """The short durations make FFmpeg reload the playlist without delay."""
    first_number = indices[0] if first_number is None else first_number
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", f"#EXT-X-MEDIA-SEQUENCE:{first_number}"]
    lines += [f"#EXTINF:0.1,\nindex{index}.ts" for index in indices]
    return "\n".join([*lines, "#EXT-X-ENDLIST" * has_end, ""]).encode()


@contextmanager
def serve_files(files, responses=None, tls_context=None):
    """Yield the server's URL, which contains the credentials that it requires.

    `responses` maps a file name to its successive responses, of which the last is repeated. Each is
    a body, a status, a redirect path, `DISCONNECT`, `TRUNCATE`, or None for the file itself.
    """
    request_counts = Counter()
    authorization = "Basic " + base64.b64encode(":".join(SECRETS[:2]).encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            if self.headers["Authorization"] != authorization:
                return self.send_body(401, headers={"WWW-Authenticate": 'Basic realm="test"'})
            name = urlsplit(self.path).path.removeprefix("/")
            sequence = (responses or {}).get(name, [None])
            response = sequence[min(request_counts[name], len(sequence) - 1)]
            request_counts[name] += 1
            response = files.get(name, 404) if response is None else response
            self.close_connection = response in (DISCONNECT, TRUNCATE)
            if response == TRUNCATE:
                self.send_body(200, files[name][:400], {"Content-Length": len(files[name])})
            elif isinstance(response, int):
                self.send_body(response)
            elif isinstance(response, bytes):
                self.send_body(200, response)
            elif response != DISCONNECT:
                self.send_body(302, headers={"Location": response})

        def send_body(self, status, body=b"", headers=None):
            with suppress(OSError):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            scheme = "https" if tls_context else "http"
            yield f"{scheme}://{SECRETS[0]}:{SECRETS[1]}@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
