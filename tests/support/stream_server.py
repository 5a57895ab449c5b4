"""An HTTP stream server on loopback that can pause, stall or reset the connection."""

import io
import socket
import struct
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import av
import numpy as np
from fake_models import draw_frame

SECRETS = "alice7", "hunter2", "streamkey9", "token5"


def encode_stream(
    frame_count, first_number=0, has_audio=False, setup=None, format="mpegts", size=(64, 48)
):
    """Encode `draw_frame` at 10 fps. If `has_audio`, a tone starts after output_stream second."""
    data = io.BytesIO()
    with av.open(data, "w", format) as container:
        stream = container.add_stream("libx264", 10, {"crf": "10", "g": "10", "bf": "2"})
        stream.codec_context.width, stream.codec_context.height = size
        if setup:
            setup(stream)
        audio = container.add_stream("mp2", 32000, layout="mono") if has_audio else None
        for number in range(frame_count):
            frame = av.VideoFrame.from_ndarray(draw_frame(first_number + number, 0, *size), "rgb24")
            container.mux(stream.encode(frame))
            if audio:
                wave = (np.sin(np.arange(3200) / 5)[None] * 9000 * (number >= 10)).astype(np.int16)
                tone = av.AudioFrame.from_ndarray(wave, "s16", "mono")
                tone.sample_rate, tone.pts = 32000, number * 3200
                container.mux(audio.encode(tone))
        for output_stream in filter(None, (stream, audio)):
            container.mux(output_stream.encode())
    return data.getvalue()


@contextmanager
def serve_stream(*parts, status=200, content_type="video/mp2t"):
    """Yield a URL with `SECRETS`. A part is bytes, seconds, an Event, "stall" or "reset"."""
    shutdown_event = Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            with suppress(OSError):
                for part in parts:
                    if isinstance(part, bytes):
                        self.wfile.write(part)
                    elif isinstance(part, Event):
                        part.wait(30)
                    elif part == "reset":
                        linger = struct.pack("ii", 1, 0)
                        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                        self.rfile.close()
                        self.connection.close()
                    else:
                        shutdown_event.wait(60 if part == "stall" else part)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield "http://{}:{}@127.0.0.1:{port}/live/{}?key={}&b=c,d".format(
                *SECRETS, port=server.server_port
            )
        finally:
            shutdown_event.set()
            server.shutdown()
